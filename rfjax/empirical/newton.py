"""Minimise Σ loss + (penalty/2)‖w‖² by Newton's method.

A loss with kinks is handled by the method of multipliers: Newton's method then runs on its Moreau
envelope, whose centre moves and whose step v shrinks. The loop runs on the host, around compiled
steps that see either the loss or the matrix but never both, so a new width compiles no loss again.
"""

from threading import Event
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.certificate import Certificate, certify
from rfjax.empirical.devices import check, per_trial
from rfjax.empirical.forms import Form, Model
from rfjax.empirical.linear import Method
from rfjax.empirical.steps import Samples, Step, Task, advance, begin
from rfjax.numerics.arrays import Array

# Constraints cannot be met once their multipliers are this orthogonal to every column (Farkas).
_INFEASIBLE = 1e-7
_MOST_FAILED_STEPS = 6


class Plan(NamedTuple):
    """How to solve a stack of fits. Without `smoothing`, steps are taken on the loss itself."""

    penalty: np.ndarray
    smoothing: np.ndarray | None
    method: Method
    steps: int


class Outcome(NamedTuple):
    """Where Newton's method ended."""

    coefficients: np.ndarray
    rows: Samples
    certificate: Certificate
    last_change: np.ndarray  # in the coefficients


@per_trial
def _direction(
    form: Form, model: Model, coefficients: Array, active: Array, *, method: Method
) -> tuple[Array, Step, Array]:
    def solve() -> tuple[Array, Step, Array]:
        change, good = form.newton(coefficients, model, method)
        prediction = form.predict(change)
        inner = jnp.stack([form.inner(c, change, prediction) for c in (coefficients, change)])
        return change, Step(prediction, model.penalty * inner), good

    idle = jnp.zeros_like(coefficients), Step(jnp.zeros_like(model.slope), jnp.zeros(2)), True
    return lax.cond(active, solve, lambda: idle)


@per_trial
def _move(
    form: Form,
    coefficients: Array,
    change: Array,
    length: Array,
    prediction: Array,
    slope: Array,
    scale: Array,
    penalty: Array,
) -> tuple[Array, Array]:
    """The coefficients after a step, and their `Products`."""
    coefficients += jnp.where(length > 0, length * change, 0.0)
    squared_norm = jnp.abs(form.inner(coefficients, coefficients, prediction))
    stationarity = form.stationarity(coefficients, scale * slope, penalty)
    return coefficients, jnp.array([squared_norm, coefficients[-1], *stationarity])


def minimise(
    form: Form,
    task: Task,
    plan: Plan,
    has_intercept: bool,
    tolerance: float,
    wanted: np.ndarray,
    guess: tuple[np.ndarray, np.ndarray] | None,
    stop: Event,
) -> Outcome:
    """Solve the `wanted` fits of a stack. `guess` is a similar fit's predictions and slopes."""
    penalty, smoothing, method, steps = plan
    ones, direct = np.ones(len(wanted)), smoothing is None
    near, multiplier = guess or np.zeros((2, *task.scale.shape))
    rows = begin(task, near, multiplier, 0 * ones if direct else smoothing, penalty, direct)
    coefficients = last_change = np.zeros((len(wanted), form[0].shape[-1] + 1))
    active, gap, failures = wanted, np.inf * ones, 0 * ones
    constants = penalty, has_intercept * ones

    for _ in range(steps):
        check(stop)
        model = Model(*rows.model, *constants)
        change, step, good = _direction(form, model, coefficients, active, method=method)
        rows = advance(task, rows, step, active, direct=direct)
        moved = rows.length, rows.prediction, rows.slope, task.scale, penalty
        coefficients, products = _move(form, coefficients, change, *moved)
        certificate = certify(rows.totals, products, penalty, has_intercept)

        previous, gap = gap, certificate.gap
        failures = (failures + 1) * (np.asarray(rows.length) == 0)
        last_change = np.where(active[:, None], change, last_change)
        # Going on past the promised gap, where rounding allows, makes the weights accurate too.
        accurate = (certificate.quadratic <= 0.01 * tolerance) & (gap <= 0.1 * tolerance)
        stalled = (np.maximum(gap, previous) <= tolerance) & (gap > 0.5 * previous)
        infeasible = (certificate.infeasibility > tolerance) & (certificate.alignment < _INFEASIBLE)
        active = active & ~(accurate | stalled | infeasible) & (failures < _MOST_FAILED_STEPS)
        if not active.any():
            break
        if (active & ~np.asarray(good)).any():
            method = Method(method + 1)
    return Outcome(np.asarray(coefficients), rows, certificate, last_change)
