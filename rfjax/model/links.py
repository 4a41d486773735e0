"""Classification links: the chance of the label +1, given the teacher's field."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.model.activations import Nonlinearity, with_edges
from rfjax.model.checks import Name, as_name
from rfjax.model.functions import Function, as_function
from rfjax.model.part import Part, number, pointwise
from rfjax.numerics.arrays import Array, is_traced
from rfjax.numerics.breaks import GRID
from rfjax.numerics.fusion import stored
from rfjax.numerics.quadrature import Rule, normal_cdf, normal_pdf

_STEP = np.array([-7.2, -2.8, 0.0, 2.8, 7.2])


class Link(Part):
    """A link, with its means over a Gaussian field."""

    symmetric: ClassVar[bool] = False  # whether link(−x) is known to be 1 − link(x)
    integrals: ClassVar[int] = 0  # how many quadratures `smoothed` takes

    @abc.abstractmethod
    def __call__(self, field: Array) -> Array:
        """The chance of the label +1."""

    @abc.abstractmethod
    def smoothed(self, label: Array, mean: Array, sd: Array, rule: Rule) -> tuple[Array, ...]:
        """E[p], E[ζp] and E[ζ²p], for the chance p of `label` at the field mean + sd·ζ."""

    @abc.abstractmethod
    def edges(self, sd: Array) -> Array:
        """Values of `mean` between which `smoothed` is gentle."""


class Probits(Link):
    """A mixture of links Φ(field/width). The sign link has width 0."""

    weights: Array = number(axes=1)
    widths: Array = number(axes=1)
    symmetric = True

    def __call__(self, field: Array) -> Array:
        return self.smoothed(1.0, field, 0.0, Rule(1))[0]

    def smoothed(self, label: Array, mean: Array, sd: Array, rule: Rule) -> tuple[Array, ...]:
        label, mean = jnp.broadcast_arrays(label, mean)
        per_width = jax.lax.rsqrt(sd**2 + self.widths**2 + 1e-100)
        score, reach = per_width[:, None] * stored(label * mean, (-1,)), per_width * sd
        chance, density = stored((normal_cdf(score), normal_pdf(score)))
        chance = self.weights @ chance
        lift, bend = (self.weights * reach) @ density, (self.weights * reach**2) @ (score * density)
        chance, lift, bend = (x.reshape(mean.shape) for x in (chance, lift, bend))
        return chance, label * lift, chance - bend

    def edges(self, sd: Array) -> Array:
        # The outer edges follow the widest tail.
        width = jnp.sqrt(sd**2 + self.weights @ self.widths**2 + 1e-100)
        widest = jnp.sqrt(sd**2 + 0.4 * self.widths[-1] ** 2 + 1e-100)
        return _STEP * jnp.where(np.abs(_STEP) > 3, jnp.maximum(width, widest), width)


def _logistic_probits(count: int = 14) -> Probits:
    """The logistic link as a mixture of probits, right to 3e-10.

    A logistic variable is a normal one times twice a Kolmogorov one (Stefanski, 1991). The
    mixture is the Gauss rule of that distribution, in the square root of its variable.
    """
    k, n = np.geomspace(0.1, 6.0, 200), np.arange(1, 60)[:, None]
    mass = np.maximum(k**2 * np.sum((-1.0) ** (n - 1) * n**2 * np.exp(-2 * (n * k) ** 2), 0), 0)
    root = np.sqrt(k)
    powers = np.polynomial.hermite_e.hermevander((root - 0.92) / 0.14, count - 1)
    basis = np.linalg.qr(np.sqrt(mass)[:, None] * powers)[0]
    nodes, vectors = np.linalg.eigh(basis.T @ (root[:, None] * basis))
    return Probits(vectors[0] ** 2, 2 * nodes**2)


LINKS: dict[str, Link] = {
    "sign": Probits(np.ones(1), np.zeros(1)),
    "probit": Probits(np.ones(1), np.ones(1)),
    "logistic": _logistic_probits(),
}


class CustomLink(Link):
    """A user's link, smoothed by quadrature."""

    function: Nonlinearity
    integrals = 1

    def __call__(self, field: Array) -> Array:
        return self.function(field)

    def smoothed(self, label: Array, mean: Array, sd: Array, rule: Rule) -> tuple[Array, ...]:
        label, mean = jnp.broadcast_arrays(label, mean)
        sign, centre = stored((label, mean), (-1, 1))
        noise, weights = rule.normal((self.function.edges - centre) / jnp.maximum(sd, 1e-50))
        chance = self(centre + sd * noise)
        weighted = stored(weights * jnp.where(sign > 0, chance, 1 - chance))
        ones = np.ones(noise.shape[-1])  # as a product, a long sum can stay in one kernel
        return tuple((noise**power * weighted @ ones).reshape(mean.shape) for power in range(3))

    def edges(self, sd: Array) -> Array:
        breaks, bends = self.function.breaks, self.function.bends
        spread = sd * np.linspace(-6.0, 6.0, len(bends))
        return jnp.append(breaks[:, None] + sd * _STEP, bends + spread)


@pointwise
def _outlier(function: Function) -> tuple[Array, Array]:
    """A field near 0 at which `function` is not a probability, if there is one, and its value."""
    chances = function(GRID)
    outside = ~(jnp.abs(chances - 0.5) <= 0.5 + 1e-12) & (np.abs(GRID) < 30)
    nearest = jnp.argmin(jnp.where(outside, np.abs(GRID), jnp.inf))
    return jnp.asarray(GRID)[nearest], jnp.where(outside.any(), chances[nearest], 0.5)


def as_link(value: Any) -> Name | Function:
    """A link's name, or a JAX function into [0, 1]."""
    if not callable(value):
        return as_name("link", value, LINKS, "or a JAX function into [0, 1]")
    function = as_function("link", value)
    if not is_traced(function):
        for field, chance in zip(*map(np.ravel, _outlier(function)), strict=True):
            if chance != 0.5:
                raise ValueError(
                    f"link must give a probability in [0, 1], but {function}({field:.3g}) "
                    f"= {chance:.3g}"
                )
    return function


def prepare_link(link: Name | Function | Link) -> Link:
    """The link that a name or a function stands for."""
    if isinstance(link, Link):
        return link
    if isinstance(link, str):
        return LINKS[link]
    function = with_edges("link", link)
    # Each edge adds a panel to both integrals, and a link is bounded, so half of them will do.
    return CustomLink(function.unchecked(bends=function.bends[..., ::2]))
