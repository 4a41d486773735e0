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
from rfjax.model.teachers import Density, Law, Learner, Outer, Teacher, along, gaussian_mixture
from rfjax.numerics.arrays import Array
from rfjax.numerics.quadrature import Rule, normal_cdf

CELLS = 32


class Rows(Part):
    """The data themselves, for `simulate`, with the teacher's field on each row."""

    inputs: Array = number(axes=2)
    labels: Array = number(axes=1)
    field: Array = number(axes=1)


class Cells(Part):
    """In each cell s is normal, and y = label + slope·(s − field) + noise·ε."""

    weight: Array = number(axes=1)
    field: Array = number(axes=1)
    deviation: Array = number(axes=1)
    label: Array = number(axes=1)
    slope: Array = number(axes=1)
    noise: Array = number(axes=1)


class DataTeacher(Teacher):
    """A mixture of Gaussians in (s, y). Use `from_data` to make one."""

    cells: Cells
    rows: Rows | None = None
    branches: ClassVar[int] = CELLS // 8  # eight cells' nodes stay in a CPU's nearest cache

    @classmethod
    def of(cls, rows: Rows) -> Self:
        """The teacher whose pairs (s, y) are those of `rows`."""

        def summary(cell: np.ndarray) -> tuple[float, ...]:
            s, y = rows.field[cell], rows.labels[cell]
            ds, dy = s - s.mean(), y - y.mean()
            slope = ds @ dy / (ds @ ds + 1e-24)
            share = len(cell) / len(rows.field)
            return share, s.mean(), ds.std(), y.mean(), slope, (dy - slope * ds).std()

        table = [summary(cell) for cell in _cut(*cls._layout(rows))]
        table += [(0.0, *table[0][1:])] * (CELLS - len(table))  # so that one program serves all
        return cls(Cells(*np.transpose(table)), rows)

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
    def _argument(self, overlap: Array, intercept: Array) -> tuple[Array, Array, Array]:
        """The loss's argument in each cell: its mean, its gain, and its slope in s per gain."""

    def _spread(self, slope: Array, norm: Array) -> Array:
        return jnp.sqrt((slope * self.cells.deviation) ** 2 + self.cells.noise**2 + norm**2)

    def law(self, learner: Learner, outer: Outer, rule: Rule) -> Law:
        some = self.cells.map_numbers(lambda _, x: jnp.reshape(x, (self.branches, -1))[rule.branch])
        return self.unchecked(cells=some)._law(learner, rule)

    def _law(self, learner: Learner, rule: Rule) -> Law:
        overlap, norm, intercept, _ = learner
        centre, gain, slope = self._argument(overlap, intercept)
        spread, variance = self._spread(slope, norm), self.cells.deviation**2
        columns = self.cells.weight, self.cells.field, variance, gain * slope * variance / spread

        def density(t: Array, share: Array) -> Density:
            # Within a cell s, h and t are jointly normal.
            p, mean, variance, lean = (along(t, x) for x in columns)
            s, h = mean + lean * t, share * t
            seconds = s * s + variance - lean**2, s * h - lean * share, h * h + 1 - share**2
            return Density(p, *(p * moment for moment in (s, h, *seconds)))

        return gaussian_mixture(1.0, 0.0, centre, spread, gain, rule)._replace(density=density)

    def label_moments(self) -> tuple[Array, Array, Array]:
        c = self.cells
        mean, covariance = c.weight @ c.label, c.slope * c.deviation**2
        variance = (c.label - mean) ** 2 + c.slope * covariance + c.noise**2
        return mean, c.weight @ (c.field * (c.label - mean) + covariance), c.weight @ variance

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

    def _argument(self, overlap: Array, intercept: Array) -> tuple[Array, Array, Array]:
        cells = self.cells
        return overlap * cells.field + intercept - cells.label, 1.0, overlap - cells.slope

    def test_error(self, overlap: Array, orthogonal_norm: Array, intercept: Array) -> Array:
        centre, _, slope = self._argument(overlap, intercept)
        spread = self._spread(slope, jnp.maximum(orthogonal_norm, 1e-100))
        return self.cells.weight @ (centre**2 + spread**2)


class ClassificationData(DataTeacher):
    """Labels ±1. No cell holds both."""

    task: ClassVar[str] = "classification"

    @staticmethod
    def _layout(rows: Rows) -> tuple[np.ndarray, list[np.ndarray]]:
        return rows.field[:, None], [np.flatnonzero(rows.labels == y) for y in (-1, 1)]

    def _argument(self, overlap: Array, intercept: Array) -> tuple[Array, Array, Array]:
        label = self.cells.label
        return label * (overlap * self.cells.field + intercept), label, overlap

    def test_error(self, overlap: Array, orthogonal_norm: Array, intercept: Array) -> Array:
        centre, _, slope = self._argument(overlap, intercept)
        spread = self._spread(slope, jnp.maximum(orthogonal_norm, 1e-100))
        return self.cells.weight @ normal_cdf(-centre / spread)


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
