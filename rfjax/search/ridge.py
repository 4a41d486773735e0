"""The best ridge."""

import jax.numpy as jnp
import numpy as np

from rfjax.model.problem import Problem, require_problem
from rfjax.model.spectra import Spectrum
from rfjax.numerics.arrays import Array, detach, namespace
from rfjax.numerics.chunks import Job
from rfjax.search.optimum import Optimum, optimum
from rfjax.search.scalar import Axis, tune
from rfjax.theory.predict import probe

TOP_RIDGE = 1e8


def _with_ridge(problem: Problem, ridge: Array) -> Problem:
    return problem.unchecked(ridge=ridge)


def _extremes(spectrum: Spectrum) -> Array:
    return jnp.stack(spectrum.extremes())


def eigenvalue_range(problem: Problem) -> list[Array]:
    """The scale of the features' smallest non-zero eigenvalues, and the largest."""
    return problem.features.spectrum().map_points(Job(_extremes, 2))


def _ridge_axis(problem: Problem) -> tuple[Axis, Array]:
    """The ridges to search, in the units of the features, labels and loss, and the top's error."""
    smallest, largest = eigenvalue_range(problem)
    xp = namespace(problem)
    top = xp.maximum(TOP_RIDGE, 1e6 * largest)
    far = probe(_with_ridge(problem, top))
    size, overlap, norm = map(xp.asarray, (far.train_error, far.overlap, far.orthogonal_norm))
    labels = xp.sqrt(size) if problem.teacher.task == "regression" else 1.0
    # Up there predictions shrink like 1/ridge. At `unit`, they would be as large as the labels.
    unit = top * xp.hypot(overlap, norm) / xp.maximum(labels, 1e-100)
    unit = xp.where(unit > 1e-12 * largest, unit, largest)
    low = unit * xp.maximum(3e-3 * smallest / largest, 1e-12)
    bottom = xp.where(problem.teacher.allows_no_ridge(), 0.0, 1e-6 * low)
    return Axis(bottom, low, 3 * unit, top, 2.4), xp.asarray(far.test_error)


def best_ridge(problem: Problem) -> tuple[Array, Array]:
    """The best ridge at each point, and whether its search finished."""
    problem = _with_ridge(problem, np.ones(problem.ridge.shape))
    return tune(_with_ridge, problem, *_ridge_axis(detach(problem)))


def optimal_ridge(problem: Problem) -> Optimum:
    """The ridge with the least test error, for each point of the batch on its own.

    The given ridge is ignored, and no bracket is needed. The range is 0 to 1e8, or to 1e6 times
    the features' largest eigenvalue if that is more. The result is exactly 0 where that limit is
    best, and the top of the range where the error falls for ever. Class labels with noise allow no
    ridge of 0, and get a tiny one in its place.

    It works under `jit`, `vmap` and `grad`: the best ridge and its error are both differentiable.

    Examples
    --------
    >>> import rfjax as rf
    >>> problem = rf.Problem(rf.Regression(noise=0.5), rf.Isotropic(), "squared", 2.0, ridge=1.0)
    >>> round(float(rf.optimal_ridge(problem).problem.ridge), 4)
    0.125
    """
    require_problem(problem)
    ridge, finished = best_ridge(problem)
    return optimum(_with_ridge(problem, ridge), finished)
