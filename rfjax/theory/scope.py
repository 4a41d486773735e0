"""What the limits of learning share: checks of where they are defined, and a batched runner."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.model.checks import brief
from rfjax.model.part import Part
from rfjax.model.teachers import Classification
from rfjax.numerics.arrays import Array, freeze_unless, is_traced, namespace
from rfjax.numerics.chunks import Job
from rfjax.numerics.programs import prepare_jax


class Query(Part):
    """The arguments of a limit. `value` is its one plain number, if it has one."""

    teacher: Any
    spectrum: Any
    value: Array
    defined: Array


def as_classification(teacher: Any) -> Classification:
    if not isinstance(teacher, Classification):
        raise TypeError(f"teacher must be Classification(...), got {brief(teacher)}")
    return teacher


def vanishes(value: Array, message: str) -> Array:
    """Where a traced `value` is 0. Any other concrete one raises `message`, formatted with it."""
    if not is_traced(value) and np.any(value):
        raise ValueError(message.format(np.asarray(value).flat[np.flatnonzero(value)[0]]))
    return value == 0


@cache
def _guarded(function: Callable[[Query], Array]) -> Callable[[Query], Array]:
    def guarded(query: Query) -> Array:
        defined = query.defined > 0
        return jnp.where(defined, function(freeze_unless(defined, query)), jnp.nan)[None]

    return guarded


def answer(function: Callable[[Query], Array], query: Query) -> jax.Array:
    """`function` at each point. One that is not `defined` is NaN, and adds to no derivative."""
    prepare_jax()
    teacher, defined = query.teacher.prepared(), query.defined
    # Numbers that play no part, such as a ridge, add axes to `defined` but must add no work.
    needed = query.unchecked(teacher=teacher, defined=1.0)
    if is_traced(defined):
        needed = needed.unchecked(defined=1.0 * defined)
    values = needed.map_points(Job(_guarded(function), 1, teacher.cost))[0]
    return jax.device_put(namespace(values, defined).where(defined, values, np.nan))
