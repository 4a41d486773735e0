"""A sum whose length is only known at run time, and which still differentiates in both modes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from rfjax.numerics.arrays import Array


def moving_part(tree: Any, tangent: Any) -> tuple[list[Array], list[Array], Callable]:
    """The leaves that a derivative moves, their tangents, and a way to put new ones in a tree."""
    directions = jax.tree.leaves(tangent)
    moving = [
        i for i, direction in enumerate(directions) if not isinstance(direction, SymbolicZero)
    ]

    def rebuild(tree: Any, new: list[Array]) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        changed = dict(zip(moving, new, strict=True))
        return jax.tree.unflatten(structure, [changed.get(i, x) for i, x in enumerate(leaves)])

    leaves = jax.tree.leaves(tree)
    return [leaves[i] for i in moving], [directions[i] for i in moving], rebuild


def with_jacobian(function: Callable[..., Array], tangent: Any) -> Callable[..., Array]:
    """`function`, with its Jacobian after its value, in what `tangent` moves of its first input."""

    def extended(inputs: Any, *others: Any) -> Array:
        leaves, _, rebuild = moving_part(inputs, tangent)
        start, unravel = ravel_pytree(leaves)

        def twice(flat: Array) -> tuple[Array, Array]:
            value = function(rebuild(inputs, unravel(flat)), *others)
            return value, value

        jacobian = jax.jacfwd if len(start) <= 14 else jax.jacrev
        matrix, value = jacobian(twice, has_aux=True)(start)
        return jnp.append(value, matrix)

    return extended


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def series(term: Callable[[Any, Array], Array], size: int, inputs: Any, count: Array) -> Array:
    """The sum of the vectors `term(inputs, i)`, each of length `size`, over i < `count`."""
    return lax.fori_loop(0, count, lambda i, total: total + term(inputs, i), jnp.zeros(size))


@partial(series.defjvp, symbolic_zeros=True)
def _(term: Callable[[Any, Array], Array], size: int, primals: tuple, tangents: tuple) -> tuple:
    # JAX cannot run such a loop backwards. The Jacobian is a series too, and it can be transposed.
    direction = ravel_pytree(moving_part(primals[0], tangents[0])[1])[0]
    total = series(with_jacobian(term, tangents[0]), size * (1 + len(direction)), *primals)
    return total[:size], total[size:].reshape(size, -1) @ direction
