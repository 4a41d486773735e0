"""What every iterative method shares: its state, its test for stopping, and its loop."""

import math
from collections.abc import Callable
from threading import Event
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.certificate import Products, Totals, certify
from rfjax.empirical.devices import check, per_trial
from rfjax.empirical.forms import Form
from rfjax.empirical.linear import Method
from rfjax.numerics.arrays import Array

# Constraints cannot be met once their multipliers are this orthogonal to every column (Farkas).
_INFEASIBLE = 1e-7
# A compiled loop comes back to the host, where Ctrl-C acts, after about this many multiplications.
_BURST = 1e10
_ROW_COST = 100  # the rest of the work on a row, in columns


class Goal(NamedTuple):
    """Minimise Σ loss + (penalty/2)‖w‖², to a relative gap of `tolerance`."""

    penalty: Array
    one: Array  # 1 with an intercept, or 0
    tolerance: Array


class Progress(NamedTuple):
    """Where a method has got to."""

    coefficients: Array
    objective: Array
    gap: Array
    active: Array
    good: Array  # whether the way of solving linear systems has been good enough
    steps_left: Array

    @classmethod
    def at_zero(cls, form: Form, wanted: np.ndarray, steps: int) -> "Progress":
        stack = len(wanted)
        coefficients, unknown = np.zeros((stack, form[0].shape[-1] + 1)), np.full(stack, np.inf)
        return cls(
            coefficients, unknown, unknown, wanted, np.full(stack, True), np.full(stack, steps)
        )


class Rows(NamedTuple):
    """The loss has the subgradient `slope` at each row's `point`: the certificate's dual point."""

    prediction: Array
    point: Array
    slope: Array
    totals: Array


class State(NamedTuple):
    progress: Progress
    rows: Rows
    own: Any  # what only the method needs


def target_gap(form: Form, goal: Goal, coefficients: Array, rows: Rows, *ends: Array) -> Array:
    """A gap between the `ends` that makes the weights accurate too.

    It bounds their squared error in units of the penalty, which may be little of the objective.
    """
    penalty = goal.penalty * form.inner(coefficients, coefficients, rows.prediction) / 2
    return jnp.fmin(jnp.fmax(1e-8 * penalty / Totals(*rows.totals).loss, ends[0]), ends[1])


def judge(
    form: Form,
    goal: Goal,
    before: Progress,
    coefficients: Array,
    rows: Rows,
    scale: Array,
    method: Method,
    target: Array,
) -> Progress:
    """Certify the result of a step, and say whether to go on towards the `target` gap."""
    penalty, one, tolerance = goal
    squared_norm = jnp.abs(form.inner(coefficients, coefficients, rows.prediction))
    stationarity = form.stationarity(coefficients, scale * rows.slope, penalty)
    products = Products(squared_norm, coefficients[-1], *stationarity)
    objective, gap, quadratic, infeasibility, alignment = certify(
        Totals(*rows.totals), products, penalty, one
    )
    accurate = (quadratic <= target) & (gap <= jnp.minimum(10 * target, tolerance / 2))
    stalled = (jnp.maximum(gap, before.gap) <= tolerance) & (gap > 0.5 * before.gap)
    infeasible = (infeasibility > tolerance) & (alignment < _INFEASIBLE)
    # A stall ends the fit only if an exact step led to it. Otherwise it calls for a better method.
    exact = before.good & (method >= Method.DOUBLE)
    active = ~(accurate | (stalled & exact) | infeasible) & (before.steps_left > 1)
    good = ~stalled | (method >= Method.DOUBLE)
    return Progress(coefficients, objective, gap, active, good, before.steps_left - 1)


def in_bursts(step: Callable[..., State]) -> Callable[..., State]:
    """Compile a loop round `step(form, task, goal, state, method)`, for a stack of trials."""

    def burst(form: Form, task: Any, goal: Goal, state: State, *, method: Method) -> State:
        rows, columns = form[0].shape
        most = math.ceil(_BURST / (rows * (columns + _ROW_COST) ** 2))
        first = state.progress.steps_left

        def going(state: State) -> Array:
            taken = first - state.progress.steps_left
            return state.progress.active & (taken < jnp.where(state.progress.good, most, 1))

        return lax.while_loop(going, lambda state: step(form, task, goal, state, method), state)

    burst.__name__ = step.__name__
    return per_trial(burst)


def iterate(advance: Callable[..., State], state: State, method: Method, stop: Event) -> State:
    """Call `advance(state, method=method)` until every fit of a stack has stopped."""
    while True:
        check(stop)
        state = advance(state, method=method)
        if not (active := np.asarray(state.progress.active)).any():
            return state
        if (active & ~np.asarray(state.progress.good)).any():
            method = Method(method + 1)
