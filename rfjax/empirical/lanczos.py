"""Many shifted systems from one Krylov space, by Lanczos's method."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from rfjax.numerics.arrays import Array

# The relative residual that is sought, and the one from which products may be in single precision.
_GOAL, _ROUGH = 4e-8, 5e-5


class _State(NamedTuple):
    """The tridiagonal form T of each M grows by a row a step, and 1 + shift·T is eliminated."""

    count: Array
    before: Array
    vector: Array
    beside: Array  # the last entry next to T's diagonal
    pivot: Array
    residual: Array
    images: Array  # M times each vector so far
    eliminated: Array  # the right side, and minus the entry above the diagonal, over each pivot


def _step(times: Callable[[Array], Array], shifts: Array, state: _State) -> _State:
    count, before, vector, beside, pivot, residual, images, eliminated = state
    image = times(vector)
    following = image - beside * before
    diagonal = jnp.vecdot(vector, following)[:, None]
    following -= diagonal * vector
    pivot = 1 + shifts * diagonal - (shifts * beside) ** 2 / pivot
    beside = jnp.linalg.norm(following, axis=1, keepdims=True) + 1e-300
    ratio = -shifts * beside / pivot
    images = images.at[:, count].set(image)
    eliminated = eliminated.at[count].set(jnp.stack([residual / pivot, ratio]))
    vectors = vector, following / beside
    return _State(count + 1, *vectors, beside, pivot, residual * ratio, images, eliminated)


def damped_products(
    times: Callable[[Array], Array],
    roughly: Callable[[Array], Array],
    right: Array,
    shifts: Array,
    steps: int,
) -> Array:
    """M·(1 + shift·M)⁻¹·right, for each symmetric M and each shift in its row of `shifts`.

    `times` multiplies each row of its argument by that row's M, and `roughly` does so in single
    precision. A product's error counts in proportion to the residual, so later ones can be rough.
    With shifts of 0, one step is enough.
    """

    def unfinished(goal: float, state: _State) -> Array:
        return (state.count < steps) & (jnp.abs(state.residual) > goal).any()

    size, ones = jnp.linalg.norm(right), jnp.ones_like(shifts)
    first = jnp.tile(right / size, (len(ones), 1))
    room = jnp.zeros((len(ones), steps, len(right))), jnp.zeros((steps, 2, *ones.shape))
    state = _State(0, first, first, 0 * ones[:, :1], ones, ones, *room)
    for product, goal in [(times, _ROUGH), (roughly, _GOAL)][:steps]:
        state = lax.while_loop(partial(unfinished, goal), partial(_step, product, shifts), state)

    def substitute(back: Array, table: Array) -> Array:
        row = state.count - 2 - back
        return table.at[row, 0].add(table[row, 1] * table[row + 1, 0])

    coefficients = lax.fori_loop(0, state.count - 1, substitute, state.eliminated)[:, 0]
    return size * coefficients.transpose(1, 2, 0) @ state.images
