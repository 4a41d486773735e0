"""Teachers made of a data set's own pairs (s, y).

The pairs are cut into a few cells, and each cell stands in as a Gaussian with its own mean and
covariance. That keeps every first and second moment, costs the same for any number of rows, and,
unlike point masses, leaves the equations smooth where the learner has little variance of its own.
"""

import abc
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np

from rfjax.model.part import Part, number
from rfjax.model.teachers import Bends, Density, Law, Teacher, gaussian_mixture
from rfjax.numerics.arrays import Array
from rfjax.numerics.quadrature import Rule, normal_cdf

CELLS = 32


class Rows(Part):
    """The data themselves, for `simulate`, with the teacher's field on each row."""

    inputs: Array = number(axes=2)
    labels: Array = number(axes=1)
    field: Array = number(axes=1)


class DataTeacher(Teacher):
    """A mixture of Gaussians in (s, y). Use `from_data` to make one."""

    weights: Array = number(axes=1)
    means: Array = number(axes=2)
    covariances: Array = number(axes=3)
    rows: Rows | None = None

    @classmethod
    def of(cls, rows: Rows) -> Self:
        """The teacher whose pairs (s, y) are those of `rows`."""
        pairs = np.column_stack([rows.field, rows.labels])
        weights, means, covariances = np.zeros(CELLS), np.zeros((CELLS, 2)), np.zeros((CELLS, 2, 2))
        means[:, 1] = rows.labels[0]  # a cell that is left over has no weight, but a real label
        for i, cell in enumerate(_cut(*cls._layout(rows))):
            weights[i], means[i] = len(cell) / len(pairs), pairs[cell].mean(0)
            covariances[i] = np.cov(pairs[cell].T, bias=True)
        return cls(weights, means, covariances, rows)

    @staticmethod
    @abc.abstractmethod
    def _layout(rows: Rows) -> tuple[np.ndarray, list[np.ndarray]]:
        """The coordinates in which cells should be small, and the cells to start from."""

    def prepared(self) -> Self:
        return self.unchecked(rows=None)

    @property
    def dim(self) -> int | None:
        return None if self.rows is None else np.shape(self.rows.inputs)[-1]

    @property
    def cost(self) -> int:
        return CELLS // 2

    @abc.abstractmethod
    def _argument(self, overlap: Array, norm: Array, intercept: Array) -> tuple[Array, ...]:
        """In each cell, the mean and deviation of the loss's argument, its gain, and Cov(s, ·)."""

    def law(self, overlap: Array, norm: Array, intercept: Array, bends: Bends, rule: Rule) -> Law:
        centre, spread, gain, covariance = self._argument(overlap, norm, intercept)
        cells = self.weights, self.means[:, 0], self.covariances[:, 0, 0], covariance / spread

        def density(t: Array, share: Array) -> Density:
            # Within a cell s, h and t are jointly normal.
            p, mean, variance, lean = (x.reshape(-1, *[1] * (t.ndim - 1)) for x in cells)
            s, h = mean + lean * t, share * t
            seconds = s * s + variance - lean**2, s * h - lean * share, h * h + 1 - share**2
            return Density(p, *(p * moment for moment in (s, h, *seconds)))

        return gaussian_mixture(1.0, 0.0, centre, spread, gain, rule)._replace(density=density)

    def label_moments(self) -> tuple[Array, Array, Array]:
        (s, y), (_, sy, yy) = self.means.T, self.covariances.reshape(-1, 4).T[1:]
        return self.weights @ y, self.weights @ (s * y + sy), self.weights @ (y * y + yy)

    def __repr__(self) -> str:
        shape = () if self.rows is None else np.shape(self.rows.inputs)[-2:]
        size = f"{shape[0]:,} rows × {shape[1]:,} columns" if len(shape) == 2 else ""
        return f"{type(self).__name__}({size})"


class RegressionData(DataTeacher):
    """Real labels. The test error is on the labels themselves, so it includes their noise."""

    task: ClassVar[str] = "regression"

    @staticmethod
    def _layout(rows: Rows) -> tuple[np.ndarray, list[np.ndarray]]:
        # A loss sees the residual, so cells must resolve it even where it is far smaller than y.
        field, labels = rows.field - rows.field.mean(), rows.labels - rows.labels.mean()
        residual = labels - field * (field @ labels) / (field @ field + 1e-300)
        places = np.column_stack([field, 2 * residual / (residual.std() + 1e-300)])
        return places, [np.arange(len(places))]

    def _argument(self, overlap: Array, norm: Array, intercept: Array) -> tuple[Array, ...]:
        direction = jnp.stack([overlap, -1.0])
        covariance = self.covariances @ direction
        spread = jnp.sqrt(jnp.maximum(covariance @ direction, 0.0) + norm**2)
        return self.means @ direction + intercept, spread, 1.0, covariance[:, 0]

    def test_error(self, overlap: Array, orthogonal_norm: Array, intercept: Array) -> Array:
        norm = jnp.maximum(orthogonal_norm, 1e-100)
        centre, spread, *_ = self._argument(overlap, norm, intercept)
        return self.weights @ (centre**2 + spread**2)


class ClassificationData(DataTeacher):
    """Labels ±1. No cell holds both."""

    task: ClassVar[str] = "classification"

    @staticmethod
    def _layout(rows: Rows) -> tuple[np.ndarray, list[np.ndarray]]:
        return rows.field[:, None], [np.flatnonzero(rows.labels == y) for y in (-1, 1)]

    def _argument(self, overlap: Array, norm: Array, intercept: Array) -> tuple[Array, ...]:
        (s, y), variance = self.means.T, self.covariances[:, 0, 0]
        spread = jnp.sqrt(overlap**2 * variance + norm**2)
        return y * (overlap * s + intercept), spread, y, y * overlap * variance

    def test_error(self, overlap: Array, orthogonal_norm: Array, intercept: Array) -> Array:
        norm = jnp.maximum(orthogonal_norm, 1e-100)
        centre, spread, *_ = self._argument(overlap, norm, intercept)
        return self.weights @ normal_cdf(-centre / spread)


def _cut(places: np.ndarray, cells: list[np.ndarray]) -> list[np.ndarray]:
    """Up to `CELLS` sets of rows, by halving the most scattered along its widest coordinate."""

    def scatter(cell: np.ndarray) -> np.ndarray:
        return len(cell) * places[cell].var(0)

    scatters = [scatter(cell) for cell in cells]
    while len(cells) < CELLS:
        widest, axis = np.unravel_index(np.argmax(scatters), np.shape(scatters))
        values = places[cells[widest], axis]
        low = values <= values.mean()
        if low.all() or not low.any():
            break
        halves = [cells[widest][low], cells[widest][~low]]
        cells[widest : widest + 1], scatters[widest : widest + 1] = halves, map(scatter, halves)
    return cells
