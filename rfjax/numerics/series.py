"""A sum whose length is only known at run time, and which still differentiates in both modes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from rfjax.numerics.arrays import Array


def moving_leaves(tangent: Any) -> tuple[int, ...]:
    """The places of the leaves that a derivative moves."""
    directions = enumerate(jax.tree.leaves(tangent))
    return tuple(i for i, direction in directions if not isinstance(direction, SymbolicZero))


def take(tree: Any, places: tuple[int, ...]) -> list[Array]:
    leaves = jax.tree.leaves(tree)
    return [leaves[i] for i in places]


def put(tree: Any, places: tuple[int, ...], new: list[Array]) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    changed = dict(zip(places, new, strict=True))
    return jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])


@dataclass(frozen=True)
class WithJacobian:
    """`function`, with its Jacobian after its value, in the `moving` leaves of its first input."""

    function: Callable[..., Array]
    moving: tuple[int, ...]

    def __call__(self, inputs: Any, *others: Any) -> Array:
        start, unravel = ravel_pytree(take(inputs, self.moving))

        def twice(flat: Array) -> tuple[Array, Array]:
            value = self.function(put(inputs, self.moving, unravel(flat)), *others)
            return value, value

        jacobian = jax.jacfwd if len(start) <= 14 else jax.jacrev
        matrix, value = jacobian(twice, has_aux=True)(start)
        return jnp.append(value, matrix)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def series(term: Callable[[Any, Array], Array], size: int, inputs: Any, count: Array) -> Array:
    """The sum of the vectors `term(inputs, i)`, each of length `size`, over i < `count`."""
    return lax.fori_loop(0, count, lambda i, total: total + term(inputs, i), jnp.zeros(size))


@partial(series.defjvp, symbolic_zeros=True)
def _(term: Callable[[Any, Array], Array], size: int, primals: tuple, tangents: tuple) -> tuple:
    # JAX cannot run such a loop backwards. The Jacobian is a series too, and it can be transposed.
    moving = moving_leaves(tangents[0])
    direction = ravel_pytree(take(tangents[0], moving))[0]
    total = series(WithJacobian(term, moving), size * (1 + len(direction)), *primals)
    return total[:size], jnp.sum(total[size:].reshape(size, -1) * direction, 1)
