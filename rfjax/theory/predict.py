"""`predict`: from a problem to its saddle point, and from there to what a user measures."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.model.checks import brief
from rfjax.model.kernels import Kernel
from rfjax.model.losses import SquaredHinge
from rfjax.model.part import Part, Slot, pointwise
from rfjax.model.problem import Problem
from rfjax.model.results import Result, Status, warn_of_failures
from rfjax.numerics.arrays import (
    Array,
    detach,
    freeze_unless,
    is_traced,
    namespace,
    require_x64,
)
from rfjax.theory.implicit import saddle_point
from rfjax.theory.saddle import Saddle, State
from rfjax.theory.solver import Solution

# A ridge of 0 is solved at this multiple of the features' smallest eigenvalue. What has a limit
# has then reached it to rounding error, and what still moves with the ridge is 0 or infinite.
VANISHING_RIDGE = 1e-26
# The interpolation threshold is approached to this relative distance, from the side of more features.
THRESHOLD_GAP = 1e-9
_HUGE = 1e50  # stands for infinity inside a formula


class Prediction(Result):
    """What `predict` returns: the fields of `Result`, in the limit of many dimensions, and these.

    Attributes
    ----------
    prox_step
        V, the step of the Moreau envelope: how far a training sample pulls its own prediction.
    mean_curvature
        τ, the envelope's mean second derivative.
    residual
        The relative size of the last Newton step, which was taken with a doubled quadrature. It
        bounds both errors, and the error left after the step is far smaller.
    """

    prox_step: Array
    mean_curvature: Array
    residual: Array


class _Values(NamedTuple):
    test_error: Array
    train_error: Array
    train_loss: Array
    objective: Array
    overlap: Array
    orthogonal_norm: Array
    intercept: Array
    correlation: Array
    weight_norm: Array
    prox_step: Array
    mean_curvature: Array
    residual: Array
    status: Array


class _Job(Part):
    saddle: Saddle
    wanted: Array


def _limit(solution: Solution, ridgeless: Array, critical: Array) -> State:
    """The state as the jitter, and a ridge of 0, vanish: a power of either is 0 or infinite."""
    value, scale = jax.lax.stop_gradient((solution.state, solution.setting.scale))
    blurred = jnp.abs(solution.by_jitter) > 0.3 * jnp.abs(value)
    power = jnp.where(blurred, solution.by_jitter, ridgeless * solution.by_ridge) / value
    grows = (power < -0.005) & (jnp.abs(value) > 1e-6 * scale)
    vanishes = (power > 0.005) | (
        ridgeless & _among("train_loss", "train_error") & (abs(value) < 1e-15 * scale)
    )
    # At the threshold any misfit is magnified without bound, and no misfit leaves no error.
    noisy = State(*value).orthogonal_norm > 1e-3 * scale
    grows |= critical & noisy & _among("orthogonal_norm", "weight_norm")
    vanishes |= critical & ~noisy & _among("orthogonal_norm")
    return State(*jnp.where(vanishes, 0.0, jnp.where(grows, _HUGE * value, solution.state)))


def _among(*names: str) -> np.ndarray:
    return np.isin(State._fields, names)


def _predict_point(job: _Job) -> Array:
    saddle, ridgeless = job.saddle, job.saddle.ridge == 0
    rank, smallest = jax.lax.stop_gradient((saddle.spectrum.rank(), saddle.spectrum.extremes()[0]))
    low, high = jax.lax.stop_gradient(saddle.kernel.minimisers())
    critical = jnp.abs(saddle.samples_per_dim / rank - 1) < THRESHOLD_GAP
    critical &= ridgeless & (jnp.abs(high - low) < 1e-9)
    saddle = saddle.unchecked(
        ridge=jnp.where(ridgeless, VANISHING_RIDGE * smallest, saddle.ridge),
        samples_per_dim=jnp.where(critical, rank * (1 - THRESHOLD_GAP), saddle.samples_per_dim),
    )
    solution = saddle_point(saddle, job.wanted > 0)
    good, state = solution.converged, _limit(solution, ridgeless, critical)
    state, teacher, ridge = freeze_unless(good, (state, saddle.teacher, job.saddle.ridge))
    overlap, norm, intercept = state.overlap, state.orthogonal_norm, state.intercept
    size = jnp.sqrt(jnp.where((overlap == 0) & (norm == 0), 1.0, overlap**2 + norm**2))
    correlation = overlap / size
    values = _Values(
        teacher.test_error(overlap, norm, intercept),
        state.train_error,
        state.train_loss,
        state.train_loss + ridge * state.weight_norm**2 / 2,
        overlap,
        norm,
        intercept,
        jnp.where((norm > 1e-10 * _HUGE) & (jnp.abs(correlation) < 1e-30), 0.0, correlation),
        state.weight_norm,
        state.prox_step,
        state.mean_curvature,
        solution.residual,
        0.0,
    )
    row = jnp.stack(values[:-1])
    row = jnp.where(jnp.abs(row) > 1e-7 * _HUGE, jnp.inf * jax.lax.stop_gradient(row), row)
    status = jnp.where(state.weight_norm > 1e-7 * _HUGE, Status.UNBOUNDED, Status.OK)
    good &= ~jnp.isnan(row).any()
    return jnp.append(jnp.where(good, row, jnp.nan), jnp.where(good, status, Status.NOT_CONVERGED))


def _solve(saddle: Saddle, wanted: Array) -> _Values:
    cost = saddle.teacher.cost
    return _Values(
        *_Job(saddle, 1.0 * wanted).map_points(_predict_point, len(_Values._fields), cost)
    )


@pointwise
def _far_margin(kernel: Kernel) -> tuple[Array, Array]:
    """Whether a loss fades like exp(−margin) and never reaches its infimum, and that infimum."""
    fades = (kernel.minimisers()[0] == jnp.inf) & (jnp.abs(kernel.slope(1e5)) < 1e-30)
    return fades, kernel.value(1e5)


def _solve_with_margins(saddle: Saddle, valid: Array) -> _Values:
    """As `_solve`, but where a fading loss separates the data at ridge 0, take the max margin.

    Such a fit turns towards the max-margin one only like 1/log(1/λ), so no small ridge gets there.
    """
    ridgeless = detach(saddle.ridge) == 0
    if saddle.teacher.task != "classification" or not (is_traced(ridgeless) or ridgeless.any()):
        return _solve(saddle, valid)
    fades, infimum = _far_margin(detach(saddle.kernel))
    if not (is_traced(fades) or fades.any()):
        return _solve(saddle, valid)

    escapes = namespace(valid, ridgeless, fades).broadcast_to(
        valid & ridgeless & fades, saddle.shape
    )
    hard = saddle.unchecked(kernel=SquaredHinge().kernel("classification"))
    if is_traced(escapes):
        blank = _Values(*jnp.zeros((len(_Values._fields), *escapes.shape)))
        margin = jax.lax.cond(escapes.any(), lambda: _solve(hard, escapes), lambda: blank)
    else:
        margin = _solve(hard, escapes)
    xp = namespace(margin, saddle, valid)

    def diverged(value: Array) -> Array:
        visible = xp.abs(value) > 1e-9 * margin.orthogonal_norm
        return xp.where(visible, xp.where(value > 0, xp.inf, -xp.inf), 0.0)

    separable = escapes & (margin.prox_step == xp.inf)
    unbounded = margin._replace(
        train_loss=infimum,
        objective=infimum,
        overlap=diverged(margin.overlap),
        orthogonal_norm=xp.inf,
        intercept=diverged(margin.intercept),
        weight_norm=xp.inf,
        status=Status.UNBOUNDED,
    )
    bounded = _solve(saddle, valid & ~separable)
    return _Values(*(xp.where(separable, a, b) for a, b in zip(unbounded, bounded, strict=True)))


def _harmless(slot: Slot, value: Array) -> Array:
    """Replace a bad traced number, so that it cannot spoil the derivatives of shared ones."""
    if slot.allowed is None or not is_traced(value):
        return value
    return jnp.where(slot.allowed.contains(value), value, 0.25)


def predict(problem: Problem) -> Prediction:
    """The exact errors of the learner in `problem`, in the limit of many dimensions.

    It works under `jit`, `vmap`, `grad`, `jacfwd` and `hessian`, for any number in the problem
    but a ridge of 0, and is fast without `jit`. A point that fails is NaN, and adds nothing to a
    derivative.

    Examples
    --------
    >>> import rfjax as rf
    >>> problem = rf.Problem(rf.Classification(), rf.Isotropic(), "logistic", 3.0, ridge=0.01)
    >>> round(float(rf.predict(problem).test_error), 4)
    0.1431
    """
    require_x64()
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a Problem, got {brief(problem)}")
    safe = problem.map_numbers(_harmless) if is_traced(problem) else problem
    saddle = Saddle(
        safe.teacher.prepared(),
        safe.features.spectrum(),
        safe.loss.kernel(safe.teacher.task),
        safe.samples_per_dim,
        safe.ridge,
        1.0 * (safe.features.has_mean() | safe.fit_intercept),
    )
    valid = problem.in_range() & saddle.kernel.in_range()
    values = _solve_with_margins(saddle, valid)
    xp = namespace(values, valid)
    status = xp.where(valid, detach(values.status), Status.INVALID).astype(np.int32)
    warn_of_failures(problem, status)
    return Prediction(problem, **jax.device_put(values._replace(status=status)._asdict()))
