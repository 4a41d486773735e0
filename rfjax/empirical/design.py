"""A stack of feature matrices, whose leading rows and columns serve many fits."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.devices import per_trial
from rfjax.empirical.forms import Dual, Form, Primal
from rfjax.empirical.linear import gram, single
from rfjax.numerics.arrays import Array, power_of_two

# Matrices up to this size cost less to pad than to compile for.
_SMALL = 256
_PANELS = 4


def padded(rows: int, width: int) -> tuple[int, int]:
    """The shape in which to hold a matrix. A long side makes padding the other cost more."""
    if max(rows, width) <= _SMALL:
        return power_of_two(rows, 32), power_of_two(width, 32)
    rows, width = (n if n > _SMALL else 32 * math.ceil(n / 32) for n in (rows, width))
    return rows, width


def working_bytes(rows: int, width: int) -> float:
    """About the most memory that one fit takes: copies of its matrix, and its Newton system."""
    return 8.0 * (4.0 * rows * width + 5.0 * min(rows, 2 * width) * min(rows, width))


class View(NamedTuple):
    """A form of some rows and columns, and the way from its coefficients back to the features.

    `recover` gives the weights, the intercept and, unless the form holds the features themselves,
    the predictions.
    """

    form: Form
    recover: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray | None]]


def _corner(features: Array, width: Array, shape: tuple[int, int]) -> Array:
    """The top left corner, with zeros beyond the first `width` columns."""
    return jnp.where(jnp.arange(shape[1]) < width, features[: shape[0], : shape[1]], 0.0)


_cut = per_trial(_corner)


@per_trial
def _centre(features: Array, rows: Array) -> tuple[Array, Array]:
    present = (jnp.arange(len(features)) < rows)[:, None]
    # Shifting by a row first leaves a constant column exactly 0.
    mean = jnp.where(present, features - features[0], 0.0).sum(0) / rows
    return jnp.where(present, features - features[0] - mean, 0.0), mean + features[0]


@per_trial
def _single(matrix: Array) -> Array:
    return single(matrix)


@per_trial
def _energy(features: Array) -> Array:
    return (features * features).sum(0)


@partial(per_trial, reuse=(1,))
def _widen(
    features: Array, grams: tuple[Array, Array], start: Array, width: Array, *, block: int
) -> tuple[Array, Array]:
    """Add a block of the columns from `start` up to `width` to a Gram matrix in both precisions.

    Working in place, a panel of rows at a time, saves fresh memory, which is slow to touch.
    """
    rows, first = len(grams[0]), jnp.minimum(start, features.shape[1] - block)
    index, height = first + jnp.arange(block), math.ceil(rows / _PANELS)
    columns = lax.dynamic_slice(features, (0, first), (rows, block))
    columns = jnp.where((index >= start) & (index < width), columns, 0.0)

    def add(count: Array, grams: tuple[Array, Array]) -> tuple[Array, Array]:
        top = jnp.minimum(count * height, rows - height)
        fresh = (top + jnp.arange(height) >= count * height)[:, None]
        added = jnp.where(fresh, lax.dynamic_slice_in_dim(columns, top, height), 0.0) @ columns.T
        panel = partial(lax.dynamic_slice_in_dim, start_index=top, slice_size=height)
        place = partial(lax.dynamic_update_slice_in_dim, start_index=top, axis=0)
        total = place(grams[0], panel(grams[0]) + added)
        return total, place(grams[1], single(panel(total)))

    return lax.fori_loop(0, _PANELS, add, grams)


@per_trial
def _no_gram(width: Array, *, rows: int) -> tuple[Array, Array]:
    zeros = jnp.full((rows, rows), 0.0 * width)  # or XLA would keep them in the program
    return zeros, single(zeros)


@per_trial
def _whole_gram(features: Array, *, rows: int) -> tuple[Array, Array]:
    total = gram(features[:rows])
    return total, single(total)


@per_trial
def _from_dual(features: Array, coefficients: Array, width: Array) -> tuple[Array, Array]:
    spread = jnp.pad(coefficients, (0, len(features) - len(coefficients)))
    weights = jnp.where(jnp.arange(features.shape[1]) < width, spread @ features, 0.0)
    return weights, features @ weights


@per_trial
def _rotate(
    features: Array, rows: Array, width: Array, centred: Array, *, shape: tuple[int, int]
) -> tuple[Primal, Array, Array]:
    """The features in the basis of their singular vectors, without those that are only rounding."""
    present = (jnp.arange(shape[0]) < rows)[:, None]
    seen = jnp.where(present, _corner(features, width, shape), 0.0)
    mean = centred * seen.sum(0) / rows
    left, sizes, basis = jnp.linalg.svd(jnp.where(present, seen - mean, 0.0), full_matrices=False)
    rounding = 4 * jnp.sqrt(rows + width) * jnp.finfo(float).eps * sizes[0]
    sizes = jnp.where(sizes > rounding, sizes, 0.0)
    basis = jnp.where(jnp.arange(shape[1]) < width, basis, 0.0)
    return Primal(left * sizes, single(left * sizes), sizes**2), basis, mean


@per_trial
def _from_rotated(features: Array, basis: Array, coefficients: Array) -> tuple[Array, Array]:
    weights = jnp.pad(coefficients @ basis, (0, features.shape[1] - basis.shape[1]))
    return weights, features @ weights


class Design:
    """Matrices of shape (trials, rows, columns), of which the first `rows` rows are data.

    Ask for the `widths` in increasing order: each Gram matrix then grows out of the one before.
    """

    def __init__(
        self, features: Array, rows: int, widths: Sequence[int], fit_intercept: bool
    ) -> None:
        self.stack, self.rows, self.columns = features.shape
        self.fit_intercept = fit_intercept
        self.features, self.mean = features, np.zeros((self.stack, self.columns))
        if fit_intercept:  # which makes any shift of the columns free
            self.features, mean = _centre(features, self.each(rows))
            self.mean = np.asarray(mean)
        # Blocks of one size, the usual step between widths, make one program serve them all.
        steps = sorted(b - a for a, b in itertools.pairwise(sorted({0, *widths})))
        self.one_width = len(steps) == 1
        self._block = min(32 * math.ceil(steps[len(steps) * 3 // 4] / 32), self.columns)
        self._kept: dict[str, tuple[tuple[int, int], Any]] = {}

    def each(self, value: Array) -> np.ndarray:
        """The same numbers for every trial."""
        return np.full((self.stack, *np.shape(value)), value)

    def held_rows(self, rows: int) -> int:
        """The rows that forms hold. They halve from the most, so that few shapes compile."""
        held = self.rows
        while held >= 2 * max(rows, _SMALL):
            held = (held + 1) // 2
        return held

    def held_columns(self, width: int) -> int:
        """The columns that forms hold: a power of two, or for large ones 3/4 of it."""
        held = power_of_two(width, _SMALL)
        return min(self.columns, 3 * held // 4 if 2 * _SMALL < width <= 3 * held // 4 else held)

    @cached_property
    def _column_energy(self) -> np.ndarray:
        return np.asarray(_energy(self.features))

    def swamps_a_column(self, width: int, penalty: np.ndarray) -> np.ndarray:
        """Whether a column that outweighs the penalty is lost in the rounding of a larger one."""
        energy = self._column_energy[:, :width]
        lost = energy < 1e-26 * energy.max(1, keepdims=True)
        return (lost & (energy > 1e-8 * penalty[:, None])).any(1)

    def row_energy(self, width: int) -> np.ndarray:
        """The mean squared norm of a row."""
        return self._column_energy[:, :width].sum(1) / self.rows + 1e-300

    def blur(self, weights: np.ndarray) -> np.ndarray:
        """About the largest rounding error in a prediction."""
        return 4e-15 * np.vecdot(np.sqrt(self._column_energy / self.rows), np.abs(weights))

    def _keep(self, kind: str, key: tuple[int, int], build: Callable[[], Any]) -> Any:
        """Keep the last of each kind: a path of ridges asks for it again."""
        if kind not in self._kept or self._kept[kind][0] != key:
            self._kept[kind] = key, build()
        return self._kept[kind][1]

    def grams(self, rows: int, width: int) -> tuple[Array, Array]:
        """XXᵀ in double and single precision, valid until the next width is asked for."""
        rows = self.held_rows(rows)
        if self.one_width and width == self.columns:
            return self._keep("gram", (rows, width), lambda: _whole_gram(self.features, rows=rows))
        (held, done), total = self._kept.get("gram", ((0, 0), None))
        if held != rows or done > width:
            done, total = 0, _no_gram(self.each(width), rows=rows)
        for start in range(done, width, self._block):
            total = _widen(
                self.features, total, self.each(start), self.each(width), block=self._block
            )
        self._kept["gram"] = (rows, width), total
        return total

    def primal(self, rows: int, width: int) -> View:
        shape = self.held_rows(rows), self.held_columns(width)

        def recover(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, None]:
            weights = np.zeros((self.stack, self.columns))
            weights[:, : shape[1]] = coefficients[:, :-1]
            return weights, coefficients[:, -1], None

        def build() -> View:
            features = self.features
            if (shape[0], width) != (self.rows, self.columns):
                features = _cut(features, self.each(width), shape=shape)
            energy = self._column_energy[:, : shape[1]] * (np.arange(shape[1]) < width)
            return View(Primal(features, _single(features), energy * shape[0] / self.rows), recover)

        return self._keep("primal", (shape[0], width), build)

    def dual(self, rows: int, width: int) -> View:
        held = self.held_rows(rows)

        def recover(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            found = _from_dual(self.features, coefficients[:, :-1], self.each(width))
            weights, linear = map(np.asarray, found)
            return weights, coefficients[:, -1], linear[:, :held] + coefficients[:, -1:]

        return View(Dual(*self.grams(rows, width), self.row_energy(width)), recover)

    def rotated(self, rows: int, width: int) -> View:
        """The slowest form, but the one that no rank or conditioning can hurt."""
        shape = self.held_rows(rows), self.held_columns(width)

        def build() -> View:
            counts = (self.each(n) for n in (rows, width, self.fit_intercept))
            form, basis, mean = _rotate(self.features, *counts, shape=shape)

            def recover(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
                found = _from_rotated(self.features, basis, coefficients[:, :-1])
                weights, linear = map(np.asarray, found)
                intercept = coefficients[:, -1] - np.vecdot(
                    np.asarray(mean), weights[:, : shape[1]]
                )
                return weights, intercept, linear[:, : shape[0]] + intercept[:, None]

            return View(form, recover)

        return self._keep("rotated", (rows, width), build)
