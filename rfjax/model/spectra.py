"""The spectrum of the features' covariance, which is all that the theory sees of them.

For eigenvalues ω, and squared covariances c² of their directions with the teacher's field, the
saddle problem needs two functions of the ridge λ and the mean curvature τ:

    A(τ) = Σ c²/(λ + τω)          V(τ) = (1/m) Σ ω/(λ + τω)

A enters only through 1/A − τ, which cancels badly at a small ridge and is infinite where the
features are blind. So a spectrum gives that difference directly, times a `coupling` that
vanishes with A.
"""

import abc

import jax.numpy as jnp

from rfjax.model.part import Part, number
from rfjax.numerics.arrays import Array, namespace, power_of_two


class Spectrum(Part):
    """Methods take one point's parameters."""

    @abc.abstractmethod
    def coupling(self) -> Array:
        """A constant that is proportional to Σc²."""

    @abc.abstractmethod
    def response(self, ridge: Array, curvature: Array) -> tuple[Array, Array]:
        """coupling·(1/A − τ), and V·m/n. Valid for τ > −λ/(the largest eigenvalue)."""

    @abc.abstractmethod
    def extremes(self) -> tuple[Array, Array]:
        """The scale of the smallest non-zero eigenvalues, and the largest."""

    @abc.abstractmethod
    def rank(self) -> Array:
        """The number of independent features per input dimension."""

    @abc.abstractmethod
    def learnable(self, precision: Array) -> tuple[Array, Array]:
        """The shares of the field's variance that the best learner finds and misses.

        With p = c²/ω for each direction, it finds Σ p·xnp/(1 + xnp), where x = `precision` is the
        labels' Fisher information per input dimension.
        """

    def visible(self) -> tuple[Array, Array]:
        """The share Σc²/ω of the teacher field's variance that the features see, and the rest."""
        # The ridge only keeps linear features as wide as the input from giving 0/0.
        missed = self.response(1e-100 * self.extremes()[1], 1.0)[0]
        return self.coupling() / (self.coupling() + missed), missed / (self.coupling() + missed)


class Discrete(Spectrum):
    """Groups of `counts`·n directions, each with an eigenvalue and a share of the field's variance.

    `unseen` is what the shares lack of 1. A share at an eigenvalue of 0 is out of reach too.
    """

    eigenvalues: Array = number(axes=1)
    counts: Array = number(axes=1)
    shares: Array = number(axes=1)
    unseen: Array = number()

    def __post_init__(self) -> None:
        # Empty groups round the length up, so that most spectra share one compiled solver.
        groups = self.eigenvalues.shape[-1]
        padding = power_of_two(groups, 8) - groups
        for name in ("eigenvalues", "counts", "shares"):
            values = getattr(self, name)
            xp = namespace(values)
            zeros = xp.zeros((*values.shape[:-1], padding))
            setattr(self, name, xp.concatenate([values, zeros], -1))

    def coupling(self) -> Array:
        return self.shares @ self.eigenvalues

    def response(self, ridge: Array, curvature: Array) -> tuple[Array, Array]:
        stiffness = ridge + curvature * self.eigenvalues
        inverse = 1 / jnp.where(stiffness > 0, stiffness, 1.0)
        # The floor gives blind features a finite stiffness. Their overlap is 0 whatever it is.
        couplings = self.shares * self.eigenvalues + 1e-100 * self.eigenvalues
        missed = self.unseen + ridge * jnp.sum(self.shares * inverse)
        return (
            missed / jnp.sum(couplings / couplings.sum() * inverse),
            jnp.sum(self.counts * self.eigenvalues * inverse),
        )

    def extremes(self) -> tuple[Array, Array]:
        present = (self.eigenvalues > 0) & (self.counts > 0)
        return jnp.where(present, self.eigenvalues, jnp.inf).min(), self.eigenvalues.max()

    def rank(self) -> Array:
        return jnp.where(self.eigenvalues > 0, self.counts, 0.0).sum()

    def learnable(self, precision: Array) -> tuple[Array, Array]:
        shares = jnp.where(self.eigenvalues > 0, self.shares, 0.0)
        evidence = precision * shares
        scaled = shares / jnp.where(self.counts > 0, self.counts + evidence, 1.0)
        return scaled @ evidence, self.visible()[1] + scaled @ self.counts

    def visible(self) -> tuple[Array, Array]:
        seen = self.eigenvalues > 0
        return self.shares @ seen, self.unseen + self.shares @ ~seen


class MarchenkoPastur(Spectrum):
    """ω = linear·κ + rest, over the eigenvalues κ of FᵀF for a Gaussian F of `width` k/n."""

    linear: Array = number()
    rest: Array = number()
    width: Array = number()

    def coupling(self) -> Array:
        return self.linear

    def response(self, ridge: Array, curvature: Array) -> tuple[Array, Array]:
        u, p = ridge + curvature * self.rest, curvature * self.linear
        w = (1 - self.width) * p + u
        root = jnp.sqrt(w**2 + 4 * self.width * p * u)
        # The same root of a quadratic, in the form that does not cancel.
        stiffness = jnp.where(
            w > 0, (w + root) / (2 * self.width), 2 * p * u / jnp.where(w > 0, 1.0, root - w)
        )
        return stiffness, self.linear / (stiffness + p) + self.rest / stiffness

    def extremes(self) -> tuple[Array, Array]:
        largest = self.linear * (1 + jnp.sqrt(self.width)) ** 2 + self.rest
        return jnp.where(self.rest > 0, self.rest, self.linear), largest

    def rank(self) -> Array:
        return jnp.where(self.rest > 0, self.width, jnp.minimum(self.width, 1.0))

    def learnable(self, precision: Array) -> tuple[Array, Array]:
        # In partial fractions, what is seen but not learned is what stronger features would see.
        seen, unseen = self.visible()
        left = self.unchecked(linear=(1 + precision) * self.linear).visible()[0] / (1 + precision)
        return seen - left, unseen + left
