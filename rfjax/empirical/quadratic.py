"""A quadratic loss: one Newton step from 0, for a whole path of ridges at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.attempts import Attempts, Solution
from rfjax.empirical.certificate import Certificate, certify
from rfjax.empirical.design import Design
from rfjax.empirical.devices import check, per_trial
from rfjax.empirical.linear import cholesky_solve, weighted_gram
from rfjax.empirical.steps import Task
from rfjax.numerics.arrays import Array

# With this many ridges or more, a quadratic loss takes one decomposition for up to that many.
_SHORTEST_PATH, _LONGEST_PATH = 6, 256


def shifted_solves(matrix: Array, right: Array, shifts: Array) -> Array:
    """(matrix + shift)⁻¹·right in one row for each shift, at about the cost of five Cholesky's."""
    if len(shifts) == 1:
        return cholesky_solve(matrix + shifts[0] * jnp.eye(len(matrix)), right)[None]
    reflectors, diagonal, beside, scales = lax.linalg.tridiagonal(matrix.T)

    def rotate(columns: Array, transpose: bool) -> Array:
        rest = lax.linalg.ormqr(reflectors[1:, :-1], scales, columns[1:], transpose=transpose)
        return jnp.vstack([columns[:1], rest])

    rotated = rotate(right[:, None], transpose=True)
    below, above = jnp.pad(beside, (1, 0)), jnp.pad(beside, (0, 1))
    solved = lax.map(
        lambda shift: lax.linalg.tridiagonal_solve(below, diagonal + shift, above, rotated), shifts
    )
    return rotate(solved[..., 0].T, transpose=False).T


def _times(rows: Array, matrix: Array) -> Array:
    """rows·matrix. XLA would copy a transposed matrix to multiply it by a stack of one row."""
    return (matrix.T @ rows[0])[None] if len(rows) == 1 else rows @ matrix


def _pull(slopes: Array, features: Array) -> Array:
    """Xᵀg for each row g, which may be shorter than a column."""
    return jnp.pad(slopes, [(0, 0), (0, len(features) - slopes.shape[1])]) @ features


class LeastSquares(NamedTuple):
    """The loss as ‖root·prediction − target‖²/2. An intercept fits the direction `free`."""

    root: Array
    target: Array
    free: Array

    def without_free(self, vectors: Array) -> Array:
        return vectors - (vectors @ self.free)[..., None] * self.free

    def intercept(self, linear: Array) -> Array:
        """The best one to add to each row of predictions."""
        return (self.target - self.root * linear) @ self.free / jnp.linalg.norm(self.root)


@per_trial
def least_squares(task: Task, one: Array) -> LeastSquares:
    _, slope, curvature = task.envelope(-task.shift, 0.0, direct=True)
    root = task.scale * jnp.sqrt(curvature)
    target = jnp.where(task.present, -slope / jnp.sqrt(curvature), 0.0)
    return LeastSquares(root, target, one * root / jnp.sqrt(root @ root))


@per_trial
def _primal(
    features: Array,
    width: Array,
    root: Array,
    target: Array,
    free: Array,
    penalties: Array,
    *,
    columns: int,
) -> Array:
    seen, used = features[: len(root), :columns], jnp.arange(columns) < width
    bordered = weighted_gram(seen, root, jnp.ones(()))
    mean = jnp.any(free != 0) * bordered[-1, :-1] / jnp.sqrt(bordered[-1, -1])
    matrix = jnp.where(used & used[:, None], bordered[:-1, :-1] - jnp.outer(mean, mean), 0.0)
    right = (root * (target - free * (free @ target))) @ seen
    weights = shifted_solves(matrix, jnp.where(used, right, 0.0), penalties)
    return jnp.pad(weights, [(0, 0), (0, features.shape[1] - columns)])


@per_trial
def _dual(
    features: Array, gram: Array, root: Array, target: Array, free: Array, penalties: Array
) -> Array:
    image = root * (gram @ (root * free))
    image -= free * (free @ image) / 2
    matrix = root[:, None] * gram * root - jnp.outer(free, image) - jnp.outer(image, free)
    solved = shifted_solves(matrix, target - free * (free @ target), penalties)
    solved -= jnp.outer(solved @ free, free)
    return _pull(root * solved, features)


@per_trial
def _assess(
    features: Array,
    width: Array,
    task: Task,
    root: Array,
    target: Array,
    free: Array,
    penalties: Array,
    weights: Array,
) -> tuple[Array, ...]:
    """Everything that the certificate needs, from the features themselves."""
    used = jnp.arange(features.shape[1]) < width
    weights = jnp.where(used, weights, 0.0)
    linear = _times(weights, features.T)[:, : len(root)]
    intercept = (target - root * linear) @ free / jnp.sqrt(root @ root)
    prediction = linear + intercept[:, None]
    point, slope, _ = task.envelope(task.argument(prediction), 0.0, direct=True)
    pulls = _pull(task.scale * slope, features)
    gradient = jnp.where(used, penalties[:, None] * weights + pulls, 0.0)
    norms = [jnp.vecdot(x, x) for x in (weights, gradient)]
    products = jnp.stack([norms[0], intercept, norms[1], 0 * intercept], -1)
    return weights, prediction, slope, jax.vmap(task.totals)(prediction, point, slope), products


def ridge_path(
    design: Design, task: Task, rows: int, width: int, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, Certificate]:
    """Weights, intercepts, predictions, slopes, losses and certificates, with ridges first.

    `penalties` has the shape (ridges, trials).
    """
    system = *least_squares(task, design.each(1.0 * design.fit_intercept)), penalties.T
    columns, features = design.held_columns(width), design.features
    if columns <= 0.7 * design.held_rows(rows):
        weights = _primal(features, design.each(width), *system, columns=columns)
    else:
        weights = _dual(features, design.grams(rows, width)[0], *system)
    assessed = _assess(features, design.each(width), task, *system, weights)
    weights, prediction, slope, totals, products = map(np.asarray, assessed)
    weights, prediction, slope = (x.swapaxes(0, 1) for x in (weights, prediction, slope))
    certificate = certify(totals, products, penalties, design.fit_intercept)
    return weights, products.T[1], prediction, slope, totals.T[0], certificate


def solve_quadratic(attempts: Attempts, solutions: list[Solution], penalties: np.ndarray) -> None:
    """Store the fits that can be certified, at every row of `penalties` that holds no 0."""
    problem = attempts.design, attempts.task, attempts.rows, attempts.width
    penalised = np.flatnonzero(penalties.all(1))
    length = _LONGEST_PATH if len(penalised) >= _SHORTEST_PATH else 1
    for start in range(0, len(penalised), length):
        check(attempts.stop)
        path = penalised[start : start + length]
        *values, certificate = ridge_path(*problem, penalties[path])
        for i, *own, gap in zip(path, *values, certificate.gap, strict=True):
            attempts.record(solutions[i], gap <= attempts.tolerance, *own, gap)
