"""Minimise Σ loss + (penalty/2)‖w‖² by Newton's method, and certify the result.

A loss with kinks is handled by the method of multipliers: Newton's method then runs on its Moreau
envelope, whose centre moves and whose step v shrinks. The loop runs on the host, around steps that
see either the loss or the matrix but never both, so a new width compiles no loss again.
"""

from concurrent.futures import CancelledError
from threading import Event
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.devices import per_trial
from rfjax.empirical.forms import Form, Method, Model
from rfjax.empirical.steps import Rows, Step, Task, advance, begin
from rfjax.numerics.arrays import Array

# Iteration goes on to this gap where it can, so that the weights are accurate too.
AIM = 1e-12
# An interpolation problem is infeasible once its multipliers are this orthogonal to every column.
FARKAS = 1e-7


class Progress(NamedTuple):
    """An iterate with its certificate. `control` is all that the host reads between steps."""

    coefficients: Array
    squared_norm: Array
    gap: Array
    infeasible: Array
    active: Array
    control: Array


@per_trial
def _direction(
    form: Form, task: Task, rows: Rows, progress: Progress, *, method: Method
) -> tuple[Array, Step]:
    coefficients = progress.coefficients

    def solve() -> tuple[Array, Step]:
        model = Model(*rows.model, task.penalty, task.has_intercept, task.accuracy)
        change, good = form.newton(coefficients, model, method)
        prediction = form.predict(change)
        linear, square = (form.inner(c, change, prediction) for c in (coefficients, change))
        return change, Step(prediction, task.penalty * linear, task.penalty * square, good)

    idle = jnp.zeros_like(coefficients), Step(jnp.zeros_like(rows.prediction), 0.0, 0.0, True)
    return lax.cond(progress.active, solve, lambda: idle)


@per_trial
def _certify(
    form: Form, task: Task, rows: Rows, progress: Progress, change: Array, good: Array
) -> Progress:
    """Take the step, and bound the distance from the optimum by the dual point g."""
    moves = progress.active & (rows.length > 0)
    coefficients = progress.coefficients + jnp.where(moves, rows.length * change, 0.0)
    slope, penalty = rows.slope * task.scale, task.penalty
    squared_norm = jnp.abs(form.inner(coefficients, coefficients, rows.prediction))
    gradient, cosine = form.stationarity(coefficients, slope, penalty)
    objective = jnp.abs(rows.score.loss + penalty * squared_norm / 2) + 1e-300

    inner_gap = jnp.where(penalty > 0, gradient / (2 * penalty), 0.0)
    linear_gap = jnp.where(penalty > 0, coefficients[-1] * slope.sum(), slope @ rows.prediction)
    imbalance = task.has_intercept * jnp.abs(slope.sum()) / (jnp.abs(slope).sum() + 1e-300)
    violation = jnp.maximum(imbalance, jnp.where(penalty > 0, 0.0, cosine))
    duality = (rows.score.excess + inner_gap) / objective
    gap = jnp.maximum(duality + jnp.abs(linear_gap) / objective, violation)
    gap = jnp.maximum(gap, rows.score.infeasibility)

    accurate = (duality <= AIM) & (gap <= 0.1 * task.tolerance)
    stalled = (gap <= task.tolerance) & (gap > 0.5 * progress.gap)
    infeasible = (rows.score.infeasibility > task.tolerance) & (cosine + imbalance < FARKAS)
    stuck = rows.failures >= 6
    active = progress.active & ~(accurate | stalled | infeasible | stuck)
    return Progress(
        coefficients, squared_norm, gap, infeasible, active, jnp.stack([active, active & ~good])
    )


def minimise(
    form: Form,
    task: Task,
    wanted: np.ndarray,
    guess: tuple[Array, Array] | None,
    *,
    smooth: bool,
    method: Method,
    steps: int,
    stop: Event,
) -> tuple[Progress, Rows]:
    """Solve the `wanted` fits of a stack. `guess` is a similar fit's predictions and slopes."""
    stack, size = len(wanted), form[0].shape[-1] + 1
    zero = np.zeros(stack)
    progress = Progress(
        np.zeros((stack, size)), zero, zero + np.inf, ~wanted, wanted, np.ones((stack, 2), bool)
    )
    task, rows = begin(task, guess or (np.zeros(task.scale.shape),) * 2, smooth=smooth)
    for _ in range(steps):
        if stop.is_set():
            raise CancelledError
        change, step = _direction(form, task, rows, progress, method=method)
        rows = advance(task, rows, step, progress.active, smooth=smooth)
        progress = _certify(form, task, rows, progress, change, step.good)
        active, struggling = np.asarray(progress.control).any(0)
        if TRACE is not None:
            TRACE.append(
                (
                    int(method),
                    float(progress.gap[0]),
                    float(rows.length[0]),
                    float(rows.smoothing[0]),
                    float(rows.damping[0]),
                )
            )
        if not active:
            break
        method = Method(method + 1) if struggling else method
    return progress, rows


TRACE = None
