"""Ways to solve one positive definite system."""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial

import jax.numpy as jnp
from jax import lax

from rfjax.numerics.arrays import Array, on_cpu

# From this size on, it pays to skip the mirrored blocks of a Gram matrix.
_SYMMETRY_FROM = 400
# A tall matrix is transposed this many rows at a time, which stay in a CPU's cache.
_CACHED_ROWS = 1024

Linear = Callable[[Array], Array]


class Method(IntEnum):
    """A method that is not good enough gives way to the next."""

    ITERATIVE = 0  # conjugate gradients, with products in single precision
    SINGLE = 1  # the same, preconditioned by Cholesky's factor in single precision
    DOUBLE = 2
    SPARSE = 3  # as DOUBLE, leaving out the rows that have no curvature


def single(values: Array) -> Array:
    return values.astype(jnp.float32)


def gram(rows: Array) -> Array:
    """rows·rowsᵀ. The barrier keeps this layout, in which a CPU is twice as fast."""
    rows = lax.optimization_barrier(rows)
    if min(rows.shape) < _SYMMETRY_FROM:
        return rows @ rows.T
    top, bottom = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    across = bottom @ top.T
    return jnp.block([[gram(top), across.T], [across, gram(bottom)]])


def weighted_gram(features: Array, root: Array, one: Array) -> Array:
    """XᵀDX for √D = `root`, where X is `features` and then a column of `one`."""

    parts, size = math.ceil(len(root) / _CACHED_ROWS), features.shape[1] + 1
    if parts <= 2 or not on_cpu():
        return gram(jnp.vstack([features.T * root, one * root]))
    # Up to four strips of columns, whose products below the diagonal are summed apart.
    height, width = math.ceil(len(root) / parts), 32 * max(3, math.ceil(size / 128))
    lefts = range(0, size, width)
    pairs = [(i, j) for i in lefts for j in lefts if j <= i]

    def add(count: Array, tiles: dict) -> dict:
        top = jnp.minimum(count * height, len(root) - height)
        some, scale = (lax.dynamic_slice_in_dim(x, top, height) for x in (features, root))
        scale *= top + jnp.arange(height) >= count * height
        strips = {i: some[:, i : i + width] * scale[:, None] for i in lefts}
        strips[lefts[-1]] = jnp.column_stack([strips[lefts[-1]], one * scale])
        turned = {i: lax.optimization_barrier(strips[i].T) for i in lefts}
        return {(i, j): tiles[i, j] + turned[i] @ strips[j] for i, j in pairs}

    nothing = jnp.zeros((size, size), features.dtype)
    tiles = {(i, j): nothing[i : i + width, j : j + width] for i, j in pairs}
    tiles = lax.fori_loop(0, parts, add, tiles)
    return jnp.block([[tiles[i, j] if j <= i else tiles[j, i].T for j in lefts] for i in lefts])


def cholesky(matrix: Array) -> Linear:
    """Factorise once for many solutions, in double precision. NaN unless positive definite."""
    # LAPACK wants columns, and the transpose of a symmetric matrix gives them without a copy.
    factor = lax.linalg.cholesky(matrix.T, symmetrize_input=False)

    def solve(right: Array) -> Array:
        solution = right.astype(matrix.dtype)[:, None]
        for transpose in (False, True):
            solution = lax.linalg.triangular_solve(
                factor, solution, left_side=True, lower=True, transpose_a=transpose
            )
        return solution[:, 0].astype(float)

    return solve


def conjugate_gradients(
    times: Linear,
    right: Array,
    precondition: Linear,
    solved: Callable[[Array, Array], Array],
    budget: float,
) -> tuple[Array, Array]:
    """Iterate until `solved(x, residual)`, at most `budget` times, and say whether it got there."""

    def step(state: tuple) -> tuple:
        x, residual, direction, before, _, count = state
        aim = precondition(residual)
        energy = residual @ aim
        direction = aim + energy / (before + 1e-300) * direction
        image = times(direction)
        length = energy / (direction @ image + 1e-300)
        x, residual = x + length * direction, residual - length * image
        return x, residual, direction, energy, solved(x, residual), count + 1

    start = jnp.zeros_like(right), right, jnp.zeros_like(right), jnp.inf, False, 0
    x, *_, good, _ = lax.while_loop(lambda s: ~s[4] & (s[5] < budget), step, start)
    return x, good


def on_curved_rows(function: Callable[[Array], Array], curvature: Array) -> Array:
    """`function` of an index of rows that includes all with curvature, and not many more.

    Shapes are static, so it chooses among a few counts. An accelerator would run every choice.
    """
    rows = len(curvature)
    if not on_cpu():
        return function(slice(None))
    counts = [math.ceil(share * rows) for share in (0.15, 0.3, 0.45, 0.6, 0.8)]
    order = jnp.argsort(curvature == 0)
    choice = jnp.sum(jnp.count_nonzero(curvature) > jnp.array(counts))
    choices = [order[:count] for count in counts] + [slice(None)]
    return lax.switch(choice, [partial(function, chosen) for chosen in choices])
