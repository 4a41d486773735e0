"""What every teacher supplies, for labels that arise from a standard normal field `s`.

To the theory, a teacher is the `Law` of the loss's argument on a fresh sample, when the prediction
is overlap·s + orthogonal_norm·h + intercept and `h` is standard normal.
"""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from rfjax.model.part import Part
from rfjax.numerics.arrays import Array
from rfjax.numerics.quadrature import Rule, sort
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


class Learner(NamedTuple):
    """The prediction is overlap·s + norm·h + intercept, and the envelope has this `step`."""

    overlap: Array
    norm: Array  # above 0
    intercept: Array
    step: Array


# Maps steps to the arguments (on a new last axis) at which the envelope is not smooth.
Bends = Callable[[Array], Array]
# Nodes and weights of a standard normal variable, within one panel.
Outer = tuple[Array, Array] | None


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

    def outer_edges(self, learner: Learner, bends: Bends, rule: Rule) -> Array | None:
        """If the law is a mixture over a standard normal variable, where its panels should end."""
        return None

    @abc.abstractmethod
    def law(self, learner: Learner, outer: Outer, rule: Rule) -> Law:
        """The law of the loss's argument on a training sample, or its share at `outer`."""

    @abc.abstractmethod
    def label_moments(self) -> tuple[Array, Array, Array]:
        """A training label's mean, its covariance with s, and its variance."""

    @abc.abstractmethod
    def test_error(self, overlap: Array, orthogonal_norm: Array, intercept: Array) -> Array:
        """The test error of a Gaussian prediction."""

    def labels(self, field: Array, uniform: Array, normal: Array) -> tuple[Array, Array]:
        """Test and training labels, from the field `s` and two independent draws."""
        raise TypeError(f"teacher must be able to draw labels, and {type(self).__name__} cannot")

    def error(self, label: Array, prediction: Array) -> Array:
        """The squared residual, or 1 for a wrong sign. A predicted class of 0 is a guess."""
        if self.task == "regression":
            return (prediction - label) ** 2
        return (label * prediction < 0) + 0.5 * (prediction == 0)

    def read(self, prediction: Array) -> Array:
        """What a prediction is turned into before it meets a test label."""
        return prediction


FINE = Rule(12, pieces=1)
_SCAN = np.linspace(-7.0, 7.0, 113)
_FELT = 6.2  # spreads: the distance at which a bend stops mattering


def with_sharp_places(gaps: Callable[[Array], Array], known: Array, count: int) -> Array:
    """The `known` panel edges of an outer normal variable, and more round where a bend is crossed.

    `gaps` gives the distance from a component's centre to each bend, in spreads. A narrow
    component leaves the bend almost unsmoothed, which no fixed rule could resolve.
    """

    def levels(x: Array) -> Array:
        return (gaps(x)[..., None] + np.array([-_FELT, 0.0, _FELT])).reshape(len(x), -1)

    scan = sort(jnp.append(_SCAN, jnp.clip(known, -7.0, 7.0)))
    return jnp.append(known, crossings(levels, scan, count))


def gaussian_mixture(
    weight: Array, field: Array, centre: Array, spread: Array, gain: Array, rule: Rule
) -> Law:
    """The law whose components are plain Gaussians, each at one value `field` of s."""
    weight, field, centre, spread, gain = jnp.broadcast_arrays(weight, field, centre, spread, gain)

    def density(t: Array, share: Array) -> Density:
        p, s, h = along(t, weight), along(t, field), share * t
        return Density(p, p * s, p * h, p * s**2, p * s * h, p * (h**2 + 1 - share**2))

    edges = rule.normal_edges()
    return Law(centre, spread, gain, jnp.broadcast_to(edges, weight.shape + edges.shape), density)


def along(t: Array, per_component: Array) -> Array:
    """One value for each component, shaped to broadcast against `t`."""
    return per_component.reshape(-1, *[1] * (t.ndim - 1))
