"""Many shifted systems from one Krylov space, by Lanczos's method."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from rfjax.numerics.arrays import Array


class _State(NamedTuple):
    """The tridiagonal matrix T of M grows by a row a step, and 1 + shift·T is eliminated."""

    count: Array
    before: Array
    vector: Array
    beside: Array  # the last entry next to T's diagonal
    pivot: Array
    residual: Array
    images: Array  # M times each vector so far
    eliminated: Array  # the right side, and minus the entry above the diagonal, over each pivot


def damped_products(
    times: Callable[[Array], Array], right: Array, shifts: Array, goal: float, steps: int
) -> Array:
    """M·(1 + shift·M)⁻¹·right, for each symmetric M and each shift in its row of `shifts`.

    `times` multiplies each row of its argument by that row's M. The iteration ends once every
    relative residual is at most `goal`, or after `steps`.
    """

    def step(state: _State) -> _State:
        count, before, vector, beside, pivot, residual, images, eliminated = state
        image = times(vector)
        following = image - beside * before
        diagonal = jnp.vecdot(vector, following)[:, None]
        following -= diagonal * vector
        pivot = 1 + shifts * diagonal - (shifts * beside) ** 2 / pivot
        beside = jnp.linalg.norm(following, axis=1, keepdims=True) + 1e-300
        ratio = -shifts * beside / pivot
        kept = (
            images.at[count].set(image),
            eliminated.at[count].set(jnp.stack([residual / pivot, ratio])),
        )
        return _State(count + 1, vector, following / beside, beside, pivot, residual * ratio, *kept)

    def unfinished(state: _State) -> Array:
        return (state.count < steps) & (jnp.abs(state.residual) > goal).any()

    size, ones = jnp.linalg.norm(right), jnp.ones_like(shifts)
    first = jnp.tile(right / size, (len(shifts), 1))
    room = jnp.zeros((steps, *first.shape)), jnp.zeros((steps, 2, *shifts.shape))
    last = lax.while_loop(
        unfinished, step, _State(0, first, first, 0 * ones[:, :1], ones, ones, *room)
    )
    _, coefficients = lax.scan(
        lambda later, row: (row[0] + row[1] * later,) * 2, 0 * ones, last.eliminated, reverse=True
    )
    return size * jnp.einsum("jms,jmr->msr", coefficients, last.images)
