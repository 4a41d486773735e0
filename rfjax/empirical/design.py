"""A stack of feature matrices, whose leading rows and columns serve many fits."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.devices import per_trial
from rfjax.empirical.forms import Dual, Form, Primal, gram
from rfjax.numerics.arrays import Array

# A Gram matrix grows by this many columns at a time, so that one program serves every width.
_BLOCK = 128
# Smaller matrices than this cost less to pad than to compile for.
_SMALL = 256


def padded(size: int) -> int:
    """The size at which to hold a side of a matrix."""
    return size if size > _SMALL else max(16, 1 << (size - 1).bit_length())


def working_bytes(rows: int, width: int) -> float:
    """About the most memory that one fit takes: copies of its matrix, and its Newton system."""
    return 8.0 * (4.0 * rows * width + 5.0 * min(rows, 2 * width) * min(rows, width))


class View(NamedTuple):
    """A form of some rows and columns, and the way from its coefficients back to the features.

    `recover` gives the weights and, unless the form holds the features themselves, their
    predictions.
    """

    form: Form
    recover: Callable[[Array], tuple[Array, Array | None]]


@per_trial
def _centre(features: Array, rows: Array) -> tuple[Array, Array]:
    present = (jnp.arange(len(features)) < rows)[:, None]
    # Shifting by a row first leaves a constant column exactly 0.
    shifted = jnp.where(present, features - features[0], 0.0)
    mean = shifted.sum(0) / rows
    return jnp.where(present, shifted - mean, 0.0), mean + features[0]


def _corner(features: Array, width: Array, shape: tuple[int, int]) -> Array:
    return jnp.where(jnp.arange(shape[1]) < width, features[: shape[0], : shape[1]], 0.0)


@per_trial
def _primal(features: Array, width: Array, *, shape: tuple[int, int]) -> Primal:
    return Primal.of(_corner(features, width, shape))


@per_trial
def _widen(
    features: Array, narrower: Array | None, start: Array, width: Array, *, rows: int
) -> Dual:
    """Add the columns from `start` up to `width` to a Gram matrix."""
    block = min(_BLOCK, features.shape[1])

    def add(count: Array, total: Array) -> Array:
        low = start + count * block
        first = jnp.minimum(low, features.shape[1] - block)
        index = first + jnp.arange(block)
        columns = lax.dynamic_slice_in_dim(features, first, block, 1)[:rows]
        return total + gram(jnp.where((index >= low) & (index < width), columns, 0.0))

    narrower = jnp.zeros((rows, rows)) if narrower is None else narrower
    return Dual.of(lax.fori_loop(0, -((start - width) // block), add, narrower))


@per_trial
def _from_dual(features: Array, coefficients: Array, width: Array) -> tuple[Array, Array]:
    rows = len(coefficients) - 1
    spread = jnp.zeros(len(features)).at[:rows].set(coefficients[:-1])
    weights = jnp.where(jnp.arange(features.shape[1]) < width, spread @ features, 0.0)
    return weights, (features @ weights)[:rows] + coefficients[-1]


@per_trial
def _rotate(
    features: Array, rows: Array, width: Array, centred: Array, *, shape: tuple[int, int]
) -> tuple[Primal, Array, Array]:
    """The features in the basis of their singular vectors, without those that are only rounding."""
    present = (jnp.arange(shape[0]) < rows)[:, None]
    corner = jnp.where(present, _corner(features, width, shape), 0.0)
    mean = centred * corner.sum(0) / rows
    left, sizes, basis = jnp.linalg.svd(jnp.where(present, corner - mean, 0.0), full_matrices=False)
    sizes = jnp.where(
        sizes > 4 * jnp.sqrt(rows + width) * jnp.finfo(float).eps * sizes[0], sizes, 0.0
    )
    basis = jnp.where(jnp.arange(shape[1]) < width, basis, 0.0)
    return Primal.of(left * sizes), basis, mean


@per_trial
def _from_rotated(features: Array, basis: Array, coefficients: Array) -> tuple[Array, Array]:
    weights = jnp.zeros(features.shape[1]).at[: basis.shape[1]].set(coefficients[:-1] @ basis)
    return weights, features @ weights


@per_trial
def _row_energy(features: Array) -> Array:
    return jnp.cumsum((features**2).mean(0))


class Design:
    """Matrices of shape (trials, rows, columns), of which the first `rows` rows are data.

    Ask for widths in increasing order: each Gram matrix then grows out of the one before.
    """

    def __init__(self, features: Array, rows: int, fit_intercept: bool) -> None:
        self.stack, self.rows, self.columns = features.shape
        self.fit_intercept = fit_intercept
        self.features, self.mean = features, np.zeros((self.stack, self.columns))
        if fit_intercept:  # which makes any shift of the columns free
            self.features, mean = _centre(features, self._each(rows))
            self.mean = np.asarray(mean)
        self._views: dict[str, tuple[tuple[int, ...], View]] = {}
        self._energy: np.ndarray | None = None

    def _each(self, value: int) -> np.ndarray:
        return np.full(self.stack, value)

    def held_rows(self, rows: int) -> int:
        """The rows that forms hold. Like the columns they halve, so that few shapes compile."""
        held = self.rows
        while held >= 2 * max(rows, _SMALL):
            held = (held + 1) // 2
        return held

    def held_columns(self, width: int) -> int:
        return min(self.columns, max(_SMALL // 2, 1 << (width - 1).bit_length()))

    def row_energy(self, width: int) -> np.ndarray:
        """The mean squared norm of a row."""
        if self._energy is None:
            self._energy = np.asarray(_row_energy(self.features))
        return self._energy[:, width - 1] + 1e-300

    def _kept(self, kind: str, key: tuple[int, ...], build: Callable[[], View]) -> View:
        if kind not in self._views or self._views[kind][0] != key:
            self._views[kind] = key, build()
        return self._views[kind][1]

    def primal(self, rows: int, width: int) -> View:
        shape = self.held_rows(rows), self.held_columns(width)

        def recover(coefficients: Array) -> tuple[Array, None]:
            weights = np.zeros((self.stack, self.columns + 1))
            weights[:, : shape[1]], weights[:, -1] = coefficients[:, :-1], coefficients[:, -1]
            return weights, None

        def build() -> View:
            return View(_primal(self.features, self._each(width), shape=shape), recover)

        return self._kept("primal", (shape[0], width), build)

    def dual(self, rows: int, width: int) -> View:
        rows = self.held_rows(rows)

        def recover(coefficients: Array) -> tuple[Array, Array]:
            weights, prediction = _from_dual(self.features, coefficients, self._each(width))
            return np.column_stack([weights, coefficients[:, -1]]), prediction

        def build() -> View:
            (held, start), view = self._views.get("dual", ((0, 0), None))
            narrower, start = (
                (view.form[0], start) if view and held == rows and start < width else (None, 0)
            )
            form = _widen(self.features, narrower, self._each(start), self._each(width), rows=rows)
            return View(form, recover)

        return self._kept("dual", (rows, width), build)

    def rotated(self, rows: int, width: int) -> View:
        """The slowest form, but the one that no rank or conditioning can hurt."""
        shape = self.held_rows(rows), self.held_columns(width)

        def build() -> View:
            counts = (self._each(n) for n in (rows, width, self.fit_intercept))
            form, basis, mean = _rotate(self.features, *counts, shape=shape)

            def recover(coefficients: Array) -> tuple[Array, Array]:
                weights, prediction = map(
                    np.asarray, _from_rotated(self.features, basis, coefficients)
                )
                intercept = coefficients[:, -1] - np.vecdot(
                    np.asarray(mean), weights[:, : shape[1]]
                )
                return np.column_stack([weights, intercept]), prediction[:, : shape[0]] + intercept[
                    :, None
                ]

            return View(form, recover)

        return self._kept("rotated", (rows, width), build)
