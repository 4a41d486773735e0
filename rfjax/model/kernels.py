"""Prox kernels: all that the solvers know of a loss.

The convention, for a convex loss ℓ of one argument (a margin or a residual):

    env(x; v) = min over z of ℓ(z) + (z − x)²/(2v)

The minimiser z is the prox, and the envelope's slope is g = (x − z)/v, which lies in ∂ℓ(z).
Methods take one point's parameters, and are elementwise in their arguments.
"""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.model.part import Part, number
from rfjax.numerics.arrays import Array
from rfjax.numerics.quadrature import Rule, sort
from rfjax.numerics.roots import derivative, with_derivative


class Prox(NamedTuple):
    """The prox z, and the envelope's first two derivatives in x."""

    point: Array
    slope: Array
    curvature: Array


class Kernel(Part):
    """A convex function, with its prox and a way to integrate over it."""

    # Whether the prox stays accurate at a step of 1e26, which magnifies any rounding in the slope.
    exact: ClassVar[bool] = False

    @abc.abstractmethod
    def value(self, z: Array) -> Array:
        """The loss."""

    def slope(self, z: Array) -> Array:
        """The loss's derivative, or at a kink a subgradient."""
        return derivative(self.value)(z)

    def curvature(self, z: Array) -> Array:
        """The loss's second derivative, away from kinks."""
        return derivative(self.slope)(z)

    @abc.abstractmethod
    def prox(self, x: Array, v: Array) -> Prox:
        """The prox at `x`, with step `v` > 0."""

    @abc.abstractmethod
    def minimisers(self) -> tuple[Array, Array]:
        """The ends of the interval where the loss is least; both +inf if it falls for ever."""

    @abc.abstractmethod
    def is_smooth(self) -> Array:
        """Whether the slope is continuous."""

    def is_quadratic(self) -> Array:
        """Whether the loss is one parabola."""
        return np.False_

    def parabola(self) -> tuple[Array, Array, Array]:
        """The minimiser, the least value and the curvature of a loss that `is_quadratic`."""
        raise NotImplementedError

    def is_wedge(self) -> Array:
        """Whether the loss is two straight lines, which meet at its only kink."""
        return np.False_

    @abc.abstractmethod
    def bends(self, v: Array) -> Array:
        """The x (on a new last axis) at which the envelope's slope has a kink or a knee."""

    @abc.abstractmethod
    def nodes(
        self, centre: Array, spread: Array, edges: Array, v: Array, rule: Rule
    ) -> tuple[Array, Array, Prox]:
        """Quadrature nodes t, their weights dt, and the prox at x = centre + spread·t.

        The panels between the sorted `edges` are split further where the envelope bends, and
        where the prox changes sign. Results have the shape (panels, rule.order).
        """

    def value_at_nodes(self, z: Array, g: Array) -> Array:
        """The loss at the prox and slope that `nodes` gave."""
        return self.value(z)


def clip_to(edges: Array, t: Array) -> Array:
    """Move each `t` outside the sorted `edges` to the nearer end."""
    return jnp.where(t <= edges[0], edges[0], jnp.where(t >= edges[-1], edges[-1], t))


class Polyline(Kernel):
    """A piecewise quadratic loss, given by the graph of its slope.

    The graph joins the vertices (`points`, `slopes`), both non-decreasing, and goes on for ever
    with the curvatures `tails` (left, right). Two vertices at one point make a kink. `level` is
    the loss at the first vertex.
    """

    points: Array = number(axes=1)
    slopes: Array = number(axes=1)
    tails: Array = number(axes=1)
    level: Array = number()
    exact = True

    def _segments(self) -> tuple[Array, Array, Array, Array]:
        """For each segment, tails included, a vertex (z, g) on it and its direction (dz, dg)."""
        z, g = jnp.asarray(self.points), jnp.asarray(self.slopes)
        dz, dg = jnp.diff(z), jnp.diff(g)
        dz = jnp.concatenate([jnp.ones(1), jnp.where((dz == 0) & (dg == 0), 1.0, dz), jnp.ones(1)])
        dg = jnp.concatenate([self.tails[:1], dg, self.tails[1:]])
        return jnp.concatenate([z[:1], z]), jnp.concatenate([g[:1], g]), dz, dg

    def _prox_on(self, segment: Array, x: Array, v: Array) -> Prox:
        z, g, dz, dg = (pick(column, segment) for column in self._segments())
        # The line dg·z − dz·g = constant meets z + v·g = x. This form does not cancel at huge v.
        constant, run = dg * z - dz * g, dz + v * dg
        curvature, shift = dg / run, constant / run
        return Prox(dz / run * x + v * shift, curvature * x - shift, curvature)

    def value(self, z: Array) -> Array:
        start, slope, dz, dg = self._segments()
        rises = jnp.diff(self.points) * (self.slopes[1:] + self.slopes[:-1]) / 2
        levels = self.level + jnp.concatenate([jnp.zeros(2), jnp.cumsum(rises)])
        curvatures = dg / jnp.where(dz > 0, dz, 1.0)
        # Expand about the minimum where a segment holds it, so that small values stay accurate.
        holds = (slope < 0) & (slope + dg > 0) & (dz > 0) & (np.arange(len(dz)) % (len(dz) - 1) > 0)
        run = jnp.where(holds, -slope / jnp.where(holds, curvatures, 1.0), 0.0)
        start, levels, slope = start + run, levels + run * slope / 2, jnp.where(holds, 0.0, slope)
        segment = locate(self.points, z)
        step = z - pick(start, segment)
        mean_slope = pick(slope, segment) + pick(curvatures, segment) * step / 2
        return pick(levels, segment) + step * mean_slope

    def prox(self, x: Array, v: Array) -> Prox:
        return self._prox_on(locate(self.bends(v), x), x, v)

    def minimisers(self) -> tuple[Array, Array]:
        z, g, dz, dg = self._segments()
        roots = z - g * dz / jnp.where(dg > 0, dg, 1.0)
        first, last = jnp.sum(self.slopes < 0), jnp.sum(self.slopes <= 0)
        return (
            jnp.where(dg[first] > 0, roots[first], jnp.where(g[first] < 0, jnp.inf, -jnp.inf)),
            jnp.where(dg[last] > 0, roots[last], jnp.where(g[last] > 0, -jnp.inf, jnp.inf)),
        )

    def is_smooth(self) -> Array:
        return ~((_rises(self.points) == 0) & (_rises(self.slopes) > 0)).any(-1)

    def is_quadratic(self) -> Array:
        curvature = self.tails[..., :1]
        straight = _rises(self.slopes) == curvature * _rises(self.points)
        return straight.all(-1) & (self.tails == curvature).all(-1) & (curvature[..., 0] > 0)

    def parabola(self) -> tuple[Array, Array, Array]:
        slope, curvature = self.slopes[..., 0], self.tails[..., 0]
        run = slope / curvature
        return self.points[..., 0] - run, self.level - slope * run / 2, curvature

    def is_wedge(self) -> Array:
        one_point = self.points[..., 0] == self.points[..., -1]
        return one_point & (self.tails == 0).all(-1) & (self.slopes[..., 0] < self.slopes[..., -1])

    def bends(self, v: Array) -> Array:
        return self.points + jnp.asarray(v)[..., None] * self.slopes

    def nodes(
        self, centre: Array, spread: Array, edges: Array, v: Array, rule: Rule
    ) -> tuple[Array, Array, Prox]:
        # Measure from the centre, which keeps a kink resolved when the spread is tiny.
        local = self.unchecked(points=self.points - centre)
        bends = local.bends(v) / spread
        sign_change = (v * self.slope(jnp.zeros(1)) - centre) / spread
        edges = sort(jnp.concatenate([edges, clip_to(edges, jnp.append(bends, sign_change))]))
        fractions, weights = rule.unit()
        low, width = edges[:-1, None], jnp.diff(edges)[:, None]
        t = low + width * fractions
        prox = local._prox_on(locate(bends, low + width / 2), spread * t, v)
        return t, width * weights, prox._replace(point=prox.point + centre)

    def value_at_nodes(self, z: Array, g: Array) -> Array:
        # Within a panel the slope is linear, so one look-up serves all its nodes.
        return self.value(z[..., :1]) + (z - z[..., :1]) * (g + g[..., :1]) / 2


def _rises(values: Array) -> Array:
    return values[..., 1:] - values[..., :-1]


def locate(boundaries: Array, x: Array) -> Array:
    """How many of the sorted `boundaries` (last axis) lie below `x`."""
    return jnp.sum(jnp.asarray(x)[..., None] > boundaries, axis=-1)


def pick(table: Array, index: Array) -> Array:
    """`table[index]`. A few selects vectorise on a CPU, where a gather does not."""
    if len(table) > 4:
        return table[index]
    result = table[0]
    for i in range(1, len(table)):
        result = jnp.where(index == i, table[i], result)
    return result


class Curve(Kernel):
    """A loss with a curved slope, whose prox is the root of z + v·ℓ′(z) = x.

    Integrals run over z rather than x. Then x is explicit, so only the panels' ends need a root,
    and the knee, which sharpens in x as v grows, keeps its width.
    """

    @abc.abstractmethod
    def root(self, x: Array, v: Array) -> Array:
        """The prox, where it is not at a kink. It need not be differentiable."""

    @abc.abstractmethod
    def knee(self) -> tuple[Array, Array, Array, int]:
        """Where the curvature peaks, its width, how far it reaches, and the panels it needs."""

    def kinks(self) -> tuple[Array, Array]:
        """Vertices (z, g) of the slope's graph, in pairs: below and above each kink."""
        return np.zeros(0), np.zeros(0)

    def is_smooth(self) -> Array:
        return np.True_

    def prox(self, x: Array, v: Array) -> Prox:
        x, v = jnp.broadcast_arrays(jnp.asarray(x, float), jnp.asarray(v, float))
        z, at_kink = _implicit_root(self, x, v), False
        points, slopes = self.kinks()
        for i in range(0, len(points), 2):
            inside = (x >= points[i] + v * slopes[i]) & (x <= points[i] + v * slopes[i + 1])
            z, at_kink = jnp.where(inside, points[i], z), at_kink | inside
        slope, curvature = with_derivative(self.slope, z)
        # Of the two forms of g, take the one that magnifies the rounding of z less.
        steep = at_kink | (v * curvature > 1)
        return Prox(
            z,
            jnp.where(steep, (x - z) / v, slope),
            jnp.where(at_kink, 1 / v, curvature / (1 + v * curvature)),
        )

    def bends(self, v: Array) -> Array:
        peak, width, _, _ = self.knee()
        points, slopes = self.kinks()
        knee = jnp.clip(peak, -8.0, 8.0) + width * np.array([-1.0, 1.0])
        return jnp.append(points, knee) + jnp.asarray(v)[..., None] * jnp.append(
            slopes, self.slope(knee)
        )

    def _panel_ends(self, centre: Array, spread: Array, edges: Array, v: Array) -> Array:
        """Rows t, z and g of the sorted panel ends."""
        z, g, _ = self.prox(centre + spread * edges, v)
        peak, width, reach, count = self.knee()
        peak = jnp.clip(peak, z[0], z[-1])
        low, high = jnp.arcsinh(jnp.clip(jnp.stack([z[0], z[-1]]) - peak, -reach, reach) / width)
        graded = peak + width * jnp.sinh(low + (high - low) * np.arange(1, count) / count)
        graded = jnp.append(graded, 0.0)
        points, slopes = self.kinks()
        points, slopes = jnp.append(graded, points), jnp.append(self.slope(graded), slopes)
        t = (points + v * slopes - centre) / spread
        given, own = jnp.stack([edges, z, g]), jnp.stack([t, points, slopes])
        own = jnp.where(t <= edges[0], given[:, :1], jnp.where(t >= edges[-1], given[:, -1:], own))
        ends = jnp.concatenate([given, own], axis=1)
        return sort(ends, ends[0])

    def nodes(
        self, centre: Array, spread: Array, edges: Array, v: Array, rule: Rule
    ) -> tuple[Array, Array, Prox]:
        ends = self._panel_ends(centre, spread, edges, v)[..., None]
        (t0, z0, g0), (dt, dz, dg) = ends[:, :-1], jnp.diff(ends, axis=1)
        fractions, weights = rule.unit()
        z = z0 + dz * fractions
        slope, curvature = with_derivative(self.slope, z)
        # Along a kink z stands still, and g takes over as the variable. So it does wherever z moves
        # too little to be resolved: the graph is straight there.
        straight = dz <= 1e-6 * jnp.abs(z0) + 1e-100
        dx = dz + v * dg
        per_x = 1 / jnp.where(dx > 0, dx, 1.0)
        g = jnp.where(straight, g0 + dg * fractions, slope)
        share = jnp.where(straight, fractions, (dz * fractions + v * (slope - g0)) * per_x)
        speed = jnp.where(straight, 1.0, dz * (1 + v * curvature) * per_x)
        vertical = straight & (v * dg > jnp.abs(dz))
        curvature = jnp.where(vertical, dg * per_x, curvature / (1 + v * curvature))
        return t0 + dt * share, dt * speed * weights, Prox(z, g, curvature)


@jax.custom_jvp
def _implicit_root(kernel: Curve, x: Array, v: Array) -> Array:
    return kernel.root(x, v)


@_implicit_root.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    z = _implicit_root(*primals)
    _, drift = jax.jvp(lambda kernel, x, v: z + v * kernel.slope(z) - x, primals, tangents)
    kernel, _, v = primals
    return z, -drift / (1 + v * kernel.curvature(z))
