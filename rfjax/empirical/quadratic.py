"""A quadratic loss: one Newton step from 0, for a whole path of ridges at once."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.attempts import Attempts, Solution
from rfjax.empirical.devices import check, per_trial
from rfjax.empirical.linear import cholesky, weighted_gram
from rfjax.numerics.arrays import Array

# With this many ridges or more, a quadratic loss takes one decomposition for up to that many.
_SHORTEST_PATH, _LONGEST_PATH = 6, 256


def shifted_solves(matrix: Array, right: Array, shifts: Array) -> Array:
    """(matrix + shift)⁻¹·right in one row for each shift, at about the cost of five Cholesky's."""
    if len(shifts) == 1:
        return cholesky(matrix + shifts[0] * jnp.eye(len(matrix)))(right)[None]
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


class LeastSquares(NamedTuple):
    """The loss as ‖target − root·prediction‖²/2. An intercept fits the direction `free`."""

    root: Array
    target: Array
    free: Array

    @classmethod
    def of(cls, attempts: Attempts) -> "LeastSquares":
        task = attempts.task
        centre, _, curvature = (x[:, None] for x in task.kernel.parabola())
        root = np.sqrt(curvature) * task.scale
        target = np.sqrt(curvature) * (centre + task.shift) * task.present
        free = root / np.sqrt(np.vecdot(root, root))[:, None]
        return cls(root, target, attempts.design.fit_intercept * free)

    def without_free(self, vectors: Array) -> Array:
        return vectors - (vectors @ self.free)[..., None] * self.free

    def complete(self, linear: Array) -> tuple[Array, Array, Array]:
        """For each row of Xw, the best intercept, and with it the predictions and the misfit."""
        intercept = (self.target - self.root * linear) @ self.free / jnp.linalg.norm(self.root)
        prediction = linear + intercept[:, None]
        return intercept, prediction, self.target - self.root * prediction


def pack(gap: Array, weights: Array, intercept: Array, prediction: Array, misfit: Array) -> Array:
    """One row a fit, for `keep_certified`. Each further array would slow a small fit by 5%."""
    return jnp.column_stack([gap, intercept, prediction, misfit, weights])


def _times(rows: Array, matrix: Array) -> Array:
    """rows·matrix. XLA would copy a transposed matrix to multiply it by a stack of one row."""
    return (matrix.T @ rows[0])[None] if len(rows) == 1 else rows @ matrix


def _pull(slopes: Array, features: Array) -> Array:
    """Xᵀg for each row g, which may be shorter than a column."""
    return jnp.pad(slopes, [(0, 0), (0, len(features) - slopes.shape[1])]) @ features


def _assess(
    features: Array, width: Array, system: LeastSquares, penalties: Array, weights: Array
) -> Array:
    """At the dual point −misfit, only the gradient's term is left of the duality gap."""
    used = jnp.arange(features.shape[1]) < width
    weights = jnp.where(used, weights, 0.0)
    intercept, prediction, misfit = system.complete(
        _times(weights, features.T)[:, : len(system.root)]
    )
    pulls = _pull(system.root * system.without_free(misfit), features)
    gradient = jnp.where(used, penalties[:, None] * weights - pulls, 0.0)
    gap = jnp.vecdot(gradient, gradient) / penalties + (misfit @ system.free) ** 2
    return pack(gap / 2, weights, intercept, prediction, misfit)


@per_trial
def _primal(
    features: Array, width: Array, system: LeastSquares, penalties: Array, *, columns: int
) -> Array:
    root, target, free = system
    seen, used = features[: len(root), :columns], jnp.arange(columns) < width
    bordered = weighted_gram(seen, root, jnp.ones(()))
    mean = jnp.any(free != 0) * bordered[-1, :-1] / jnp.sqrt(bordered[-1, -1])
    matrix = jnp.where(used & used[:, None], bordered[:-1, :-1] - jnp.outer(mean, mean), 0.0)
    right = (root * system.without_free(target)) @ seen
    weights = shifted_solves(matrix, jnp.where(used, right, 0.0), penalties)
    weights = jnp.pad(weights, [(0, 0), (0, features.shape[1] - columns)])
    return _assess(features, width, system, penalties, weights)


@per_trial
def _dual(
    features: Array, width: Array, system: LeastSquares, penalties: Array, gram: Array
) -> Array:
    root, target, free = system
    image = root * (gram @ (root * free))
    image -= free * (free @ image) / 2
    matrix = root[:, None] * gram * root - jnp.outer(free, image) - jnp.outer(image, free)
    solved = system.without_free(shifted_solves(matrix, system.without_free(target), penalties))
    return _assess(features, width, system, penalties, _pull(root * solved, features))


@np.errstate(all="ignore")
def keep_certified(
    attempts: Attempts,
    solution: Solution,
    penalty: np.ndarray,
    packed: np.ndarray,
    most: Array = np.inf,
) -> None:
    """Store the `packed` fits that have their certificate, and an absolute gap of at `most`."""
    gap, intercept, rest = packed[..., 0], packed[..., 1], packed[..., 2:]
    rows = solution.slope.shape[-1]
    prediction, misfit = rest[..., :rows], rest[..., rows : 2 * rows]
    weights = rest[..., 2 * rows :]
    _, least, curvature = attempts.task.kernel.parabola()
    loss = np.vecdot(misfit, misfit) / 2 + attempts.rows * least
    relative = gap / (np.abs(loss + penalty * np.vecdot(weights, weights) / 2) + 1e-300)
    values = weights, intercept, prediction, -np.sqrt(curvature)[:, None] * misfit, loss, relative
    attempts.record(solution, (relative <= attempts.tolerance) & (gap <= most), *values)


def solve_quadratic(attempts: Attempts, solutions: list[Solution], penalties: np.ndarray) -> None:
    """Store the fits that can be certified, at every row of `penalties` that holds no 0."""
    design, rows, width = attempts.design, attempts.rows, attempts.width
    problem = design.features, design.each(width), LeastSquares.of(attempts)
    penalised, columns = np.flatnonzero(penalties.all(1)), design.held_columns(width)
    length = _LONGEST_PATH if len(penalised) >= _SHORTEST_PATH else 1
    for start in range(0, len(penalised), length):
        check(attempts.stop)
        path = penalised[start : start + length]
        if columns <= 0.7 * design.held_rows(rows):
            found = _primal(*problem, penalties[path].T, columns=columns)
        else:
            found = _dual(*problem, penalties[path].T, design.grams(rows, width)[0])
        for i, packed in zip(path, np.asarray(found).swapaxes(0, 1), strict=True):
            keep_certified(attempts, solutions[i], penalties[i], packed)
