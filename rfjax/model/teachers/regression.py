"""Real labels: a link of the field, plus noise."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np

from rfjax.model.activations import as_activation, evaluate, with_edges
from rfjax.model.checks import FINITE, NON_NEGATIVE
from rfjax.model.part import number
from rfjax.model.teachers.base import (
    FINE,
    Bends,
    Density,
    Law,
    Learner,
    Outer,
    Teacher,
    gaussian_mixture,
    with_sharp_places,
)
from rfjax.numerics.arrays import Array
from rfjax.numerics.quadrature import Rule


class Regression(Teacher):
    """Labels y = link(signal·s + offset) + noise·ε, with ε standard normal.

    Parameters
    ----------
    link, readout : str or callable
        Activation names or JAX functions. The test error is E(link(·) − readout(prediction))².
    signal, offset, noise : array_like
    """

    link: Any = "identity"
    signal: Array = number(NON_NEGATIVE, default=1.0)
    offset: Array = number(FINITE, default=0.0)
    noise: Array = number(NON_NEGATIVE, default=0.0)
    readout: Any = "identity"

    task: ClassVar[str] = "regression"

    def __post_init__(self) -> None:
        self.link = as_activation("link", self.link)
        self.readout = as_activation("readout", self.readout)
        self._check_numbers()

    def prepared(self) -> Self:
        return self.unchecked(
            link=with_edges("link", self.link), readout=with_edges("readout", self.readout)
        )

    @property
    def integrals(self) -> int:
        return 1 if self.link.is_identity else 2

    def _clean(self, s: Array) -> Array:
        return evaluate(self.link, self.signal * s + self.offset)

    def _link_edges(self) -> Array:
        return (self.link.edges - self.offset) / jnp.maximum(self.signal, 1e-50)

    def _residual(self, learner: Learner, s: Array) -> tuple[Array, Array]:
        """Its mean and deviation, given s."""
        mean = learner.overlap * s + learner.intercept - self._clean(s)
        return mean, jnp.sqrt(learner.norm**2 + self.noise**2)

    def outer_edges(self, learner: Learner, bends: Bends, rule: Rule) -> Array | None:
        if self.link.is_identity:
            return None

        def gaps(s: Array) -> Array:
            mean, spread = self._residual(learner, s)
            return (mean[:, None] - bends(learner.step)) / spread

        return with_sharp_places(gaps, self._link_edges(), 18)

    def law(self, learner: Learner, outer: Outer, rule: Rule) -> Law:
        if outer is not None:
            s, weight = outer
            return gaussian_mixture(weight, s, *self._residual(learner, s), 1.0, rule)

        bias = learner.overlap - self.signal  # with a linear link, the residual is Gaussian
        spread = jnp.sqrt(bias**2 + learner.norm**2 + self.noise**2)

        def density(t: Array, share: Array) -> Density:
            lean, excess = bias / spread, t**2 - 1
            seconds = 1 + lean**2 * excess, lean * share * excess, 1 + share**2 * excess
            return Density(1.0, lean * t, share * t, *seconds)

        centre = learner.intercept - self.offset
        return gaussian_mixture(jnp.ones(1), 0.0, centre, spread, 1.0, rule)._replace(
            density=density
        )

    def label_moments(self) -> tuple[Array, Array, Array]:
        s, weights = FINE.normal(self._link_edges())
        y = self._clean(s)
        mean = weights @ y / weights.sum()
        return mean, weights @ (s * (y - mean)), weights @ (y - mean) ** 2 + self.noise**2

    def test_error(self, overlap: Array, orthogonal_norm: Array, intercept: Array) -> Array:
        this = self.prepared()
        edges = [this._link_edges(), np.linspace(-9.0, 9.0, 13)]
        if this.readout.is_identity:
            s, weights = FINE.normal(*edges, shift=7.0)
            return weights @ (overlap * s + intercept - self._clean(s)) ** 2 + orthogonal_norm**2
        norm = jnp.maximum(orthogonal_norm, 1e-100)
        smeared = this.readout.breaks[:, None] + norm * np.array([-6.0, -2.5, 2.5, 6.0])
        slope = jnp.where(jnp.abs(overlap) > 1e-50, overlap, 1e-50)
        edges.append((jnp.append(this.readout.edges, smeared) - intercept) / slope)
        s, weights = FINE.normal(*edges, shift=7.0)
        mean = (overlap * s + intercept)[:, None]
        h, inner = FINE.normal((this.readout.edges - mean) / norm, edges[1][::2], shift=7.0)
        return weights @ jnp.sum(
            inner * (self.read(mean + norm * h) - self._clean(s)[:, None]) ** 2, -1
        )

    def labels(self, field: Array, uniform: Array, normal: Array) -> tuple[Array, Array]:
        clean = self._clean(field)
        return clean, clean + self.noise * normal

    def read(self, prediction: Array) -> Array:
        return evaluate(self.readout, prediction)
