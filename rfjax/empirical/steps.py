"""The loss's side of a fit: what happens row by row, whatever the matrix."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.certificate import Totals
from rfjax.empirical.iteration import Rows
from rfjax.model.kernels import Prox
from rfjax.numerics.arrays import Array

# An argument this close to its prox, relative to its size, differs from it only by rounding.
_ROUNDING = 1e-12
_LEAST_DAMPING = 1e-12
_FAR = 100  # an outlier's argument, in typical ones

# The predictions and slopes of a similar fit.
Guess = tuple[np.ndarray, np.ndarray] | None


def sums(*terms: Array) -> tuple[Array, ...]:
    """Several sums in one pass, which compiles and runs faster than one for each."""
    return lax.reduce(terms, (0.0,) * len(terms), lambda a, b: tuple(map(jnp.add, a, b)), (0,))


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

    def argument(self, prediction: Array) -> Array:
        return self.scale * prediction - self.shift

    def envelope(self, x: Array, v: Array, direct: bool) -> Prox:
        """The loss's envelope, or if `direct` the loss itself."""
        kernel = self.kernel
        point, *bends = (x, kernel.slope(x), kernel.curvature(x)) if direct else kernel.prox(x, v)
        return Prox(point, *(jnp.where(self.present, bend, 0.0) for bend in bends))

    def totals(self, prediction: Array, point: Array, slope: Array, blur: Array = 0.0) -> Array:
        """The `Totals`, given a subgradient `slope` of the loss at each `point`.

        `blur` is the rounding error of a prediction, where its terms cancel.
        """
        argument = self.argument(prediction)
        distance = jnp.where(self.present, jnp.abs(argument - point), 0.0)
        size = self.reach + jnp.abs(argument) + jnp.abs(self.shift)
        argument = jnp.where(distance <= _ROUNDING * size + blur, point, argument)
        value, at_point = (
            jnp.where(self.present, self.kernel.value(z), 0.0) for z in (argument, point)
        )
        outside = (value == jnp.inf) & (distance > 0)
        value, pull = jnp.where(outside, at_point, value), self.scale * slope
        linear = value > 0.9 * jnp.abs(slope * argument)  # or else an outlier sways the fit too
        terms = Totals(
            loss=value,
            outlying=value
            * linear
            * jnp.maximum(1 - _FAR * self.reach / (abs(argument) + self.reach), 0.0),
            # Since loss*(g) = g·point − loss(point), the gap needs no conjugate.
            excess=jnp.abs(value - at_point - slope * (argument - point)),
            outside=jnp.where(outside, distance / self.reach, 0.0) ** 2,
            pull=pull,
            size=jnp.abs(pull),
            energy=pull**2,
            work=pull * prediction,
        )
        return jnp.stack(sums(*terms))


class Step(NamedTuple):
    """A direction's predictions, and the penalty's first two derivatives along it."""

    prediction: Array
    penalty: Array


class Model(NamedTuple):
    """What the next step minimises, by derivatives in the predictions, and how the last went."""

    slope: Array
    curvature: Array
    length: Array
    failures: Array  # steps in a row that had no length


class Search(NamedTuple):
    """What else is kept from step to step."""

    multiplier: Array
    smoothing: Array  # the envelope's step v
    age: Array  # steps since the multipliers moved, and −1 before the first
    damping: Array  # a floor under the curvature, which stands in for a missing penalty


def no_rows(slope: np.ndarray) -> Rows:
    """The rows at w = 0, with nothing known but a first `slope`."""
    nothing = np.zeros(slope.shape)
    return Rows(nothing, nothing, slope, np.zeros((len(slope), len(Totals._fields))))


def begin(
    task: Task, guess: Guess, smoothing: Array | None, penalty: Array
) -> tuple[Rows, Model, Search, Step]:
    """An empty step, on which `advance` expands the loss round a guess and goes back to w = 0."""
    zero, nothing = np.zeros(len(penalty)), np.zeros(task.scale.shape)
    near, multiplier = guess or (nothing, nothing)
    v, damping = zero if smoothing is None else smoothing, _LEAST_DAMPING * (penalty == 0)
    return (
        no_rows(nothing)._replace(prediction=near),
        Model(nothing, nothing, zero, zero - 1),
        Search(multiplier, v, zero - 1, damping),
        Step(nothing, np.zeros((len(near), 2))),
    )


def _line_search(
    task: Task, start: Array, v: Array, step: Step, decrement: Array, direct: bool
) -> tuple[Array, Prox]:
    """A length at which the slope along the step has all but vanished, or 0, with its envelope.

    This is Newton's method in a bracket. It compares no values, whose differences rounding hides.
    """
    change, (linear, square) = task.scale * step.prediction, step.penalty

    def attempt(state: tuple) -> tuple:
        _, (_, length, low, high, count) = state
        x = start + jnp.where(length > 0, length * change, 0.0)
        envelope = task.envelope(x, v, direct)
        slope = envelope.slope @ change + linear + length * square
        low, high = jnp.where(slope < 0, length, low), jnp.where(slope < 0, high, length)
        newton = length - slope / (envelope.curvature @ change**2 + square)
        halved = jnp.where(low > 0, jnp.sqrt(low * high), high / 16)
        trusted = (newton > low) & (newton < high) & (count % 3 < 2)
        following = jnp.minimum(jnp.where(trusted, newton, halved), 8 * length) * (count < 60)
        found = (jnp.abs(slope) <= 0.1 * decrement) | (high - low < 1e-9 * low) | (low > 1e3)
        following = jnp.where(found | (length == 0), -1.0, following)
        return envelope, jnp.stack([length, following, low, high, count + 1])

    first = jnp.array([0.0, decrement > 0, 0.0, jnp.inf, 0.0])
    envelope, last = lax.while_loop(lambda s: s[1][1] >= 0, attempt, (Prox(*[start] * 3), first))
    return last[0], envelope


def advance(
    task: Task, rows: Rows, model: Model, search: Search, step: Step, active: Array, *, direct: bool
) -> tuple[Rows, Model, Search]:
    """Move along a Newton step, then move the multipliers if the inner problem is near solved."""
    state = rows, model, search
    return lax.cond(active, lambda: _advance(task, *state, step, direct), lambda: state)


def _advance(
    task: Task, rows: Rows, model: Model, search: Search, step: Step, direct: bool
) -> tuple[Rows, Model, Search]:
    multiplier, v, age, first = search.multiplier, search.smoothing, search.age + 1, search.age < 0
    decrement = -(model.slope @ step.prediction + step.penalty[0])
    start = task.argument(rows.prediction) + v * multiplier
    length, envelope = _line_search(task, start, v, step, decrement, direct)
    prediction = rows.prediction + jnp.where(length > 0, length * step.prediction, 0.0)
    ahead = envelope

    if not direct:
        # What is left of the inner problem should be small beside the multipliers' own error.
        surprise = task.scale * envelope.slope - model.slope - model.curvature * step.prediction
        left = jnp.where(length == 1, v * (surprise @ surprise), jnp.inf)
        distance = v * ((envelope.slope - multiplier) @ (envelope.slope - multiplier))
        update = (age > 0) & (jnp.fmin(jnp.abs(decrement), left) <= 0.1 * distance)
        # Shrinking v faster than Newton's method can follow empties the set of active rows.
        exact = (age == 1) & (left <= 1e-6 * distance)
        shrink = jnp.select([exact, age == 1, age <= 3], [20.0, 4.0, 2.0], 1.5)
        multiplier = jnp.where(update, envelope.slope, multiplier)
        v, age = jnp.where(update, v / shrink, v), jnp.where(update, 0.0, age)
        ahead = task.envelope(task.argument(prediction) + v * multiplier, v, direct)

    factor = jnp.where((length < 0.01) & ~first, 100.0, jnp.where(length > 0.3, 0.01, 1.0))
    damping = (search.damping > 0) * jnp.clip(factor * search.damping, _LEAST_DAMPING, 1.0)
    curvature = jnp.where((ahead.curvature > 0) & (ahead.curvature < 1e99), ahead.curvature, 0.0)
    typical = (curvature + jnp.abs(ahead.slope) / task.reach) @ jnp.full(
        len(curvature), 1 / len(curvature)
    )
    # With no curvature at all, nothing else would bound the intercept's step.
    floor = typical * jnp.maximum(damping, 1e-6 * (curvature @ curvature == 0))
    curvature = task.scale**2 * (curvature + floor)
    slope = task.scale * ahead.slope - first * curvature * prediction
    prediction = jnp.where(first, 0.0, prediction)
    totals = task.totals(prediction, envelope.point, envelope.slope)
    return (
        Rows(prediction, envelope.point, envelope.slope, totals),
        Model(slope, curvature, length, (model.failures + 1) * (length == 0)),
        Search(multiplier, v, age, damping),
    )
