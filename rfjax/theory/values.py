"""From the saddle point to the values that a user measures, with the limits that this takes."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from rfjax.model.part import Part, number
from rfjax.model.results import Status
from rfjax.numerics.arrays import Array, detach, freeze_unless, is_traced, namespace, zero_where
from rfjax.numerics.chunks import Job
from rfjax.numerics.fusion import stored
from rfjax.theory.guess import Trail
from rfjax.theory.implicit import following
from rfjax.theory.saddle import Saddle, Setting, State
from rfjax.theory.solver import Solution, solve

# A ridge of 0 is solved at this multiple of the features' smallest eigenvalue. What has a limit
# has then reached it to rounding error, and what still moves with the ridge is 0 or infinite.
VANISHING_RIDGE = 1e-26
# The interpolation threshold is approached to this relative distance, with fewer samples.
THRESHOLD_GAP = 1e-9
_HUGE = 1e50  # stands for infinity inside a formula


class Values(NamedTuple):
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


MEASURED = Values._fields.index("residual")  # how many fields have a derivative
FAILURE = Values._make([np.nan] * len(Values._fields))._replace(status=Status.NOT_CONVERGED)


def _regular(saddle: Saddle) -> tuple[Saddle, Array]:
    """The problem that is solved in place of a ridge of 0, and whether it is at the threshold."""
    ridgeless, spectrum = saddle.ridge == 0, lax.stop_gradient(saddle.spectrum)
    low, high = lax.stop_gradient(saddle.kernel).minimisers()
    critical = jnp.abs(saddle.samples_per_dim / spectrum.rank() - 1) < THRESHOLD_GAP
    critical &= ridgeless & (jnp.isfinite(low) & (high < low + 1e-9))
    ridge = jnp.where(ridgeless, VANISHING_RIDGE * spectrum.extremes()[0], saddle.ridge)
    samples = jnp.where(critical, spectrum.rank() * (1 - THRESHOLD_GAP), saddle.samples_per_dim)
    return saddle.unchecked(ridge=ridge, samples_per_dim=samples), critical


def _among(*names: str) -> np.ndarray:
    return np.isin(State._fields, names)


def _limit(solution: Solution, ridgeless: Array, critical: Array) -> State:
    """The state as the jitter, and a ridge of 0, vanish: a power of either is 0 or infinite."""
    value, scale = lax.stop_gradient((solution.state, solution.setting.scale))
    size = jnp.abs(value) / scale
    blurred = jnp.abs(solution.by_jitter) > 0.3 * jnp.abs(value)
    power = jnp.where(blurred, solution.by_jitter, ridgeless * solution.by_ridge) / value
    grows = (power < -0.005) & (size > 1e-3)
    fitted = ridgeless & _among("train_loss", "train_error") & (size < 1e-15)
    # At the threshold any misfit is magnified without bound, and no misfit leaves no error.
    noisy = State(*size).orthogonal_norm > 1e-3
    grows |= critical & noisy & _among("orthogonal_norm", "weight_norm")
    vanishes = (power > 0.005) | fitted | (critical & ~noisy & _among("orthogonal_norm"))
    finite = zero_where(vanishes, solution.state)
    return State(*stored(jnp.where(grows & ~vanishes, _HUGE * value / scale, finite)))


def _values(saddle: Saddle, solution: Solution, critical: Array) -> Array:
    good, state = solution.converged > 0, _limit(solution, saddle.ridge == 0, critical)
    state, teacher, ridge = freeze_unless(good, (state, saddle.teacher, saddle.ridge))
    ridge = freeze_unless(ridge > 0, ridge)
    overlap, norm, intercept = state.overlap, state.orthogonal_norm, state.intercept
    constant = (overlap == 0) & (norm == 0)
    correlation = overlap / jnp.sqrt(jnp.where(constant, 1.0, overlap**2 + norm**2))
    swamped = (norm > 1e-7 * _HUGE) & (jnp.abs(overlap) < 1e-7 * _HUGE)
    values = Values(
        teacher.test_error(overlap, norm, intercept),
        state.train_error,
        state.train_loss,
        state.train_loss + ridge * state.weight_norm**2 / 2,
        overlap,
        norm,
        intercept,
        jnp.where(swamped, 0.0, correlation),
        state.weight_norm,
        state.prox_step,
        state.mean_curvature,
        solution.residual,
        jnp.where(state.weight_norm > 1e-7 * _HUGE, Status.UNBOUNDED, Status.OK),
    )
    row = jnp.stack(values)
    row = jnp.where(jnp.abs(row) > 1e-7 * _HUGE, jnp.inf * lax.stop_gradient(row), row)
    return jnp.where(good & ~jnp.isnan(row).any(), row, np.array(FAILURE))


class Unsolved(Part):
    saddle: Saddle
    wanted: Array


class _Solved(Part):
    saddle: Saddle
    solution: Array = number(axes=1)
    # Whether the derivative leaves the teacher, and so any symmetry of it, alone.
    fixed_teacher: bool = eqx.field(static=True, default=False)


_STATE = np.zeros(len(State._fields))
_BLANK = Solution(np.zeros(4), Setting(0.0, 0.0, 0.0, 0.0, 0.0), 0.0, 0.0, _STATE, _STATE, _STATE)
_WIDTH = len(Values._fields)
NO_TRAIL = np.full(4 * len(Trail._fields), np.nan)


def solve_point(point: Unsolved, trail: Array) -> Array:
    """The point's `Values`, `Solution` and `Trail`, in one vector."""
    regular, critical = _regular(point.saddle)
    solution, trail = solve(regular, point.wanted > 0, Trail(*trail.reshape(-1, 4)))
    return ravel_pytree((_values(point.saddle, solution, critical), solution, trail))[0]


def _differentiate_point(point: _Solved) -> Array:
    regular, critical = _regular(point.saddle)
    solution = ravel_pytree(_BLANK)[1](point.solution)
    if not point.fixed_teacher:
        solution = solution._replace(setting=solution.setting._replace(mirrored=0.0))
    return _values(point.saddle, following(regular, solution), critical)[:MEASURED]


def saddle_values(saddle: Saddle, wanted: Array) -> Values:
    """Solve the `wanted` points of a batch.

    The iteration never sees a derivative. So under a plain `grad` it runs as for any other call,
    with no new compilation, and one implicit step then attaches the derivatives.
    """
    cost, traced = saddle.teacher.cost, is_traced(saddle)
    width = _WIDTH + traced * sum(map(np.size, jax.tree.leaves(_BLANK)))
    rows = Unsolved(detach(saddle), 1.0 * wanted).map_points(
        Job(solve_point, width, cost, len(NO_TRAIL))
    )
    if not traced:
        return Values(*rows)
    solved = _Solved(
        saddle, namespace(rows).stack(rows[_WIDTH:], -1), not is_traced(saddle.teacher)
    )
    moving = solved.map_points(Job(_differentiate_point, MEASURED, cost))
    return Values(*moving, *rows[MEASURED:_WIDTH])
