"""Small helpers for code that runs on concrete and on traced arrays."""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A NumPy array, a JAX array or a tracer. Constructors also take lists and plain numbers.
Array = Any


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being transformed by `jit`, `grad` or `vmap`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*trees: Any) -> ModuleType:
    """NumPy for concrete values, where JAX would compile each operation for each new shape."""
    return jnp if is_traced(trees) else np


def detach(tree: Any) -> Any:
    """The same values, with no derivative. Under a plain `grad` they are NumPy's again."""

    def leaf(value: Array) -> Array:
        if not isinstance(value, jax.core.Tracer):
            return value
        value = jax.lax.stop_gradient(value)
        return value if isinstance(value, jax.core.Tracer) else np.asarray(value)

    return jax.tree.map(leaf, tree) if is_traced(tree) else tree


def zero_where(condition: Array, value: Array) -> Array:
    """Round `value` to exactly 0 where `condition` holds, keeping its derivative."""
    return value - namespace(condition, value).where(condition, detach(value), 0.0)


def freeze_unless(condition: Array, tree: Any) -> Any:
    """The same values, through which no derivative passes, not even a NaN, unless `condition`."""
    return jax.tree.map(lambda x: jnp.where(condition, x, jax.lax.stop_gradient(x)), tree)


def positions(batch: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """For each point of `shape`, the flat index of its item in a `batch` that broadcasts to it."""
    return (np.arange(math.prod(batch)).reshape(batch) + np.zeros(shape, int)).ravel()


def power_of_two(size: int, least: int) -> int:
    """Round a size up, so that few shapes compile."""
    return max(least, 1 << (size - 1).bit_length())
