"""The convex losses that `optimal_loss` searches over and returns."""

import numpy as np

from rfjax.model.checks import FINITE, NON_NEGATIVE
from rfjax.model.kernels import Kernel, Polyline
from rfjax.model.losses import Loss
from rfjax.model.part import number
from rfjax.numerics.arrays import Array, is_traced, namespace


class Piecewise(Loss):
    """A piecewise quadratic loss of the residual or of the margin, which is 0 at its least.

    Parameters
    ----------
    points, slopes : array_like, shape (..., vertices)
        The graph of the loss's derivative joins these vertices. Neither may decrease, which makes
        the loss convex. Two vertices at one point make a kink.
    tails : array_like, shape (..., 2)
        The curvature before the first vertex and after the last.
    """

    points: Array = number(FINITE, axes=1)
    slopes: Array = number(FINITE, axes=1)
    tails: Array = number(NON_NEGATIVE, axes=1)

    def __post_init__(self) -> None:
        self._check_numbers()
        sizes = tuple(x.shape[-1] for x in (self.points, self.slopes, self.tails))
        if not 2 <= sizes[0] == sizes[1] or sizes[2] != 2:
            raise ValueError(
                "points and slopes must list the same vertices, at least 2, and tails 2 "
                f"curvatures; got {sizes[0]}, {sizes[1]} and {sizes[2]} numbers"
            )
        if not is_traced(self) and not np.all(self.in_range()):
            raise ValueError(f"points and slopes must not decrease, got {self}")

    def in_range(self) -> Array:
        xp = namespace(self)
        rising = (xp.diff(self.points) >= 0) & (xp.diff(self.slopes) >= 0)
        return super().in_range() & rising.all(-1)

    def kernel(self, task: str) -> Kernel:
        xp = namespace(self)
        # The first vertex lies above the minimum by the area between the slope's graph and 0.
        down = xp.minimum(self.slopes, 0.0)
        rise = xp.diff(self.slopes)
        share = xp.where(self.slopes[..., 1:] > 0, xp.diff(down) / xp.where(rise > 0, rise, 1.0), 1)
        inner = -(xp.diff(self.points) * share * (down[..., 1:] + down[..., :-1]) / 2).sum(-1)
        ends = xp.stack([xp.maximum(self.slopes[..., 0], 0.0), down[..., -1]], -1)
        outer = ends**2 / (2 * xp.where(self.tails > 0, self.tails, xp.inf))
        return Polyline(self.points, self.slopes, self.tails, inner + outer.sum(-1))
