"""Tune one non-negative number at every point of a batch, over its whole range.

The search runs on values of the test error, so it shares the program that `predict` has compiled
and compiles none of its own. The result's derivatives come from the implicit function theorem.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.model.problem import Problem
from rfjax.numerics.arrays import Array, detach, is_traced, namespace
from rfjax.numerics.series import moving_leaves, put, take
from rfjax.search.interval import advise
from rfjax.search.optimum import select
from rfjax.theory.predict import probe

MAX_SAMPLES = 96

# Puts the tuned number into a problem, unchecked.
Setter = Callable[[Problem, Array], Problem]


class Axis(NamedTuple):
    """Values from `bottom` to `top`, of which those from `low` to `high` are the eventful ones.

    The error is smooth in the value below `low`, in its logarithm up to `high`, and in its inverse
    beyond. So it is smooth in the `place`, which covers the whole range with one short interval.
    """

    bottom: Array
    low: Array
    high: Array
    top: Array
    stride: Array  # the most that the places of the first scan lie apart

    def place(self, value: Array) -> Array:
        xp = namespace(self, value)
        return xp.log1p(value / self.low) - xp.log1p(value / self.high)

    def value(self, place: Array) -> Array:
        xp = namespace(self, place)
        inside = xp.expm1(place) / (1 / self.low - xp.exp(place) / self.high)
        inside = xp.where(place >= self.place(self.top), self.top, inside)
        return xp.where(place <= self.place(self.bottom), self.bottom, inside)


def _next_value(axis: Axis, values: Array, errors: Array) -> tuple[Array, Array]:
    """Scan down from the top, then refine. Gives the next value (NaN at the end) and the best."""
    xp, lowest = namespace(axis, values), values[:, 0]
    span = axis.place(axis.top) - axis.place(axis.low)
    stride = span / xp.maximum(xp.ceil(span / axis.stride), 4)
    scan, scanning = axis.value(axis.place(lowest) - stride), lowest > 1.01 * axis.low
    if not is_traced(scanning) and scanning.all():
        return scan, lowest

    # The eventful range widens for as long as the error falls towards an end, until it does so in
    # the regular way of a limit: in proportion to the value, or to its inverse.
    tie = 1e-9 * errors[:, 0]
    drops = xp.diff(errors[:, :4])
    falls = (lowest > axis.bottom) & ~(drops[:, 0] < -tie)
    regular = (drops[:, :2] <= 0.3 * drops[:, 1:] + tie[:, None]).all(1)
    falls &= ~regular | ~(errors[:, 0] - drops[:, 1] - tie > xp.nanmin(errors, 1))
    below = xp.where(regular | (lowest < 1e-6 * axis.low), 0.0, lowest * xp.exp(-axis.stride))

    last = (values == values).sum(1, keepdims=True) - np.arange(1, 5)
    upper, excess = (xp.take_along_axis(x, last, 1) for x in (values, errors))
    upper, excess = upper[:, 1:], excess[:, 1:] - excess[:, :1]
    rate, above = excess * upper, 4 * upper[:, 0]
    regular = (xp.abs(xp.diff(rate)) < 0.2 * rate[:, :1]).all(1)
    climbs = (excess[:, 0] > tie) & ~regular & (2 * above < axis.top)

    low = xp.minimum(axis.low, xp.where(lowest > axis.bottom, lowest, values[:, 1]))
    axis = axis._replace(low=low, high=xp.maximum(axis.high, upper[:, 0]))
    sample, best = map(axis.value, advise(axis.place(values.T).T, errors))
    sample = xp.where(falls, xp.maximum(below, axis.bottom), xp.where(climbs, above, sample))
    return xp.where(scanning, scan, sample), best


def _with_sample(values: Array, errors: Array, value: Array, error: Array) -> tuple[Array, Array]:
    xp = namespace(values, errors, value, error)
    values, errors = xp.column_stack([values, value]), xp.column_stack([errors, error])
    order = xp.argsort(values, axis=1)
    return xp.take_along_axis(values, order, 1), xp.take_along_axis(errors, order, 1)


def _above_rounding(error: Array, top_error: Array) -> Array:
    """An exact fit's error is rounding, with minima of its own that are not worth a search."""
    exact = (error < 1e-18 * top_error) & (top_error < np.inf)
    return namespace(error, top_error).where(exact, 0.0, error)


def _search_on_host(
    setter: Setter, points: Problem, axis: Axis, top_error: Array
) -> tuple[Array, Array]:
    """Each round solves only the points that are still open."""
    count = len(top_error)
    best, open_ = np.empty(count), np.arange(count)
    values, errors = axis.top[:, None], top_error[:, None]
    while True:
        value, best[open_] = _next_value(Axis(*(x[open_] for x in axis)), values, errors)
        open_, value, values, errors = (x[~np.isnan(value)] for x in (open_, value, values, errors))
        if not len(open_) or values.shape[1] == MAX_SAMPLES:
            return best, ~np.isin(np.arange(count), open_)
        some = points if len(open_) == count else select(points, open_)
        error = _above_rounding(probe(setter(some, value)).test_error, top_error[open_])
        values, errors = _with_sample(values, errors, value, error)


def _search_traced(
    setter: Setter, points: Problem, axis: Axis, top_error: Array
) -> tuple[Array, Array]:
    """The same rounds, in arrays of a fixed size."""

    def sample(state: tuple) -> tuple:
        values, errors, value, _ = state
        trial = probe(setter(points, value))  # a NaN is INVALID, and costs nothing
        error = _above_rounding(trial.test_error, top_error)
        values, errors = _with_sample(values[:, :-1], errors[:, :-1], value, error)
        return values, errors, *_next_value(axis, values, errors)

    blank = jnp.full((len(top_error), MAX_SAMPLES), jnp.nan)
    values, errors = blank.at[:, 0].set(axis.top), blank.at[:, 0].set(top_error)
    _, _, value, best = jax.lax.while_loop(
        lambda state: ~jnp.isnan(state[2]).all() & jnp.isnan(state[0][:, -1]).all(),
        sample,
        (values, errors, *_next_value(axis, values, errors)),
    )
    return best, jnp.isnan(value)


def tune(setter: Setter, problem: Problem, axis: Axis, top_error: Array) -> tuple[Array, Array]:
    """The best value at each point, and whether the search finished there.

    `top_error` is the test error at the top of the axis. It and `axis` carry no derivative.
    """
    shape, points = problem.shape, detach(problem)
    xp = namespace(points, axis, top_error)
    axis, top_error = jax.tree.map(lambda x: xp.broadcast_to(x, shape).ravel(), (axis, top_error))
    if not problem.size:
        return np.ones(shape), np.ones(shape, bool)
    points = select(points, np.arange(problem.size))
    with np.errstate(all="ignore"):
        search = _search_on_host if xp is np else _search_traced
        best, finished = search(setter, points, axis, top_error)
    inside = ((best > axis.bottom) & (best < axis.top)).reshape(shape)
    best = best.reshape(shape)
    if is_traced(problem):
        best = _stationary(setter, problem, best, 1.0 * inside)
    return best, finished.reshape(shape)


# Weights for the first two derivatives in the value's logarithm, with errors of order step⁴.
_STEP = 0.03
_STENCIL = np.exp(_STEP * np.arange(-2, 3))
_SLOPE = np.array([1, -8, 0, 8, -1]) / (12 * _STEP)
_CURVATURE = np.array([-1, 16, -30, 16, -1]) / (12 * _STEP**2)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _stationary(setter: Setter, problem: Problem, best: Array, inside: Array) -> Array:
    """`best`, which moves with the problem so as to keep the error's slope 0 where `inside`."""
    return best


@partial(_stationary.defjvp, symbolic_zeros=True)
def _(setter: Setter, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    problem, _, inside = primals
    best = _stationary(setter, *primals)
    moving = moving_leaves(tangents[0])
    centre = jnp.where(inside > 0, best, 1.0)

    def around(numbers: Any) -> Array:
        values = _STENCIL.reshape(-1, *[1] * centre.ndim) * centre
        errors = probe(setter(put(problem, moving, numbers), values)).test_error
        return jnp.moveaxis(jnp.where(jnp.isfinite(errors), errors, 0.0), 0, -1)

    errors, drift = jax.jvp(around, (take(problem, moving),), (take(tangents[0], moving),))
    curvature = errors @ _CURVATURE
    # On a plateau, or at an end of the range, the best value stays where it is.
    moves = (inside > 0) & (errors > 0).all(-1) & (curvature > 1e-9 * errors[..., 2])
    return best, jnp.where(moves, -centre / jnp.where(moves, curvature, 1.0), 0.0) * (
        drift @ _SLOPE
    )
