"""The prox kernel of a user's convex function, with its kinks and its knee found by a survey."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.model.checks import Interval
from rfjax.model.functions import Function
from rfjax.model.kernels import Curve, Prox
from rfjax.model.part import Part, number, pointwise
from rfjax.numerics.arrays import Array, is_traced, zero_where
from rfjax.numerics.breaks import GRID, beside, breaks_needed, find_breaks, follow_kink
from rfjax.numerics.quadrature import Rule
from rfjax.numerics.roots import derivative, increasing_root, with_derivative


class CustomKernel(Curve):
    """A function on the `domain` where it does not overflow, continued by its Taylor series.

    `cusp` says that the curvature is infinite somewhere, as for |z|^1.5.
    """

    function: Function
    domain: Array = number(axes=1)
    points: Array = number(axes=1)
    slopes: Array = number(axes=1)
    peak: Array = number()
    width: Array = number()
    least: Array = number(axes=1)
    convex: Array = number(Interval(1.0, 1.0))
    cusp: bool = eqx.field(static=True, default=False)

    def _taylor(self, z: Array) -> tuple[Array, Array, Array, Array]:
        low, high = self.domain
        inside = jnp.where(z < low, low, jnp.where(z > high, high, z))
        slope, curvature = with_derivative(derivative(self.function), inside)
        curvature = jnp.where((z != inside) & (curvature > 1e-12), curvature, 0.0)
        return inside, z - inside, slope, curvature

    def value(self, z: Array) -> Array:
        inside, beyond, slope, curvature = self._taylor(z)
        return self.function(inside) + beyond * (slope + curvature * beyond / 2)

    def slope(self, z: Array) -> Array:
        _, beyond, slope, curvature = self._taylor(z)
        # A formula may be 0/0 at one point only, as sqrt(z²) is at 0.
        return jnp.nan_to_num(slope) + curvature * beyond

    def curvature(self, z: Array) -> Array:
        return jnp.nan_to_num(derivative(self.slope)(z), posinf=1e100)

    def root(self, x: Array, v: Array) -> Array:
        explicit = x - v * self.slope(x)
        low, high = jnp.minimum(x, explicit), jnp.maximum(x, explicit)
        # The prox moves towards the minimisers, and never past them.
        low = jnp.maximum(low, jnp.minimum(x, self.least[1]))
        high = jnp.minimum(high, jnp.maximum(x, self.least[0]))
        for i in range(0, len(self.points), 2):
            left, right = beside(self.points[i])
            past = x >= self.points[i] + v * self.slopes[i]
            short = x <= self.points[i] + v * self.slopes[i + 1]
            low = jnp.where(past, jnp.maximum(low, right), low)
            high = jnp.where(short, jnp.minimum(high, left), high)
        guess = x - v * self.slope(x) / (1 + v * self.curvature(x))
        return increasing_root(
            lambda z: z - x + v * self.slope(z), low, jnp.maximum(low, high), guess
        )

    def knee(self) -> tuple[Array, Array, Array, int]:
        return self.peak, self.width, 3e3 * self.width, 14

    def kinks(self) -> tuple[Array, Array]:
        return self.points, self.slopes

    def minimisers(self) -> tuple[Array, Array]:
        return self.least[..., 0], self.least[..., 1]

    def is_smooth(self) -> Array:
        jumps = self.slopes[..., 1::2] - self.slopes[..., ::2]
        return (jumps < 1e-9).all(-1)

    def nodes(
        self, centre: Array, spread: Array, edges: Array, v: Array, rule: Rule
    ) -> tuple[Array, Array, Prox]:
        if not self.cusp:
            return super().nodes(centre, spread, edges, v, rule)
        # At a cusp dx/dz is infinite, so integrate over x after all.
        edges = self._panel_ends(centre, spread, edges, v)[0][:, None]
        fractions, weights = rule.unit()
        width = jnp.diff(edges, axis=0)
        t = edges[:-1] + width * fractions
        return t, width * weights, self.prox(centre + spread * t, v)


class _Subject(Part):
    function: Function
    hints: Array = number(axes=1)


class _Survey(NamedTuple):
    domain: Array
    finite: Array
    concave_at: Array  # NaN if there is no such place
    points: Array
    slopes: Array
    broken: Array
    cusp: Array
    peak: Array
    width: Array
    least: Array


@pointwise
def _survey(subject: _Subject) -> _Survey:
    function, fixed = subject.function, lax.stop_gradient(subject.function)
    z = jnp.asarray(GRID)
    value, (slope, curvature) = fixed(z), with_derivative(derivative(fixed), z)

    bad = ~(jnp.abs(value) + jnp.abs(slope) + jnp.abs(curvature) < 1e100)
    walls = jnp.stack(
        [jnp.where(bad & (z < 0), z, z[0]).max(), jnp.where(bad & (z > 0), z, z[-1]).min()]
    )
    domain = 0.7 * walls
    # Overflow spoils the slope too. A value that alone is infinite is a barrier.
    barrier = jnp.isinf(fixed(walls)) & (derivative(fixed)(walls) == 0)
    inside = (z >= domain[0]) & (z <= domain[1])

    # Each chord's slope lies between the slopes at its ends.
    chord = jnp.diff(value) / jnp.diff(z)
    typical = jnp.where(jnp.abs(z) < 3, jnp.abs(slope), 0.0).mean()
    noise = 1e-7 * (jnp.abs(chord) + typical) + 1e-14 * jnp.abs(value[1:]) / jnp.diff(z)
    concave = (
        (jnp.maximum(slope[:-1] - chord, chord - slope[1:]) > noise) & inside[1:] & inside[:-1]
    )
    nearest = jnp.argmin(jnp.where(concave, jnp.abs(z[1:]), jnp.inf))

    breaks, broken = find_breaks(derivative(fixed), lax.stop_gradient(subject.hints))
    shift, kinked = follow_kink(function, breaks)
    shift = jnp.where(kinked, shift, follow_kink(derivative(function), breaks)[0])
    sides = jnp.stack(beside(breaks), -1)
    steepness = derivative(derivative(fixed))
    further = breaks[:, None] + 1e4 * (sides - breaks[:, None])
    cusp = jnp.any(broken[:, None] & (steepness(sides) > 1.5 * jnp.abs(steepness(further)) + 1e-3))

    curvature = jnp.where(inside, curvature, 0.0)
    peak = z[jnp.argmax(curvature / (1 + 1e-6 * jnp.abs(z)))]
    probe = jnp.clip(peak, -8.0, 8.0)
    distances = np.geomspace(1e-4, 10.0, 60)
    ratio = steepness(probe + distances * np.array([[-1.0], [1.0]])) / steepness(probe)
    width = jnp.where(jnp.any((ratio < 0.3) & (ratio > 0), 0), distances, 3.0).min()

    return _Survey(
        domain,
        (jnp.abs(walls) > 2).all() & ~barrier.any(),
        jnp.where(concave.any(), z[1:][nearest], jnp.nan),
        jnp.repeat(breaks + shift, 2),
        derivative(function)(sides + shift[:, None]).ravel(),
        broken,
        cusp,
        jnp.where(cusp, breaks[0], peak),
        width,
        _minimisers(function, domain, typical, breaks + shift),
    )


def _minimisers(moving: Function, domain: Array, typical_slope: Array, breaks: Array) -> Array:
    """Where the slope stops being negative, and where it starts being positive."""
    function = lax.stop_gradient(moving)

    def side(z: Array) -> Array:
        slope = derivative(function)(z)
        return jnp.where(jnp.stack([slope[0] >= 0, slope[1] > 0]), 1.0, -1.0)

    ends = increasing_root(side, jnp.full(2, domain[0]), domain[1], 0.1)
    # A slope that underflows only seems to reach 0.
    faded = (jnp.abs(ends) > 5) & (
        jnp.abs(derivative(function)(0.75 * ends)) < 1e-10 * typical_slope
    )
    faded &= ends * np.array([1.0, -1.0]) > 0
    endless = faded | (ends < 0.99 * domain[0]) | (ends > 0.99 * domain[1])
    # An end moves with the parameters as the break at it does, or else as a root of the slope.
    at_break = jnp.abs(breaks - ends[:, None]) <= 1e-12 * jnp.abs(ends[:, None]) + 1e-17
    slope, curvature = with_derivative(derivative(moving), jnp.where(endless, 0.1, ends))
    as_root = -slope / jnp.where(curvature > 1e-9 * typical_slope, curvature, jnp.inf)
    motion = jnp.where(at_break.any(1), breaks[jnp.argmax(at_break, 1)], as_root)
    ends += jnp.where(endless, 0.0, motion - lax.stop_gradient(motion))
    return jnp.where(
        endless, jnp.inf * lax.stop_gradient(ends), zero_where(jnp.abs(ends) < 1e-60, ends)
    )


def custom_kernel(function: Function, hints: Array) -> CustomKernel:
    """Survey `function`, and refuse it unless it is finite and convex."""
    survey = _survey(_Subject(function, hints))
    convex = survey.finite & (survey.concave_at != survey.concave_at)
    if not is_traced(convex) and not np.all(convex):
        if not np.all(survey.finite):
            walls = np.ravel(survey.domain) / 0.7
            raise ValueError(
                f"loss must be finite everywhere, with finite derivatives, but {function} is not "
                f"near {walls[np.argmin(np.abs(walls))]:.3g}. Use a steep slope for a barrier."
            )
        place = np.ravel(survey.concave_at)[np.argmin(np.ravel(convex))]
        raise ValueError(f"loss must be convex, but {function} is not near {place:.3g}")
    ends = 2 * breaks_needed("loss", survey.broken, least=hints.shape[-1])
    return CustomKernel(
        function,
        survey.domain,
        survey.points[..., :ends],
        survey.slopes[..., :ends],
        survey.peak,
        survey.width,
        survey.least,
        1.0 * convex,
        cusp=is_traced(survey.cusp) or bool(np.any(survey.cusp)),
    )
