"""`from_data`: model a data set as Gaussian features around its own pairs (s, y)."""

from typing import Any

import numpy as np

from rfjax.empirical.devices import require_memory
from rfjax.empirical.field import least_squares, logistic, principal_components
from rfjax.empirical.labels import as_data, as_signs
from rfjax.model.checks import NON_NEGATIVE, as_name, as_numbers, brief, common_shape
from rfjax.model.data import ClassificationData, RegressionData, Rows
from rfjax.model.features import Covariance
from rfjax.model.kernels import Kernel
from rfjax.model.losses import TASKS, as_loss
from rfjax.model.part import pointwise
from rfjax.model.problem import SAMPLES, Problem
from rfjax.numerics.arrays import Array, is_traced
from rfjax.numerics.programs import prepare_jax

ROWS_PER_COLUMN, LEAST_ROWS, LEAST_IN_CLASS = 2, 20, 5


def from_data(X: Any, y: Any, loss: Any, samples: Any, ridge: Any, task: str) -> Problem:
    """A problem that models a data set, so that its learning curve needs no fits.

    `predict`, `optimal_ridge` and `plot` work on the result as on any problem, with `samples` in
    place of `samples_per_dim`. `simulate(problem)` trains on real rows and tests on the others,
    which shows how far to trust the curve. There is an intercept, the ridge acts on the columns as
    they are given, and errors are on the data's own labels, in their own units.

    Parameters
    ----------
    X : array_like or DataFrame, shape (rows, columns)
        At least 20 rows, and twice as many as there are columns that vary.
    y : array_like, shape (rows,)
        Real numbers, or any two class labels with at least 5 rows of each.
    loss : str, an object from `rfjax.losses`, or a convex JAX function
        The model is fitted to suit it, so call `from_data` again for a loss of another kind.
    samples : array_like
        Numbers of training rows. For `predict` they may exceed the rows at hand.
    ridge : array_like
    task : "regression" or "classification"

    Examples
    --------
    >>> import numpy as np, rfjax as rf
    >>> X = np.random.default_rng(0).standard_normal((1000, 10))
    >>> problem = rf.from_data(X, X[:, 0] > 0, "logistic", [50, 5000], 0.01, "classification")
    >>> problem.teacher, problem.samples.tolist()
    (ClassificationData(1,000 rows × 10 columns), [50.0, 5000.0])
    """
    prepare_jax()
    task = as_name("task", task, TASKS)
    loss = as_loss(loss, task)
    if is_traced((X, y, loss)):
        raise TypeError(
            "X, y and loss cannot be traced; call from_data first, then problem.replace"
        )
    samples = as_numbers("samples", samples, SAMPLES)
    ridge = as_numbers("ridge", ridge, NON_NEGATIVE)
    common_shape([("samples", samples.shape), ("ridge", ridge.shape), ("loss", loss.shape)])
    inputs, varies = _as_inputs(X)
    labels = _as_labels(y, len(inputs), task)
    _require_rows(len(inputs), varies.sum())

    components = principal_components(inputs, varies)
    # The fit should point where the learner's will with many rows. It flatters its own rows, and
    # leaving them out errs as much the other way, so s lies halfway.
    if task == "regression":
        fit, left_out = least_squares(components, inputs, labels), 0.5
    elif np.all(_is_one_sided(loss.kernel(task))):
        fit, left_out = logistic(components, inputs, labels), 0.5
    else:
        # For least squares on real classes, which are not Gaussian, halfway is still optimistic.
        fit, left_out = least_squares(components, inputs, labels), 1.0

    kind = RegressionData if task == "regression" else ClassificationData
    columns, null = len(varies), (0, len(varies) - len(fit.power))
    features = Covariance(
        np.pad(components.eigenvalues, null), np.pad(fit.power / fit.power.sum(), null)
    )
    teacher = kind.of(Rows(inputs, labels, fit.discounted(left_out, labels)))
    return Problem(teacher, features, loss, samples / columns, ridge, fit_intercept=True)


@pointwise
def _is_one_sided(kernel: Kernel) -> Array:
    """Whether a loss, like the hinge and unlike the squared one, never objects to a margin."""
    return kernel.minimisers()[1] == np.inf


def _as_inputs(X: Any) -> tuple[np.ndarray, np.ndarray]:
    """A checked copy of `X` in the narrowest floats that hold it, and which of its columns vary."""
    shape: tuple[int, ...] = getattr(X, "shape", ())
    if len(shape) == 2:  # before any copy is made
        size = shape[0] * (14.0 * shape[1]) + 64.0 * min(shape) ** 2
        require_memory(size, f"a model of X of shape {shape}", "Use fewer rows or columns.")
    names = list(getattr(X, "columns", ()))
    try:
        array = _as_array(X)
    except ValueError:
        raise ValueError(f"X must have rows of equal length, got {brief(X)}") from None
    if array.ndim != 2 or not array.size:
        hint = "; for one column, pass X[:, None]" if array.ndim == 1 else ""
        raise ValueError(f"X must have the shape (rows, columns), got {array.shape}{hint}")
    names = names or list(range(array.shape[1]))
    if array.dtype.kind not in "biuf":
        columns = zip(names, array.T, strict=True)
        array = np.column_stack([as_data(f"column {name!r} of X", x) for name, x in columns])

    low, high = array.min(0).astype(float), array.max(0).astype(float)
    for column in np.flatnonzero(~(np.maximum(-low, high) < 1e100)):
        row = np.argmin(np.abs(array[:, column].astype(float)) < 1e100)
        raise ValueError(
            f"X must have no missing, infinite or huge values, got {array[row, column]:g} in row "
            f"{row} of column {names[column]!r}"
        )
    # Columns such as 0.1 + 0.2 against 0.3 differ by rounding alone.
    varies = high - low > 1e-14 * np.abs(high) + 1e-100
    if not varies.any():
        raise ValueError("X must have a column that varies, but all its rows are the same")
    narrowest = np.promote_types(array.dtype, np.float16) if array.itemsize < 8 else np.float64
    return _frozen(array, narrowest), varies


def _as_array(X: Any) -> np.ndarray:
    if hasattr(X, "toarray"):
        return X.toarray()
    kinds = list(X.dtypes) if hasattr(X, "columns") else []
    if kinds and all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds):
        return X.to_numpy(np.result_type(*kinds))  # where a mix would become Python objects
    array = np.asarray(X)
    # One string turns a whole list into strings, which would hide its column.
    return np.asarray(X, object) if array.dtype.kind in "US" else array


def _frozen(array: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    copy = np.array(array, dtype, order="C")
    copy.flags.writeable = False
    return copy


def _as_labels(y: Any, rows: int, task: str) -> np.ndarray:
    labels = np.asarray(y)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"y must have one label for each of the {rows} rows of X, got shape {labels.shape}"
        )
    labels = labels.ravel()
    if task == "regression":
        labels = as_data("y", labels)
        if labels.min() == labels.max():
            raise ValueError(f"y must vary, but every label is {labels[0]:g}")
        return _frozen(labels)

    # As text, missing labels can be counted too.
    text = (labels + 0 if labels.dtype.kind == "f" else labels).astype(str)
    values, first, counts = np.unique(text, return_index=True, return_counts=True)
    rarest = np.argmin(counts)
    if len(values) != 2:
        raise ValueError(
            f"y must have two classes and no missing labels for classification, got {len(values)} "
            f"values: {brief(values.tolist())}. The rarest, {values[rarest]}, first occurs in row "
            f"{first[rarest]}."
        )
    signs = as_signs(labels)[0]
    if counts[rarest] < LEAST_IN_CLASS:
        raise ValueError(
            f"y has too few rows of class {values[rarest]} to estimate a model: it needs at least "
            f"{LEAST_IN_CLASS}, and has {counts[rarest]}"
        )
    return _frozen(signs)


def _require_rows(rows: int, columns: int) -> None:
    if rows < (needed := max(ROWS_PER_COLUMN * columns, LEAST_ROWS)):
        raise ValueError(
            f"X has too few rows to estimate a model: its {columns:,} varying columns need at "
            f"least {needed:,} rows, and it has {rows:,}. Use more rows or fewer columns."
        )
