"""Minimise Σ loss + (penalty/2)‖w‖² by Newton's method.

A loss with kinks is handled by the method of multipliers: Newton's method then runs on its Moreau
envelope, whose centre moves and whose step v shrinks. A prox is slow to compile, so such a step has
two compiled halves, which see either the loss or the matrix. A new width then compiles no prox.
"""

from collections.abc import Callable
from functools import partial
from threading import Event
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.devices import per_trial
from rfjax.empirical.forms import Form
from rfjax.empirical.iteration import (
    Goal,
    Progress,
    Rows,
    State,
    in_bursts,
    iterate,
    judge,
    target_gap,
)
from rfjax.empirical.linear import Method
from rfjax.empirical.steps import Guess, Model, Step, Task, advance, begin
from rfjax.numerics.arrays import Array

_MOST_FAILED_STEPS = 6
_LEAST_FORCING = 0.01


class Plan(NamedTuple):
    """How to solve a stack of fits. Without `smoothing`, steps are taken on the loss itself."""

    smoothing: np.ndarray | None
    method: Method
    steps: int


class Direction(NamedTuple):
    """The next step, or once a fit has stopped its last."""

    change: Array  # in the coefficients
    step: Step


def _forcing(gap: Array, target: Array) -> Array:
    """How accurately to solve for a step: roughly while far off, and no better than is needed."""
    return jnp.clip(0.3 * jnp.sqrt(jnp.maximum(gap, target / gap)), _LEAST_FORCING, 0.3)


def _turn(
    form: Form,
    scale: Array,
    goal: Goal,
    before: Progress,
    rows: Rows,
    model: Model,
    last: Direction,
    *,
    method: Method,
) -> tuple[Progress, Direction]:
    """Move the coefficients as the rows have moved, certify them, and find the next direction."""
    moved = before.active & (model.length > 0)
    coefficients = before.coefficients + jnp.where(moved, model.length * last.change, 0.0)
    # An exact step gains many digits in every direction, but conjugate gradients pay for each.
    shares = (0.01, 0.01) if method >= Method.DOUBLE else (1e-8, 0.3)
    target = target_gap(form, goal, coefficients, rows, *(x * goal.tolerance for x in shares))
    now = judge(form, goal, before, coefficients, rows, scale, method, target)
    # The first step must be taken, since w = 0 may pass for tiny weights, and not roughly, since
    # it leads to the guess.
    first = (before.gap == jnp.inf) & (now.steps_left > 0)
    active = before.active & (now.active | first) & (model.failures < _MOST_FAILED_STEPS)

    def solve() -> tuple[Direction, Array]:
        forcing = jnp.where(first, _LEAST_FORCING, _forcing(now.gap, target))
        newton = form.newton(model.curvature, goal.penalty, goal.one, method, forcing)
        change, good = newton(coefficients, model.slope)
        prediction = form.predict(change)
        inner = jnp.stack([form.inner(c, change, prediction) for c in (coefficients, change)])
        return Direction(change, Step(prediction, goal.penalty * inner)), good

    direction, good = lax.cond(active, solve, lambda: (last, True))
    return now._replace(active=active, good=now.good & good), direction


def _step(
    advance: Callable,
    turn: Callable,
    form: Form,
    task: Task,
    goal: Goal,
    state: State,
    method: Method,
) -> State:
    progress, rows, (model, search, direction) = state
    rows, model, search = advance(task, rows, model, search, direction.step, progress.active)
    progress, direction = turn(
        form, task.scale, goal, progress, rows, model, direction, method=method
    )
    return State(progress, rows, (model, search, direction))


_envelope_step = partial(_step, partial(per_trial(advance), direct=False), per_trial(_turn))


@in_bursts
def _direct_steps(form: Form, task: Task, goal: Goal, state: State, method: Method) -> State:
    return _step(partial(advance, direct=True), _turn, form, task, goal, state, method)


def minimise(
    form: Form,
    task: Task,
    goal: Goal,
    wanted: np.ndarray,
    stop: Event,
    plan: Plan,
    guess: Guess = None,
) -> State:
    """Solve the `wanted` fits of a stack."""
    progress = Progress.at_zero(form, wanted, plan.steps + 1)
    rows, model, search, step = begin(task, guess, plan.smoothing, goal.penalty)
    state = State(progress, rows, (model, search, Direction(progress.coefficients, step)))
    steps = _direct_steps if plan.smoothing is None else _envelope_step
    return iterate(partial(steps, form, task, goal), state, plan.method, stop)


def last_change(state: State) -> np.ndarray:
    """The direction of the last step that `minimise` took in the coefficients."""
    return np.asarray(state.own[-1].change)
