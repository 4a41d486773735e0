"""The loss's side of a fit: what happens row by row, whatever the matrix."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.certificate import Totals
from rfjax.empirical.devices import per_trial
from rfjax.model.kernels import Prox
from rfjax.numerics.arrays import Array

# An argument this close to its prox, relative to its size, differs from it only by rounding.
_ROUNDING = 1e-12
_LEAST_DAMPING = 1e-12
_FAR = 100  # an outlier's argument, in typical ones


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
        return jnp.stack(terms) @ jnp.ones(len(pull))


class Step(NamedTuple):
    """A direction's predictions, and the penalty's first two derivatives along it."""

    prediction: Array
    penalty: Array


class Samples(NamedTuple):
    """The state of the rows."""

    prediction: Array
    # The prox of each row, and the loss's subgradient there: the certificate's dual point.
    point: Array
    slope: Array
    totals: Array
    length: Array  # of the last step
    # The slope and curvature, in the prediction, of the model that the next step minimises.
    model: tuple[Array, Array]
    multiplier: Array
    smoothing: Array  # the envelope's step v
    age: Array  # steps since the multipliers moved
    damping: Array  # a floor under the curvature, which stands in for a missing penalty


def begin(
    task: Task, near: Array, multiplier: Array, smoothing: Array, penalty: Array, direct: bool
) -> Samples:
    """Start from w = 0, with the loss expanded round a guess of the predictions and slopes."""
    zero, nothing = np.zeros(len(near)), np.zeros(np.shape(near))
    rows = Samples(
        prediction=near,
        point=nothing,
        slope=nothing,
        totals=np.zeros((len(near), len(Totals._fields))),
        length=zero,
        model=(nothing, nothing),
        multiplier=multiplier,
        smoothing=smoothing,
        age=zero - 1,
        damping=_LEAST_DAMPING * (penalty == 0),
    )
    # An empty step evaluates the loss at the guess, with no second program to compile.
    rows = advance(task, rows, Step(nothing, np.zeros((len(near), 2))), zero == 0, direct=direct)
    slope, curvature = map(np.asarray, rows.model)
    return rows._replace(prediction=nothing, model=(slope - curvature * near, curvature))


def _line_search(
    task: Task, rows: Samples, step: Step, decrement: Array, direct: bool
) -> tuple[Array, Prox]:
    """A length at which the slope along the step has all but vanished, or 0, with its envelope.

    This is Newton's method in a bracket. It compares no values, whose differences rounding hides.
    """
    change, (linear, square) = task.scale * step.prediction, step.penalty
    start = task.argument(rows.prediction) + rows.smoothing * rows.multiplier

    def attempt(state: tuple) -> tuple:
        _, (_, length, low, high, count) = state
        x = start + jnp.where(length > 0, length * change, 0.0)
        envelope = task.envelope(x, rows.smoothing, direct)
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


@per_trial
def advance(task: Task, rows: Samples, step: Step, active: Array, *, direct: bool) -> Samples:
    """Move along a Newton step, then move the multipliers if the inner problem is near solved."""
    return lax.cond(active, lambda: _advance(task, rows, step, direct), lambda: rows)


def _advance(task: Task, rows: Samples, step: Step, direct: bool) -> Samples:
    decrement = -(rows.model[0] @ step.prediction + step.penalty[0])
    length, envelope = _line_search(task, rows, step, decrement, direct)
    prediction = rows.prediction + jnp.where(length > 0, length * step.prediction, 0.0)
    multiplier, v, age, ahead = rows.multiplier, rows.smoothing, rows.age + 1, envelope

    if not direct:
        # What is left of the inner problem should be small beside the multipliers' own error.
        surprise = task.scale * envelope.slope - rows.model[0] - rows.model[1] * step.prediction
        left = jnp.where(length == 1, v * (surprise @ surprise), jnp.inf)
        distance = v * ((envelope.slope - multiplier) @ (envelope.slope - multiplier))
        update = (age > 0) & (jnp.fmin(jnp.abs(decrement), left) <= 0.1 * distance)
        # Shrinking v faster than Newton's method can follow empties the set of active rows.
        exact = (age == 1) & (left <= 1e-6 * distance)
        shrink = jnp.select([exact, age == 1, age <= 3], [20.0, 4.0, 2.0], 1.5)
        multiplier = jnp.where(update, envelope.slope, multiplier)
        v, age = jnp.where(update, v / shrink, v), jnp.where(update, 0.0, age)
        ahead = task.envelope(task.argument(prediction) + v * multiplier, v, direct)

    factor = jnp.where((length < 0.01) & (rows.age >= 0), 100.0, jnp.where(length > 0.3, 0.01, 1.0))
    damping = (rows.damping > 0) * jnp.clip(factor * rows.damping, _LEAST_DAMPING, 1.0)
    curvature = jnp.where((ahead.curvature > 0) & (ahead.curvature < 1e99), ahead.curvature, 0.0)
    typical = (curvature + jnp.abs(ahead.slope) / task.reach) @ jnp.full(
        len(curvature), 1 / len(curvature)
    )
    # With no curvature at all, nothing else would bound the intercept's step.
    floor = typical * jnp.maximum(damping, 1e-6 * (curvature @ curvature == 0))
    model = task.scale * ahead.slope, task.scale**2 * (curvature + floor)
    totals = task.totals(prediction, envelope.point, envelope.slope)
    return Samples(prediction, *envelope[:2], totals, length, model, multiplier, v, age, damping)
