"""What a simulation asks of the source of its data."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from rfjax.model.problem import Problem
from rfjax.numerics.arrays import Array


class Test(NamedTuple):
    """How fits do on fresh data. Each array has the shape (trials, points)."""

    test_error: Array
    overlap: Array
    orthogonal_norm: Array
    intercept: Array

    @classmethod
    def from_means(cls, means: np.ndarray, level: np.ndarray) -> "Test":
        """From the means of the error, s, p, s², sp and p², for the prediction `level` + p."""
        error, s, p, ss, sp, pp = means
        spread, covariance = ss - s * s, sp - s * p
        overlap = covariance / np.where(spread > 1e-12, spread, np.inf)  # one row has no slope
        variance = np.maximum(pp - p * p - overlap * covariance, 0.0)
        return cls(error, overlap, np.sqrt(variance), level + p - overlap * s)


class Draw(Protocol):
    """The data of a stack of trials. A point trains on the first rows and columns of `features`."""

    features: Array

    def labels(self, point: Problem, rows: int) -> np.ndarray:
        """The training labels, of shape (trials, rows). Class labels are signed."""

    def test(self, points: Sequence[Problem], weights: np.ndarray, intercepts: np.ndarray) -> Test:
        """Test `weights` (trials, points, columns), which are 0 beyond each point's width."""


class Source(Protocol):
    """Data for single points. They must depend only on the trial and on the point's own values."""

    def size(self, point: Problem) -> tuple[int, int]:
        """The numbers of training rows and of features."""

    def family(self, point: Problem) -> Hashable:
        """A value that is equal for points that can share a `Draw`."""

    def extra_bytes(self, shape: tuple[int, int]) -> float:
        """The memory that one trial takes, besides its training matrix of this shape."""

    def draw(self, widest: Problem, trials: Sequence[int], shape: tuple[int, int]) -> Draw:
        """Data for the family of `widest`, padded with any finite numbers to (trials, *shape)."""


def fingerprint(tree: Any) -> Hashable:
    """A value that is equal for trees of one structure that hold the same numbers."""
    return tuple(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
