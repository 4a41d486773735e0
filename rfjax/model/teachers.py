"""Teachers: how labels arise from a standard normal field `s`.

To the theory, a teacher is the `Law` of the loss's argument on a fresh sample, when the prediction
is overlap·s + orthogonal_norm·h + intercept and `h` is standard normal.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from rfjax.model.activations import as_activation, evaluate, with_edges
from rfjax.model.checks import FINITE, NON_NEGATIVE, Interval
from rfjax.model.links import as_link, prepare_link
from rfjax.model.part import Part, number
from rfjax.numerics.arrays import Array, is_traced
from rfjax.numerics.quadrature import Rule
from rfjax.numerics.roots import crossings


class Density(NamedTuple):
    """The density p of t, over φ(t), and p times the moments of s and h given t."""

    one: Array
    s: Array
    h: Array
    ss: Array
    sh: Array
    hh: Array


class Law(NamedTuple):
    """A mixture, in each component of which the loss's argument is centre + spread·t.

    Every array has the components on its first axis.
    """

    centre: Array
    spread: Array
    # The argument's derivative in the prediction: the label for a margin, and 1 for a residual.
    gain: Array
    # Sorted ends of the quadrature panels in t.
    edges: Array
    # Takes t, of shape (components, ...), and the covariance gain·norm/spread of t with h.
    density: Callable[[Array, Array], Density]


# Maps gains to the arguments (on a new last axis) at which the integrand is not smooth.
Bends = Callable[[Array], Array]


class Teacher(Part):
    """A source of labels. Methods other than `prepared` take one point's parameters."""

    task: eqx.AbstractClassVar[str]
    # How many values the `branch` of the rule that `law` is given runs over.
    branches: ClassVar[int] = 1

    def prepared(self) -> Self:
        """The teacher as compiled code needs it: plain numbers, and nothing that it doesn't use."""
        return self

    def allows_no_ridge(self) -> Array:
        """At which points of the batch the ridge may be 0."""
        return np.True_

    def is_symmetric(self) -> Array:
        """Whether the branches mirror each other, so that with no intercept one will do."""
        return np.False_

    @property
    def dim(self) -> int | None:
        """The input dimension, if the teacher fixes it as a data set does."""
        return None

    @property
    def integrals(self) -> int:
        """How many nested quadratures a mean over `law` takes, that over t included."""
        return 1

    @property
    def cost(self) -> int:
        """Roughly the number of quadrature nodes, over that of one integral."""
        return 16 ** (self.integrals - 1)

    @abc.abstractmethod
    def law(self, overlap: Array, norm: Array, intercept: Array, bends: Bends, rule: Rule) -> Law:
        """The law of the loss's argument on a training sample. `norm` is above 0."""

    @abc.abstractmethod
    def label_moments(self) -> tuple[Array, Array, Array]:
        """E[y], E[sy] and E[y²] for a training label."""

    @abc.abstractmethod
    def test_error(self, overlap: Array, orthogonal_norm: Array, intercept: Array) -> Array:
        """The test error of a Gaussian prediction."""

    def labels(self, field: Array, uniform: Array, normal: Array) -> tuple[Array, Array]:
        """Test and training labels, from the field `s` and two independent draws."""
        raise TypeError(f"teacher must be able to draw labels, and {type(self).__name__} cannot")

    def read(self, prediction: Array) -> Array:
        """What a prediction is turned into before it meets a test label."""
        return prediction


FINE = Rule(12, pieces=1)
_SCAN = np.linspace(-7.0, 7.0, 113)


def _sharp_places(gaps: Callable[[Array], Array], known: Array, count: int) -> Array:
    """Panel edges for an outer normal variable, round the places where a bend is crossed.

    `gaps` gives the distance from a component's centre to each bend, in spreads. A narrow
    component leaves the bend almost unsmoothed, which no fixed rule could resolve.
    """

    def levels(x: Array) -> Array:
        return (gaps(x)[..., None] + np.array([-6.2, 0.0, 6.2])).reshape(len(x), -1)

    return crossings(levels, jnp.sort(jnp.append(_SCAN, jnp.clip(known, -7.0, 7.0))), count)


def gaussian_mixture(
    weight: Array, field: Array, centre: Array, spread: Array, gain: Array, rule: Rule
) -> Law:
    """The law whose components are plain Gaussians, each at one value `field` of s."""
    weight, field, centre, spread, gain = jnp.broadcast_arrays(weight, field, centre, spread, gain)

    def density(t: Array, share: Array) -> Density:
        p, s, h = _along(t, weight), _along(t, field), share * t
        return Density(p, p * s, p * h, p * s**2, p * s * h, p * (h**2 + 1 - share**2))

    edges = rule.normal_edges()
    return Law(centre, spread, gain, jnp.broadcast_to(edges, weight.shape + edges.shape), density)


def _along(t: Array, per_component: Array) -> Array:
    return per_component.reshape(-1, *[1] * (t.ndim - 1))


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

    def law(self, overlap: Array, norm: Array, intercept: Array, bends: Bends, rule: Rule) -> Law:
        if self.link.is_identity:  # the residual is Gaussian
            bias = overlap - self.signal
            spread = jnp.sqrt(bias**2 + norm**2 + self.noise**2)

            def density(t: Array, share: Array) -> Density:
                lean, excess = bias / spread, t**2 - 1
                seconds = 1 + lean**2 * excess, lean * share * excess, 1 + share**2 * excess
                return Density(1.0, lean * t, share * t, *seconds)

            law = gaussian_mixture(jnp.ones(1), 0.0, intercept - self.offset, spread, 1.0, rule)
            return law._replace(density=density)

        def centre(s: Array) -> Array:
            return overlap * s + intercept - self._clean(s)

        spread, known = jnp.sqrt(norm**2 + self.noise**2), self._link_edges()
        sharp = _sharp_places(lambda s: (centre(s)[:, None] - bends(1.0)) / spread, known, 18)
        s, weight = rule.nested().normal(known, sharp)
        return gaussian_mixture(weight, s, centre(s), spread, 1.0, rule)

    def label_moments(self) -> tuple[Array, Array, Array]:
        s, weights = FINE.normal(self._link_edges())
        y = self._clean(s)
        return weights @ y, weights @ (s * y), weights @ y**2 + self.noise**2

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
        return super().in_range() & (self.noisy | (self.noise == 0))

    def allows_no_ridge(self) -> Array:
        return self.noise == 0

    def is_symmetric(self) -> Array:
        return (self.offset == 0) & prepare_link(self.link).symmetric

    def prepared(self) -> Self:
        return self.unchecked(link=prepare_link(self.link))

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

    def law(self, overlap: Array, norm: Array, intercept: Array, bends: Bends, rule: Rule) -> Law:
        label = jnp.full(1, 1.0 - 2 * rule.branch)
        if not self.noisy:
            return self._margins(label, label, np.ones(1), overlap, norm, intercept, rule)
        size = jnp.sqrt(overlap**2 + norm**2)

        def gaps(noise: Array) -> Array:
            y = (label * (1 + self.noise * noise))[:, None]
            return (y * intercept - bends(y[:, 0])) / (jnp.abs(y) * size + 1e-100)

        # The margin's scale is |y|, so panels shrink geometrically towards y = 0.
        graded = np.outer([-1.0, 1.0], np.geomspace(0.4, 2e-5, 8))
        known = (np.append(graded, 0.0) - 1) / jnp.maximum(self.noise, 1e-50)
        noise, weights = rule.nested().normal(known, _sharp_places(gaps, known, 9))
        y = label * (1 + self.noise * noise)
        y = jnp.where(jnp.abs(y) < 1e-9, 1e-9, y)
        return self._margins(label, y, weights, overlap, norm, intercept, rule)

    def _margins(
        self,
        label: Array,
        y: Array,
        weight: Array,
        overlap: Array,
        norm: Array,
        intercept: Array,
        rule: Rule,
    ) -> Law:
        """The law of y·prediction, for training labels `y` that stem from the true `label`."""
        size = jnp.sqrt(overlap**2 + norm**2)
        # Given t, the field s has the mean lean·t and the deviation doubt.
        lean, doubt = jnp.sign(y) * overlap / size, norm / size
        inner = rule.nested().nested() if self.noisy else rule.nested()

        def density(t: Array, share: Array) -> Density:
            # s and h are a rotation of t and an independent normal ζ.
            s, h, across = _along(t, lean) * t, share * t, -overlap / size
            moments = self._chance_moments(_along(t, label), s, doubt, inner)
            p, first, second = (_along(t, weight) * moment for moment in moments)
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

        steps = self.step_edges(doubt) / jnp.where(jnp.abs(lean) > 1e-30, lean, 1e-30)[:, None]
        rare = jnp.minimum(jnp.abs(self.offset) / (self.signal + 1e-50), 6.0)
        edges = rule.normal_edges(steps, shift=rare)
        return Law(y * intercept, jnp.abs(y) * size, y, edges, density)

    def label_moments(self) -> tuple[Array, Array, Array]:
        chance, lift = self.chance(1.0, 0.0, 1.0)
        return 2 * chance - 1, 2 * lift, 1 + self.noise**2

    def test_error(self, overlap: Array, orthogonal_norm: Array, intercept: Array) -> Array:
        labels, norm = np.array([-1.0, 1.0]), jnp.maximum(orthogonal_norm, 1e-100)
        law = self._margins(labels, labels, np.ones(2), overlap, norm, intercept, FINE)
        limit = (-law.centre / law.spread)[:, None]
        t, weights = FINE.normal_panels(
            jnp.where(law.edges < limit, law.edges, jnp.maximum(limit, law.edges[:, :1]))
        )
        return jnp.sum(weights * law.density(t, 0.0).one)

    def labels(self, field: Array, uniform: Array, normal: Array) -> tuple[Array, Array]:
        chance = prepare_link(self.link)(self.signal * field + self.offset)
        clean = jnp.where(uniform < self.flip + (1 - 2 * self.flip) * chance, 1.0, -1.0)
        return clean, clean + self.noise * normal
