"""A quadratic loss at many widths and ridges, in one sweep over the columns.

The weights are Xᵀa, where (XXᵀ + penalty)·a = target. The sweep keeps M = (XXᵀ + pole)⁻¹ for one
pole amid the penalties. By Woodbury's identity, a block B of further columns takes ZZᵀ from M:

    Z = MBL⁻ᵀ,  where LLᵀ = 1 + BᵀMB

L is triangular, so the first columns of Z serve every width that ends within the block. Then
a = M·(1 + (penalty − pole)·M)⁻¹·target, and one Krylov space of M serves every penalty.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.attempts import Attempts, Solution
from rfjax.empirical.devices import check, per_trial
from rfjax.empirical.lanczos import damped_products
from rfjax.empirical.linear import single
from rfjax.empirical.quadratic import LeastSquares, keep_certified, pack
from rfjax.numerics.arrays import Array

_BLOCK = 320  # columns
# A CPU multiplies about this many vectors by a matrix in the time that it takes to read the matrix.
_WIDTHS_TOGETHER = 5
# Lanczos's method takes some 9·range^¼ steps for penalties whose ends differ by this factor.
_WIDEST_RANGE, _MOST_STEPS = 3e5, 256
# The most relative residual that rounding may leave, if the weights are to be accurate.
_ACCURATE = 3e-7
# Rounding leaves more than that where the penalty is below this share of ‖X‖².
_LEAST_PENALTY = 1e-10


class _Correction(NamedTuple):
    """Z in both layouts, since a CPU is slow to multiply by a transpose, and B's columns in X."""

    matrix: Array
    transposed: Array
    index: Array


def _block(features: Array, rows: int, start: Array) -> tuple[Array, Array]:
    """The columns from `start` on, and their indices. Earlier ones fill up the last block."""
    size = min(_BLOCK, features.shape[1])
    first = jnp.minimum(start, features.shape[1] - size)
    return lax.dynamic_slice(features, (0, first), (rows, size)), first + jnp.arange(size)


@per_trial
def _no_columns(pole: Array, *, rows: int) -> Array:
    return jnp.eye(rows) / pole


def _times(rows: Array, inverse: Array, index: Array) -> Array:
    """rows·M, at the block of columns `index`. Before the first block, M is diagonal."""
    return lax.cond(index[0] > 0, lambda: rows @ inverse, lambda: rows * inverse[0, 0])


@per_trial
def _correction(features: Array, system: LeastSquares, inverse: Array, start: Array) -> _Correction:
    columns, index = _block(features, len(system.root), start)
    # An intercept fits its own direction, and leaves the columns the rest.
    columns = system.without_free(system.root * columns.T * (index >= start)[:, None])
    image = _times(columns, inverse, index)
    inner = jnp.eye(len(index)) + image @ columns.T
    factor = lax.linalg.cholesky(inner.T, symmetrize_input=False)
    transposed = lax.linalg.triangular_solve(factor, image, left_side=True, lower=True)
    return _Correction(transposed.T, transposed, index)


@per_trial
def _absorb(inverse: Array, correction: _Correction) -> Array:
    """M − ZZᵀ, of which one quarter mirrors another."""
    half, (matrix, transposed, _) = len(inverse) // 2, correction
    top = inverse[:half] - matrix[:half] @ transposed
    corner = inverse[half:, half:] - matrix[half:] @ transposed[:, half:]
    return jnp.block([[top], [top[:, half:].T, corner]])


@per_trial
def _duals(
    inverse: Array,
    correction: _Correction,
    system: LeastSquares,
    widths: Array,
    shifts: Array,
    *,
    steps: int,
) -> Array:
    """a for each of the `widths`, which end in one block, and each penalty in its row."""
    used = correction.index < widths[:, None]

    def product(inverse: Array, matrix: Array, transposed: Array, vectors: Array) -> Array:
        vectors = vectors.astype(inverse.dtype)
        before = _times(vectors, inverse, correction.index)
        return (before - (used * (vectors @ matrix)) @ transposed).astype(float)

    parts = inverse, correction.matrix, correction.transposed
    times, roughly = partial(product, *parts), partial(product, *map(single, parts))
    duals = damped_products(times, roughly, system.without_free(system.target), shifts, steps)
    return system.without_free(duals)


@per_trial
def _assess(
    features: Array, system: LeastSquares, widths: Array, penalties: Array, duals: Array
) -> Array:
    """At the dual point −penalty·a, the duality gap is half the squared residual of a's system."""
    widths, root = jnp.repeat(widths, penalties.shape[1])[:, None], system.root
    duals = duals.reshape(len(widths), -1)

    def add(count: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, linear = state
        columns, index = _block(features, len(root), count * _BLOCK)
        part = (root * duals) @ columns * ((index >= count * _BLOCK) & (index < widths))
        before = lax.dynamic_slice_in_dim(weights, index[0], len(index), 1)
        weights = lax.dynamic_update_slice_in_dim(weights, before + part, index[0], 1)
        return weights, linear + part @ columns.T

    nothing = jnp.zeros((len(duals), features.shape[1])), jnp.zeros_like(duals)
    weights, linear = lax.fori_loop(0, (widths.max() - 1) // _BLOCK + 1, add, nothing)
    intercept, prediction, misfit = system.complete(linear)
    residual = misfit - penalties.reshape(-1, 1) * duals
    return pack(jnp.vecdot(residual, residual) / 2, weights, intercept, prediction, misfit)


def sweep(
    attempts: Attempts, widths: np.ndarray, ridges: np.ndarray
) -> Iterator[tuple[int, np.ndarray, Solution]]:
    """Solve at the rising `widths`, each with its row of falling `ridges`, where that pays.

    Yields a row, the columns in it that are solved, and their solutions along a first axis.
    """
    design, penalties = attempts.design, attempts.rows * ridges
    shares = widths / design.held_rows(attempts.rows)
    least = _LEAST_PENALTY * design.rows * design.row_energy(widths[-1]).max()
    for band in _bands(penalties, least):
        # Both costs are in Cholesky factorisations of XXᵀ.
        apart = (np.minimum(shares, 1) ** 2).sum() * min(len(band), 5)
        if apart > (4 if len(band) == 1 else 9) * shares[-1]:
            for row, solved in enumerate(_sweep(attempts, widths, penalties[:, band])):
                if (good := np.flatnonzero(~solved.unsolved.any(1))).size:
                    yield row, band[good], Solution(*(x[good] for x in solved))


def _bands(penalties: np.ndarray, least: float) -> list[np.ndarray]:
    """The columns whose penalties are above `least`, in groups that can share a pole."""
    low, high = penalties.min(0), penalties.max(0)
    if not len(usable := np.flatnonzero((low > least) & (high <= _WIDEST_RANGE * low))):
        return []
    # Cut the range into the fewest equal parts that are narrow enough.
    depth = np.log(high[usable].max() / low[usable]) / np.log(_WIDEST_RANGE)
    band = np.ceil(depth / (depth.max() + 1e-9) * np.ceil(depth.max())).clip(1)
    return [usable[band == own] for own in np.unique(band)]


def _sweep(attempts: Attempts, widths: np.ndarray, penalties: np.ndarray) -> Iterator[Solution]:
    """The solutions at each width in turn."""
    features, each = attempts.design.features, attempts.design.each
    system, blank = LeastSquares.of(attempts), attempts.blank()
    # Without a column, the misfit would have this squared norm.
    energy = np.vecdot(system.target, system.target) - np.vecdot(system.target, system.free) ** 2
    pole = penalties.min() * math.sqrt(penalties.max() / penalties.min())
    steps = _MOST_STEPS if np.ptp(penalties) else 1
    # Groups of one size compile once, and should split the fullest block evenly.
    most = np.bincount((widths - 1) // _BLOCK).max()
    together = math.ceil(most / math.ceil(most / _WIDTHS_TOGETHER))

    inverse = _no_columns(each(pole), rows=system.root.shape[1])
    for start in range(0, widths[-1], _BLOCK):
        check(attempts.stop)
        correction = _correction(features, system, inverse, each(start))
        within = np.flatnonzero((start < widths) & (widths <= start + _BLOCK))
        for first in range(0, len(within), together):
            check(attempts.stop)
            some = within[first : first + together]
            ends, own = (each(x[np.resize(some, together)]) for x in (widths, penalties))
            duals = _duals(inverse, correction, system, ends, own - pole, steps=steps)
            found = np.asarray(_assess(features, system, ends, own, duals)).swapaxes(0, 1)
            for row, packed in zip(penalties[some], np.split(found, together), strict=False):
                solution = Solution(*(np.repeat(x[None], len(row), 0) for x in blank))
                keep_certified(attempts, solution, row[:, None], packed, _ACCURATE**2 * energy / 2)
                yield solution
        if start + _BLOCK < widths[-1]:
            inverse = _absorb(inverse, correction)
