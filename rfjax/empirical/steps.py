"""The loss's side of a fit: what happens row by row, whatever the matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rfjax.empirical.devices import per_trial
from rfjax.model.kernels import Prox
from rfjax.numerics.arrays import Array

# An argument this close to its prox, relative to its size, differs from it only by rounding.
ROUNDING = 1e-12
LEAST_DAMPING = 1e-12


class Constraint(NamedTuple):
    """The loss that is 0 on [low, high] and infinite elsewhere."""

    low: Array
    high: Array

    def value(self, z: Array) -> Array:
        return jnp.where((z >= self.low) & (z <= self.high), 0.0, jnp.inf)

    def prox(self, x: Array, v: Array) -> Prox:
        point = jnp.clip(x, self.low, self.high)
        return Prox(point, (x - point) / v, ((x != point) | (self.low == self.high)) / v)


class Task(NamedTuple):
    """Row i costs kernel(scale[i]·prediction − shift[i]), if it is `present`."""

    kernel: Any
    scale: Array
    shift: Array
    present: Array
    reach: Array  # the typical size of the kernel's argument
    penalty: Array
    has_intercept: Array
    smoothing: Array  # the envelope's first step v
    accuracy: Array  # of each Newton system
    tolerance: Array  # of the gap

    def argument(self, prediction: Array) -> Array:
        return self.scale * prediction - self.shift


class Score(NamedTuple):
    """The total loss, its part of the duality gap, and how far a row is outside the domain."""

    loss: Array
    excess: Array
    infeasibility: Array


class Step(NamedTuple):
    """A direction's predictions, and the penalty's first two derivatives along it."""

    prediction: Array
    linear: Array
    square: Array
    good: Array


class Rows(NamedTuple):
    """The state of the rows. `slope` is a subgradient at `point`, and so a dual point."""

    prediction: Array
    point: Array
    slope: Array
    score: Score
    model: tuple[Array, Array]  # slope and curvature in the prediction, for the next step
    descent: Array  # the true slope there, which differs only at a warm start
    multiplier: Array
    smoothing: Array
    age: Array  # steps since the multipliers moved
    damping: Array
    length: Array  # of the last step
    change: Array  # what a full last step added to the arguments
    failures: Array


def _envelope(task: Task, x: Array, v: Array, smooth: bool) -> Prox:
    kernel = task.kernel
    point, slope, curvature = (
        (x, kernel.slope(x), kernel.curvature(x)) if smooth else kernel.prox(x, v)
    )
    return Prox(point, *(jnp.where(task.present, d, 0.0) for d in (slope, curvature)))


def _model(task: Task, envelope: Prox, damping: Array) -> tuple[Array, Array]:
    """A floor under the curvature stands in for the penalty, where there is none."""
    curvature = jnp.maximum(jnp.nan_to_num(envelope.curvature, posinf=0.0), 0.0)
    typical = (curvature + jnp.abs(envelope.slope) / task.reach).sum() / task.present.sum()
    floor = jnp.where(task.penalty > 0, 0.0, damping * typical)
    return task.scale * envelope.slope, task.scale**2 * (curvature + floor)


def score(task: Task, prediction: Array, point: Array, slope: Array) -> Score:
    """Since loss*(g) = g·point − loss(point), the gap needs no conjugate."""
    argument = task.argument(prediction)
    distance = jnp.where(task.present, jnp.abs(argument - point), 0.0)
    size = task.reach + jnp.abs(argument) + jnp.abs(task.shift)
    argument = jnp.where(distance <= ROUNDING * size, point, argument)
    value, at_point = jnp.where(task.present, task.kernel.value(jnp.stack([argument, point])), 0.0)
    outside = value == jnp.inf
    value = jnp.where(outside, at_point, value)
    excess = jnp.abs(value - at_point - slope * (argument - point))
    return Score(value.sum(), excess.sum(), jnp.where(outside, distance, 0.0).max() / task.reach)


@per_trial
def begin(task: Task, guess: tuple[Array, Array], *, smooth: bool) -> tuple[Task, Rows]:
    """Start from w = 0, with the loss expanded round a guess of the predictions and slopes."""
    (near, multiplier), v = guess, task.smoothing
    zero = jnp.zeros_like(near)
    both = _envelope(task, task.argument(jnp.stack([zero, near])) + v * multiplier, v, smooth)
    here, there = (Prox(*(part[i] for part in both)) for i in range(2))
    slope, curvature = _model(task, there, LEAST_DAMPING)
    model = slope - curvature * near, curvature
    return task, Rows(
        *(zero, here.point, here.slope, Score(*jnp.zeros(3)), model, here.slope, multiplier, v),
        *(
            jnp.zeros((), int),
            jnp.full((), LEAST_DAMPING, float),
            jnp.zeros(()),
            zero,
            jnp.zeros((), int),
        ),
    )


def _line_search(
    task: Task, rows: Rows, step: Step, decrement: Array, smooth: bool
) -> tuple[Array, Prox]:
    """A length at which the slope along the step has all but vanished, by bracketed Newton.

    It compares no values of the objective, whose differences rounding would hide.
    """
    change = task.scale * step.prediction
    start = task.argument(rows.prediction) + rows.smoothing * rows.multiplier

    def attempt(state: tuple) -> tuple:
        _, _, length, low, high, _, count = state
        envelope = _envelope(task, start + length * change, rows.smoothing, smooth)
        slope = envelope.slope @ change + step.linear + length * step.square
        low, high = jnp.where(slope < 0, length, low), jnp.where(slope < 0, high, length)
        newton = length - slope / (envelope.curvature @ change**2 + step.square)
        halved = jnp.where(low > 0, jnp.sqrt(low * high), high / 16)
        trusted = (newton > low) & (newton < high) & (count % 3 < 2)
        following = jnp.minimum(jnp.where(trusted, newton, halved), 8 * length)
        found = (jnp.abs(slope) <= 0.1 * decrement) | (high - low < 1e-9 * low) | (length > 1e3)
        return length, envelope, following, low, high, found | ~(decrement > 0), count + 1

    state = (0.0, Prox(start, start, start), 1.0, 0.0, jnp.inf, False, 0)
    length, envelope, *_, found, _ = lax.while_loop(lambda s: ~s[5] & (s[6] < 60), attempt, state)
    return jnp.where(found & (decrement > 0), length, 0.0), envelope


@per_trial
def advance(task: Task, rows: Rows, step: Step, active: Array, *, smooth: bool) -> Rows:
    """Move along a Newton step, then move the multipliers if the inner problem is near solved."""
    change = task.scale * step.prediction
    decrement = -(rows.descent @ change + step.linear)
    length, envelope = _line_search(task, rows, step, decrement, smooth)
    prediction = rows.prediction + jnp.where(length > 0, length * step.prediction, 0.0)
    multiplier, v, age = rows.multiplier, rows.smoothing, rows.age + 1

    def at(multiplier: Array, v: Array) -> Prox:
        return _envelope(task, task.argument(prediction) + v * multiplier, v, smooth)

    envelope = ahead = lax.cond(length > 0, lambda: envelope, lambda: at(multiplier, v))
    if not smooth:
        surprise = task.scale * envelope.slope - rows.model[0] - rows.model[1] * step.prediction
        remaining = jnp.where(length == 1, v * surprise @ surprise, jnp.inf)
        distance = v * ((envelope.slope - multiplier) ** 2).sum()
        update = jnp.minimum(jnp.abs(decrement), remaining) <= 0.1 * distance
        # Shrinking v faster than Newton's method can follow empties the set of active rows.
        shrink = jnp.where(age == 1, P[0], jnp.where(age <= P[3], P[1], P[2]))
        multiplier = jnp.where(update, envelope.slope, multiplier)
        v, age = jnp.where(update, v / shrink, v), jnp.where(update, 0, age)
        ahead = at(multiplier, v)

    raised = jnp.clip(100 * rows.damping, 1e-8, 1.0)
    lowered = jnp.maximum(rows.damping / 100, LEAST_DAMPING)
    damping = jnp.where(length < 0.01, raised, jnp.where(length > 0.3, lowered, rows.damping))
    moved = Rows(
        *(prediction, envelope.point, envelope.slope),
        score(task, prediction, envelope.point, envelope.slope),
        *(_model(task, ahead, damping), ahead.slope, multiplier, v, age, damping, length, change),
        jnp.where(length > 0, 0, rows.failures + 1),
    )
    return jax.tree.map(lambda new, old: jnp.where(active, new, old), moved, rows)


P = [4.0, 3.0, 2.0, 4]
