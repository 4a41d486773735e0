"""Features: what the learner sees of an input. To add a kind, subclass `Features` here."""

import abc
from typing import Any, NamedTuple

import numpy as np

from rfjax.model.activations import Moments, as_activation, hermite_split
from rfjax.model.checks import NON_NEGATIVE, POSITIVE, Interval, as_name, as_numbers
from rfjax.model.part import Part, number
from rfjax.model.spectra import Discrete, MarchenkoPastur, Spectrum
from rfjax.numerics.arrays import Array, is_traced, namespace, zero_where


class FeatureMap(NamedTuple):
    """Features of a finite size: x = activation(mixing·a) + mean + noise·z.

    The input `a` and `z` are standard normal, and a `mixing` with one axis is diagonal. The
    teacher's field is direction·a, plus an unseen part that brings its variance to 1. Without an
    `activation` the features are Gaussian.
    """

    mixing: Array
    direction: Array
    activation: Any = None
    mean: Array = 0.0
    noise: Array = 0.0


class Features(Part):
    """A kind of features."""

    @abc.abstractmethod
    def spectrum(self) -> Spectrum:
        """What the theory needs of the features' covariance, for the whole batch."""

    def has_mean(self) -> Array:
        """Whether the features have a mean, which in the limit acts as a free intercept."""
        return np.False_

    def width(self, dim: int) -> int:
        """How many features there are for inputs of dimension `dim`, at one point."""
        return dim

    def draw(self, dim: int, random: np.random.Generator, gaussian: bool) -> FeatureMap:
        """One point's features at a finite size, or with `gaussian` their Gaussian equivalent."""
        raise TypeError(f"features must define draw() to be simulated, and {self} does not")

    def family(self) -> "Features":
        """A value that is equal for features whose draws are the first rows of one `mixing`."""
        return self


class Isotropic(Features):
    """The input itself, x = a: the plain linear model."""

    def spectrum(self) -> Spectrum:
        one = np.ones(1)
        return Discrete(eigenvalues=one, counts=one, shares=one, unseen=np.zeros(()))

    def draw(self, dim: int, random: np.random.Generator, gaussian: bool) -> FeatureMap:
        return FeatureMap(np.ones(dim), _any_direction(dim))


class Covariance(Features):
    """Gaussian features with any covariance. The input dimension is their number.

    Parameters
    ----------
    eigenvalues : array_like, shape (..., groups)
        The directions fall into equal groups, one for each eigenvalue.
    alignment : array_like, shape (..., groups)
        The share of the teacher field's variance in each group. The features cannot see what the
        sum lacks of 1.
    """

    eigenvalues: Array = number(NON_NEGATIVE, axes=1)
    alignment: Array = number(Interval(0.0, 1.0 + 1e-6), axes=1)

    def __post_init__(self) -> None:
        self._check_numbers()
        groups = self.eigenvalues.shape[-1], self.alignment.shape[-1]
        if groups[0] != groups[1] or groups[0] == 0:
            raise ValueError(
                "eigenvalues and alignment must have one entry for each group, and at least one; "
                f"got {groups[0]} and {groups[1]}"
            )
        if not is_traced(self) and not np.all(self.in_range()):
            if not np.all(self.eigenvalues.max(-1) > 0):
                raise ValueError("eigenvalues must include one above 0, got only zeros")
            raise ValueError(
                f"alignment must sum to at most 1, got {self.alignment.sum(-1).max():g}"
            )

    def in_range(self) -> Array:
        # The slack admits shares that were normalised in single precision.
        fits = self.alignment.sum(-1) <= 1 + 1e-6
        return super().in_range() & fits & (self.eigenvalues.max(-1) > 0)

    def spectrum(self) -> Spectrum:
        groups, unseen = self.eigenvalues.shape[-1], 1 - self.alignment.sum(-1)
        counts, unseen = np.full(groups, 1 / groups), zero_where(unseen < 1e-12, unseen)
        return Discrete(self.eigenvalues, counts, self.alignment, unseen)

    def draw(self, dim: int, random: np.random.Generator, gaussian: bool) -> FeatureMap:
        groups = len(self.eigenvalues)
        if dim < groups:
            raise ValueError(f"dim must be at least the number of eigenvalues, {groups}, got {dim}")
        group = np.arange(dim) * groups // dim
        shares = self.alignment / max(self.alignment.sum(), 1.0) / np.bincount(group)
        return FeatureMap(np.sqrt(self.eigenvalues[group]), np.sqrt(shares[group]))


class RandomFeatures(Features):
    """x = activation(Fᵀa), for a random n × k matrix F whose columns have unit norm.

    Parameters
    ----------
    activation : str, callable or Moments
    features_per_dim : array_like
        k/n.
    ensemble : "gaussian", "orthogonal" or array_like, shape (..., count)
        An array holds equally likely non-zero eigenvalues of FᵀF, up to a common factor.
    """

    activation: Any
    features_per_dim: Array = number(POSITIVE)
    ensemble: Any = number(axes=1, default="gaussian")

    def __post_init__(self) -> None:
        if not isinstance(self.activation, Moments):
            self.activation = as_activation("activation", self.activation)
        if isinstance(self.ensemble, str):
            otherwise = "or an array of eigenvalues"
            self.ensemble = as_name(
                "ensemble", self.ensemble, ("gaussian", "orthogonal"), otherwise
            )
        else:
            self.ensemble = as_numbers("ensemble", self.ensemble, POSITIVE)
            if not self.ensemble.ndim or not self.ensemble.shape[-1]:
                raise ValueError(f"ensemble must list at least one eigenvalue, got {self.ensemble}")
        self._check_numbers()
        if not isinstance(self.activation, str) and not is_traced(self.activation):
            _, mu1, rest = hermite_split(self.activation)
            if not np.all(POSITIVE.contains(mu1**2 + rest)):
                raise ValueError(
                    "activation must have a finite variance above 0 on a standard normal input, "
                    f"and {self.activation} does not"
                )

    def in_range(self) -> Array:
        listed = isinstance(self.ensemble, str) or POSITIVE.contains(self.ensemble).all(-1)
        return super().in_range() & listed

    def has_mean(self) -> Array:
        return hermite_split(self.activation)[0] != 0

    def spectrum(self) -> Spectrum:
        _, mu1, rest = hermite_split(self.activation)
        if isinstance(self.ensemble, str) and self.ensemble == "gaussian":
            return MarchenkoPastur(mu1**2, rest, self.features_per_dim)
        relative = np.ones(1) if isinstance(self.ensemble, str) else self.ensemble
        xp, count = namespace(self), relative.shape[-1]
        width, linear, rest = (
            xp.asarray(x)[..., None] for x in (self.features_per_dim, mu1**2, rest)
        )
        rank = xp.where(width < 1, width, 1.0)
        # The spectrum of FᵀF: its non-zero eigenvalues, then its null space.
        null = np.arange(count + 1) == count
        relative = xp.concatenate(
            [relative / relative.mean(-1, keepdims=True), 0 * relative[..., :1]], -1
        )
        signal = linear * relative * width / rank
        eigenvalues = signal + rest
        counts = xp.where(null, width - rank, rank / count)
        safe = xp.where(null, 1.0, eigenvalues)
        unseen = 1 - rank[..., 0] + xp.where(null, 0.0, counts * rest / safe).sum(-1)
        return Discrete(eigenvalues, counts, counts * signal / safe, unseen)

    def width(self, dim: int) -> int:
        return round(float(self.features_per_dim) * dim)

    def family(self) -> Features:
        independent = isinstance(self.ensemble, str) and self.ensemble == "gaussian"
        return self.unchecked(features_per_dim=0.0) if independent else self

    def draw(self, dim: int, random: np.random.Generator, gaussian: bool) -> FeatureMap:
        width, direction = self.width(dim), _any_direction(dim)
        mixing = random.standard_normal((width, dim)) / np.sqrt(dim)
        if not isinstance(self.ensemble, str):
            rank = min(width, dim)
            quantiles = ((np.arange(rank) + 0.5) * len(self.ensemble) / rank).astype(int)
            eigenvalues = np.sort(self.ensemble)[quantiles]
            left = _orthonormal(mixing[:, :rank]) * np.sqrt(eigenvalues * width / eigenvalues.sum())
            mixing = left @ _orthonormal(random.standard_normal((dim, rank))).T
        elif self.ensemble == "orthogonal" and width > dim:
            mixing = _orthonormal(mixing) * np.sqrt(width / dim)
        elif self.ensemble == "orthogonal":
            mixing = _orthonormal(mixing.T).T
        if isinstance(self.activation, str) and self.activation == "identity":
            return FeatureMap(mixing, direction)
        if gaussian:
            mu0, mu1, rest = hermite_split(self.activation)
            return FeatureMap(mu1 * mixing, direction, mean=mu0, noise=np.sqrt(rest))
        if isinstance(self.activation, Moments):
            raise ValueError(
                "formulation must be 'gaussian' where the activation is given by its Moments, "
                "since there is no function to apply; got 'features'"
            )
        return FeatureMap(mixing, direction, self.activation)


def _any_direction(dim: int) -> np.ndarray:
    """A teacher's direction, for features to which all directions are alike."""
    return np.full(dim, dim**-0.5)


def _orthonormal(normal: np.ndarray) -> np.ndarray:
    """Uniformly random orthonormal columns, from a tall Gaussian matrix."""
    basis, triangle = np.linalg.qr(normal)
    return basis * np.sign(np.diag(triangle))
