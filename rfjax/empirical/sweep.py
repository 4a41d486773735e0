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
from rfjax.empirical.quadratic import LeastSquares, least_squares
from rfjax.empirical.steps import Task
from rfjax.numerics.arrays import Array

_BLOCK = 320
# A CPU multiplies this many vectors by a matrix in the time that it takes to read the matrix.
_WIDTHS_TOGETHER = 4
# Lanczos's method takes some 9·range^¼ steps for penalties whose ends differ by this factor.
_WIDEST_RANGE, _MOST_STEPS = 3e5, 256
# Relative residuals: the one sought, and the most that rounding may leave in accurate weights.
_GOAL, _ACCURATE = 1e-8, 1e-7
# Rounding leaves more than that where the penalty is below this share of ‖X‖².
_LEAST_PENALTY = 1e-10


class _Correction(NamedTuple):
    """Z in both layouts, since a CPU is slow to multiply by a transpose, and B's columns in X."""

    matrix: Array
    transposed: Array
    index: Array


def _block(features: Array, root: Array, start: Array) -> tuple[Array, Array]:
    """The weighted columns from `start` on, with zeros before them if too few are left."""
    size = min(_BLOCK, features.shape[1])
    index = jnp.minimum(start, features.shape[1] - size) + jnp.arange(size)
    columns = lax.dynamic_slice(features, (0, index[0]), (len(root), size))
    return jnp.where(index >= start, root[:, None] * columns, 0.0), index


@per_trial
def _no_columns(free: Array, pole: Array) -> Array:
    """An intercept is a column without a penalty, which leaves nothing in its direction."""
    return (jnp.eye(len(free)) - jnp.outer(free, free)) / pole


@per_trial
def _correction(features: Array, root: Array, inverse: Array, start: Array) -> _Correction:
    columns, index = _block(features, root, start)
    image = lax.optimization_barrier(columns.T) @ inverse
    factor = lax.linalg.cholesky((jnp.eye(len(index)) + image @ columns).T, symmetrize_input=False)
    transposed = lax.linalg.triangular_solve(factor, image, left_side=True, lower=True)
    return _Correction(transposed.T, transposed, index)


@partial(per_trial, reuse=(0,))
def _absorb(inverse: Array, correction: _Correction) -> Array:
    return inverse - correction.matrix @ correction.transposed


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

    def times(vectors: Array) -> Array:
        return vectors @ inverse - (used * (vectors @ correction.matrix)) @ correction.transposed

    duals = damped_products(times, system.without_free(system.target), shifts, _GOAL, steps)
    return system.without_free(duals)


@per_trial
def _assess(
    features: Array, task: Task, system: LeastSquares, widths: Array, penalties: Array, duals: Array
) -> tuple[Array, ...]:
    """The weights, intercepts, predictions, slopes, losses, gaps and relative residuals.

    At the dual point −penalty·a, the duality gap is half the squared residual of a's system.
    """
    (root, target, _), batch = system, penalties.shape
    widths, penalties = jnp.repeat(widths, batch[1])[:, None], penalties.ravel()
    duals = duals.reshape(len(widths), -1)

    def add(count: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, linear = state
        columns, index = _block(features, jnp.ones(len(root)), count * _BLOCK)
        part = jnp.where(index < widths, (root * duals) @ columns, 0.0)
        before = lax.dynamic_slice_in_dim(weights, index[0], len(index), 1)
        weights = lax.dynamic_update_slice_in_dim(weights, before + part, index[0], 1)
        return weights, linear + part @ columns.T

    nothing = jnp.zeros((len(duals), features.shape[1])), jnp.zeros_like(duals)
    weights, linear = lax.fori_loop(0, (widths.max() - 1) // _BLOCK + 1, add, nothing)
    intercept = system.intercept(linear)
    prediction = linear + intercept[:, None]
    loss = jnp.where(task.present, task.kernel.value(task.argument(prediction)), 0.0).sum(1)
    residual = jnp.linalg.norm(target - root * prediction - penalties[:, None] * duals, axis=1)
    gap = residual**2 / jnp.abs(2 * loss + penalties * jnp.vecdot(weights, weights))
    size = jnp.linalg.norm(system.without_free(target))
    slope = -penalties[:, None] * duals * root / jnp.where(root > 0, task.scale, 1.0)
    values = weights, intercept, prediction, slope, loss, gap, residual / size
    return tuple(x.reshape(*batch, *x.shape[1:]) for x in values)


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
            for row, (good, solved) in enumerate(_sweep(attempts, widths, penalties[:, band])):
                if good.any():
                    yield row, band[good], solved


def _bands(penalties: np.ndarray, least: float) -> list[np.ndarray]:
    """The columns whose penalties are above `least`, in groups that can share a pole."""
    low, high = penalties.min(0), penalties.max(0)
    if not len(usable := np.flatnonzero((low > least) & (high <= _WIDEST_RANGE * low))):
        return []
    depth = np.log(high[usable].max() / low[usable]) / np.log(_WIDEST_RANGE)
    band = np.ceil(depth / (depth.max() + 1e-9) * np.ceil(depth.max())).clip(1)
    return [usable[band == own] for own in np.unique(band)]


def _sweep(
    attempts: Attempts, widths: np.ndarray, penalties: np.ndarray
) -> Iterator[tuple[np.ndarray, Solution]]:
    features, each = attempts.design.features, attempts.design.each
    system = least_squares(attempts.task, each(1.0 * attempts.design.fit_intercept))
    pole = penalties.min() * math.sqrt(penalties.max() / penalties.min())
    steps = _MOST_STEPS if np.ptp(penalties) else 1
    inverse = _no_columns(system.free, each(pole))
    for start in range(0, widths[-1], _BLOCK):
        check(attempts.stop)
        correction = _correction(features, system.root, inverse, each(start))
        within = np.flatnonzero((start < widths) & (widths <= start + _BLOCK))
        for first in range(0, len(within), _WIDTHS_TOGETHER):
            check(attempts.stop)
            some = within[first : first + _WIDTHS_TOGETHER]
            held = np.resize(some, _WIDTHS_TOGETHER)
            ends, own = each(widths[held]), each(penalties[held])
            duals = _duals(inverse, correction, system, ends, own - pole, steps=steps)
            assessed = _assess(features, attempts.task, system, ends, own, duals)
            values = [np.moveaxis(np.asarray(x), 0, 2) for x in assessed]
            yield from (_keep(attempts, *(x[i] for x in values)) for i in range(len(some)))
        if start + _BLOCK < widths[-1]:
            inverse = _absorb(inverse, correction)


def _keep(attempts: Attempts, *values: np.ndarray) -> tuple[Array, Solution]:
    """Which of a width's ridges are solved in every trial, and their solutions."""
    *fit, gap, residual = values
    good = ((gap <= attempts.tolerance) & (residual <= _ACCURATE)).all(1)
    solution = Solution(*(np.repeat(x[None], good.sum(), 0) for x in attempts.blank()))
    attempts.record(solution, solution.unsolved, *(x[good] for x in (*fit, gap)))
    return good, solution
