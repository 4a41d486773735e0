"""Curved losses at a ridge of 0, where the data can be fitted exactly.

The limit depends only on where the loss is least: it is the least-norm fit that puts every sample
there, or the max-margin fit. No small ridge is a substitute, since the logistic fit turns towards
its limit only like 1/log(1/λ). So the squared distance to that set is solved in the loss's place.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rfjax.model.kernels import Kernel, Polyline
from rfjax.model.part import pointwise
from rfjax.model.results import Status
from rfjax.numerics.arrays import Array, detach, is_traced, namespace
from rfjax.theory.saddle import Saddle
from rfjax.theory.values import FAILURE, Values, saddle_values

_FAR = 1e5


class _Floor(NamedTuple):
    distance: Polyline  # half the squared distance to the minimisers, or to margins above 1
    infimum: Array
    attained: Array
    falls: Array  # for ever, as the argument grows
    fades: Array  # and like exp(−margin)


@pointwise
def _floor(kernel: Kernel) -> _Floor:
    low, high = kernel.minimisers()
    falls, attained = low == jnp.inf, (low < jnp.inf) & (high > -jnp.inf)
    ends = jnp.stack([jnp.where(falls, 1.0, low), high])
    bounded = jnp.isfinite(ends)
    ends = jnp.where(bounded, ends, jnp.where(bounded[::-1], ends[::-1], 0.0))
    distance = Polyline(ends, jnp.zeros(2), 1.0 * bounded, jnp.zeros(()))
    infimum = kernel.value(jnp.where(falls, _FAR, ends[0]))
    return _Floor(distance, infimum, attained, falls, falls & (abs(kernel.slope(_FAR)) < 1e-30))


def with_interpolation(saddle: Saddle, wanted: Array) -> Values:
    """`saddle_values`, with the points that fit their data exactly solved as such."""
    ridgeless = detach(saddle.ridge) == 0
    if saddle.kernel.exact or not (is_traced(ridgeless) or ridgeless.any()):
        return saddle_values(saddle, wanted)

    floor = _floor(saddle.kernel)
    diverges = floor.falls & (saddle.teacher.task == "classification")
    tried = wanted & ridgeless & (floor.attained | diverges)
    tried = namespace(tried).broadcast_to(tried, saddle.shape)
    hard = saddle.unchecked(kernel=floor.distance)
    if is_traced(tried):
        blank = Values(*jnp.zeros((len(Values._fields), *tried.shape)))
        fit = jax.lax.cond(tried.any(), lambda: saddle_values(hard, tried), lambda: blank)
    else:
        fit = saddle_values(hard, tried)
    xp = namespace(fit, saddle, wanted)

    def choose(condition: Array, first: Values, second: Values) -> Values:
        return Values(*(xp.where(condition, a, b) for a, b in zip(first, second, strict=True)))

    def infinite(value: Array) -> Array:
        visible = xp.abs(value) > 1e-9 * fit.orthogonal_norm
        return xp.where(visible, xp.where(value > 0, xp.inf, -xp.inf), 0.0)

    interpolates = tried & (detach(fit.prox_step) == xp.inf)
    fit = fit._replace(train_loss=floor.infimum, objective=floor.infimum)
    unbounded = fit._replace(
        overlap=infinite(fit.overlap),
        orthogonal_norm=xp.inf,
        intercept=infinite(fit.intercept),
        weight_norm=xp.inf,
        status=Status.UNBOUNDED,
    )
    # A loss that falls like a power has a limit of its own, which is not the max margin.
    unbounded = choose(floor.fades, unbounded, FAILURE)
    rest = saddle_values(saddle, wanted & ~interpolates)
    # If the max margin was not found, a fit that diverges is still far from its limit.
    rest = choose(tried & (detach(rest.status) == Status.UNBOUNDED), FAILURE, rest)
    return choose(interpolates, choose(diverges, unbounded, fit), rest)
