"""Labels ±1, drawn through a link and then flipped."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from rfjax.model.checks import FINITE, NON_NEGATIVE, Interval
from rfjax.model.links import as_link, prepare_link
from rfjax.model.part import number
from rfjax.model.teachers.base import (
    FINE,
    Bends,
    Density,
    Law,
    Learner,
    Outer,
    Teacher,
    along,
    with_sharp_places,
)
from rfjax.numerics.arrays import Array, detach, is_traced
from rfjax.numerics.fusion import stored
from rfjax.numerics.quadrature import Rule

_SMALL_LABELS = np.geomspace(0.4, 2e-8, 13)


class Classification(Teacher):
    """Labels ±1 with P(y = +1) = link(signal·s + offset), then flipped with probability `flip`.

    Parameters
    ----------
    link : str or callable
        "sign", "probit", "logistic", or a JAX function into [0, 1].
    signal, offset : array_like
    flip : array_like
        At most ½.
    noise : array_like
        The size of Gaussian noise on the training labels, which needs a ridge above 0.
    """

    link: Any = "sign"
    signal: Array = number(NON_NEGATIVE, default=1.0)
    offset: Array = number(FINITE, default=0.0)
    flip: Array = number(Interval(0.0, 0.5), default=0.0)
    noise: Array = number(NON_NEGATIVE, default=0.0)
    # Noise costs a second integral, and `jit` must know whether to compile it.
    noisy: bool = eqx.field(static=True, init=False, default=False)

    task: ClassVar[str] = "classification"
    branches: ClassVar[int] = 2  # the labels +1 and −1

    def __post_init__(self) -> None:
        self.link = as_link(self.link)
        self._check_numbers()
        self.noisy = is_traced(self.noise) or bool(np.any(self.noise))

    def in_range(self) -> Array:
        return super().in_range() & (self.noisy | (not is_traced(self.noise)) | (self.noise == 0))

    def allows_no_ridge(self) -> Array:
        return self.noise == 0

    def is_symmetric(self) -> Array:
        return (self.offset == 0) & prepare_link(self.link).symmetric

    def prepared(self) -> Self:
        noise = detach(self.noise)
        noisy = (self.noisy and is_traced(self.noise)) or (not is_traced(noise) and np.any(noise))
        return self.unchecked(link=prepare_link(self.link), noisy=bool(noisy))

    @property
    def integrals(self) -> int:
        return 1 + self.noisy + self.link.integrals

    def chance(
        self, label: Array, mean: Array, sd: Array, rule: Rule = FINE
    ) -> tuple[Array, Array]:
        """E[p] and E[ζp] for the chance p of `label`, flips included, at s = mean + sd·ζ."""
        return self._chance_moments(label, mean, sd, rule)[:2]

    def _chance_moments(
        self, label: Array, mean: Array, sd: Array, rule: Rule
    ) -> tuple[Array, Array, Array]:
        field, kept = self.signal * mean + self.offset, 1 - 2 * self.flip
        link = prepare_link(self.link)
        moments = link.smoothed(label, field, self.signal * sd, rule)
        flip = self.flip / rule.pieces**link.integrals  # each term of the rule takes its share
        return flip + kept * moments[0], kept * moments[1], flip + kept * moments[2]

    def step_edges(self, sd: Array) -> Array:
        """Values of `mean` between which `chance` is gentle."""
        edges = prepare_link(self.link).edges(self.signal * sd)
        return (edges - self.offset) / jnp.maximum(self.signal, 1e-50)

    def outer_edges(self, learner: Learner, bends: Bends, rule: Rule) -> Array | None:
        if not self.noisy:
            return None
        label, size = 1.0 - 2 * rule.branch, jnp.hypot(learner.overlap, learner.norm)

        def gaps(noise: Array) -> Array:
            y = label * (1 + self.noise * noise)
            distance = (y * learner.intercept)[:, None] - bends(learner.step * y**2)
            return distance / (jnp.abs(y) * size + 1e-100)[:, None]

        # The margin's scale is |y|, so panels shrink geometrically towards y = 0, for as long as
        # the prediction, or the step's pull on it, still moves the margin.
        rate = size + jnp.abs(learner.intercept) + jnp.sqrt(learner.step) + learner.step / size
        graded = jnp.where(rate * _SMALL_LABELS > 0.4 / rule.pieces, _SMALL_LABELS, jnp.inf)
        labels = jnp.concatenate([-graded, np.array([-1.6, 0.0]), graded])
        return with_sharp_places(gaps, (labels - 1) / jnp.maximum(self.noise, 1e-50), 9)

    def law(self, learner: Learner, outer: Outer, rule: Rule) -> Law:
        y = label = jnp.full(1, 1.0 - 2 * rule.branch)
        weight, inner = np.ones(1), rule.nested()
        if outer is not None:
            noise, weight = outer
            y, inner = label * (1 + self.noise * noise), inner.nested()
            y = jnp.where(jnp.abs(y) < 1e-9, 1e-9, y)
        overlap, norm, intercept, _ = learner
        size = jnp.sqrt(overlap**2 + norm**2)
        # Given t, the field s has the mean lean·t and the deviation doubt.
        lean, doubt, across = jnp.sign(y) * overlap / size, norm / size, -overlap / size

        def density(t: Array, share: Array) -> Density:
            # s and h are a rotation of t and an independent normal ζ.
            s, h = along(t, lean) * t, share * t
            moments = self._chance_moments(along(t, label), s, doubt, inner)
            p, first, second = stored([along(t, weight) * moment for moment in moments])
            ps, ph = s * p + doubt * first, h * p + across * first
            ps_other, ph_other = s * first + doubt * second, h * first + across * second
            return Density(
                p,
                ps,
                ph,
                s * ps + doubt * ps_other,
                h * ps + across * ps_other,
                h * ph + across * ph_other,
            )

        edges = self._edges(lean[:, None], doubt, rule)
        return Law(y * intercept, jnp.abs(y) * size, y, edges, density)

    def _edges(self, lean: Array, doubt: Array, rule: Rule, *extra: Array) -> Array:
        """Panel edges for a normal t, given which s has the mean lean·t and the deviation doubt."""
        steps = self.step_edges(doubt) / jnp.where(jnp.abs(lean) > 1e-30, lean, 1e-30)
        rare = jnp.minimum(jnp.abs(self.offset) / (self.signal + 1e-50), 6.0)
        return rule.normal_edges(steps, *extra, shift=rare)

    def label_moments(self) -> tuple[Array, Array, Array]:
        chance, lift = self.chance(1.0, 0.0, 1.0)
        return 2 * chance - 1, 2 * lift, 4 * chance * (1 - chance) + self.noise**2

    def test_error(self, overlap: Array, orthogonal_norm: Array, intercept: Array) -> Array:
        norm = jnp.maximum(orthogonal_norm, 1e-100)
        size = jnp.sqrt(overlap**2 + norm**2)
        # The prediction is size·t + intercept.
        lean, doubt, turn = overlap / size, norm / size, -intercept / size
        edges = self._edges(lean, doubt, FINE, jnp.reshape(turn, 1))
        t, weights = FINE.normal_panels(edges)
        wrong = jnp.repeat(jnp.where(edges[1:] <= turn, 1.0, -1.0), FINE.order)
        return weights @ self.chance(wrong, lean * t, doubt)[0]

    def labels(self, field: Array, uniform: Array, normal: Array) -> tuple[Array, Array]:
        chance = prepare_link(self.link)(self.signal * field + self.offset)
        clean = jnp.where(uniform < self.flip + (1 - 2 * self.flip) * chance, 1.0, -1.0)
        return clean, clean + self.noise * normal
