"""Methods for a loss of two straight lines, such as the hinge, whose dual is a programme on a box.

With r a row's distance from the kink, its slope g lies between the slopes of the lines: at the
upper one if r > 0, and at the lower one if r < 0.
"""

from functools import partial
from threading import Event
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.certificate import Totals
from rfjax.empirical.forms import Dual, Form, Primal, has_full_rank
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
from rfjax.empirical.steps import Guess, Task, no_rows
from rfjax.model.kernels import Polyline
from rfjax.numerics.arrays import Array

_SIDES = np.array([[-1.0], [1.0]])
_CORRECTORS, _MOST_STEPS = 3, 40
# These methods end so fast that they can aim for a gap that makes the weights accurate too.
_GAP = 1e-9
# The curvature, in units of penalty/‖x‖², that holds a row on the kink.
_STIFF = 1e14


class Wedge(NamedTuple):
    """The loss level + max(low·r, high·r), which compiles faster than the kernel behind it."""

    kink: Array
    low: Array
    high: Array
    level: Array

    @classmethod
    def of(cls, kernel: Polyline) -> "Wedge":
        return cls(kernel.points[:, :1], kernel.slopes[:, :1], kernel.slopes[:, -1:], kernel.level)

    def value(self, z: Array) -> Array:
        return self.level + jnp.maximum(self.low * (z - self.kink), self.high * (z - self.kink))


def _distance(task: Task, rows: Rows) -> Array:
    return task.argument(rows.prediction) - task.kernel.kink


def assess(
    form: Form, task: Task, goal: Goal, before: Progress, coefficients: Array, slope: Array
) -> tuple[Progress, Rows]:
    """Certify the coefficients by the slopes."""
    prediction, point = form.predict(coefficients), jnp.broadcast_to(task.kernel.kink, slope.shape)
    rows = Rows(prediction, point, slope, task.totals(prediction, point, slope))
    target = target_gap(form, goal, coefficients, rows, 1e-14, _GAP / 10)
    goal = goal._replace(tolerance=_GAP)
    return judge(form, goal, before, coefficients, rows, task.scale, Method.DOUBLE, target), rows


def without_ties(form: Form, task: Task, goal: Goal, state: State) -> State:
    """Disown a fit that the certificate cannot tell from one with other weights.

    The gap bounds their squared error in units of the penalty. Failing that, the rows on the kink
    must fix them. Of nearly tied fits these methods find the middle one, not that of least norm.
    """
    objective, gap, slope = map(np.asarray, (*state.progress[1:3], state.rows.slope))
    penalty = objective - Totals(*np.asarray(state.rows.totals).T).loss
    with np.errstate(invalid="ignore"):
        sure = gap * objective <= goal.tolerance * penalty
    if not sure.all() and isinstance(form, Primal):
        on_kink = task.present & (slope > task.kernel.low) & (slope < task.kernel.high)
        sure |= (gap <= _GAP) & np.asarray(has_full_rank(form, on_kink, goal.one))
    return state._replace(progress=state.progress._replace(gap=np.where(sure, gap, np.inf)))


class _Interior(NamedTuple):
    """A point, or a step. `room` and `slack` are positive, with a row for each end of the box."""

    coefficients: Array
    slope: Array
    room: Array  # from the slope to that end
    slack: Array  # the part of r on that side of the kink


def _mehrotra(form: Form, task: Task, goal: Goal, now: _Interior, distance: Array) -> _Interior:
    """Step towards room·slack = 0. A predictor and its correctors share one factorisation."""
    room, slack, scale = now.room, now.slack, task.scale
    curvature = task.present / (slack / room).sum(0)
    newton = form.newton(scale**2 * curvature, goal.penalty, goal.one, Method.DOUBLE)
    total = (room * slack).sum(0) @ task.present

    def correct(count: Array, best: tuple) -> tuple:
        last, longest, fall = best
        target = fall**3 * total / (2.0 * task.present.sum()) - last.room * last.slack
        pull = curvature * (distance - (_SIDES * target / room).sum(0))
        change, _ = newton(now.coefficients, scale * (now.slope + pull))
        rise = pull + curvature * scale * form.predict(change)
        if isinstance(form, Dual):  # where a large curvature need not magnify rounding
            stiff = scale**2 * curvature * form.energy > goal.penalty
            balancing = form.balance(now.coefficients + change, goal.penalty) / scale
            rise = jnp.where(stiff, balancing - now.slope, rise)
        loosening = task.present * ((target + _SIDES * rise * slack) / room - slack)
        step = _Interior(change, rise, -_SIDES * rise, loosening)
        length = 1 / jnp.maximum(-step.room / room, -step.slack / slack).max(initial=1.0)
        reached = ((room + length * step.room) * (slack + length * step.slack)).sum(0)
        fall = jnp.where(count == 0, reached @ task.present / total, fall)
        return lax.cond(
            (count < 2) | (length >= longest), lambda: (step, length, fall), lambda: best
        )

    nothing = jax.tree.map(jnp.zeros_like, now), 0.0, 0.0
    step, length, fall = lax.fori_loop(0, 1 + _CORRECTORS, correct, nothing)
    length *= 1 - jnp.clip(fall, 1e-6, 0.002)  # to stay inside the box
    return jax.tree.map(lambda x, change: x + length * change, now, step)


@in_bursts
def _interior_steps(form: Form, task: Task, goal: Goal, state: State, method: Method) -> State:
    before, rows, own = state
    now = _Interior(before.coefficients, rows.slope, *own)
    now = _mehrotra(form, task, goal, now, _distance(task, rows))
    progress, rows = assess(form, task, goal, before, now.coefficients, now.slope)
    spent = (now.room * now.slack).sum(0) @ task.present < 1e-15 * progress.objective
    # In the end rounding spoils a step, which is then dropped.
    return lax.cond(
        progress.gap < jnp.where(before.gap <= _GAP, before.gap, jnp.inf),
        lambda: State(progress._replace(active=progress.active & ~spent), rows, now[2:]),
        lambda: state._replace(progress=before._replace(active=False)),
    )


def interior_point(form: Form, task: Task, goal: Goal, wanted: np.ndarray, stop: Event) -> State:
    """The primal-dual interior-point method, which takes 10 to 15 steps on almost any data."""
    kink, low, high, _ = task.kernel
    # Start from w = 0, on the central path.
    reach = 5 * task.reach[:, None]
    odds = np.exp(np.arcsinh(-(task.shift + kink) / reach))
    room = (high - low)[:, None] / (1 + odds[:, None] ** _SIDES)
    slack = ((high - low) * reach / 2)[:, None] / room
    rows = no_rows(task.present * (low + room[:, 0]))
    state = State(Progress.at_zero(form, wanted, _MOST_STEPS), rows, (room, slack))
    state = iterate(partial(_interior_steps, form, task, goal), state, Method.DOUBLE, stop)

    # Ties and later guesses are read from the slopes, so those off the kink must be exact.
    slope, room, slack = map(np.asarray, (state.rows.slope, *state.own))
    at_end = room < slack * (np.abs(slope).max(1) / task.reach)[:, None, None]
    slope = task.present * np.where(at_end[:, 0], low, np.where(at_end[:, 1], high, slope))
    return without_ties(form, task, goal, state._replace(rows=state.rows._replace(slope=slope)))


@in_bursts
def _swaps(form: Dual, task: Task, goal: Goal, state: State, method: Method) -> State:
    (_, low, high, _), (before, rows, (held, wrong, most)) = task.kernel, state
    curvature = held * _STIFF * goal.penalty / form.energy
    newton = form.newton(task.scale**2 * curvature, goal.penalty, goal.one, method)
    pull = task.scale * (rows.slope + curvature * _distance(task, rows))
    coefficients = before.coefficients + newton(before.coefficients, pull)[0]

    needed = jnp.where(held, form.balance(coefficients, goal.penalty) / task.scale, rows.slope)
    slope = task.present * jnp.clip(needed, low, high)
    progress, rows = assess(form, task, goal, before, coefficients, slope)
    crossed = _distance(task, rows) * (2 * slope - low - high) < 0
    swapped = (task.scale != 0) & jnp.where(held, needed != slope, crossed)
    held, count = held ^ swapped, swapped.sum()
    # Nothing guarantees progress, so give up unless fewer rows are wrong than a few steps ago.
    hopeful = (count < wrong[0]) & (held.sum() <= most) & ~jnp.isnan(progress.gap)
    own = held, jnp.append(wrong[1:], count), most
    return State(progress._replace(active=progress.active & hopeful), rows, own)


def active_set(
    form: Dual,
    task: Task,
    goal: Goal,
    wanted: np.ndarray,
    stop: Event,
    method: Method,
    guess: Guess,
    width: int,
) -> State:
    """Hold some rows on the kink, then swap all that prove wrong. It needs independent rows."""
    kink, low, high, _ = task.kernel
    # Without a guess, hold every row if the columns and the penalty let them all reach the kink.
    interpolates = width + goal.one >= task.present.sum(1)
    at_zero = np.where(task.shift + kink > 0, low, high)
    pliant = interpolates & (goal.penalty * task.reach < form.energy * (high - low)[:, 0])
    slope = guess[1] if guess else np.where(pliant[:, None], (low + high) / 2, at_zero)
    slope = np.where(task.scale == 0, at_zero, slope)
    # As the held rows near the number of columns, they come too close to dependent.
    most = np.where(interpolates, np.inf, 0.9 * width)
    own = (slope > low) & (slope < high), np.full((len(wanted), 3), np.inf), most
    state = State(Progress.at_zero(form, wanted, _MOST_STEPS), no_rows(task.present * slope), own)
    state = iterate(partial(_swaps, form, task, goal), state, method, stop)
    return without_ties(form, task, goal, state)
