"""Turn a user's matrices and labels into clean numbers."""

from typing import Any

import jax
import numpy as np

from rfjax.model.checks import brief
from rfjax.numerics.arrays import Array

# Squares of sums of squares of the data must neither overflow nor underflow.
_SIZES = 1e-60, 1e60


def _of_usable_size(array: Array) -> bool:
    largest = np.maximum(array.max(initial=0.0), -array.min(initial=0.0))
    return bool(largest == 0 or _SIZES[0] <= largest <= _SIZES[1])


def as_data(name: str, value: Any, keep_on_device: bool = False) -> Array:
    """`value` as finite float64 numbers, without a copy where it is those already."""
    on_device = keep_on_device and isinstance(value, jax.Array) and value.dtype.kind != "c"
    if on_device and _of_usable_size(value := value.astype(float)):
        return value
    if np.ma.is_masked(value):
        raise ValueError(f"{name} must have no masked entries: drop or fill them")
    if hasattr(value, "toarray"):
        value = value.toarray()
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biufO" or (array.dtype.kind == "O" and _has_text(array)):
            raise TypeError
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a rectangular array of real numbers, {_culprit(value)}"
        ) from None
    if _of_usable_size(array):
        return array
    if not np.isfinite(array).all():
        index = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        place = f"index {index[0] if len(index) == 1 else index}"
        if hasattr(value, "columns"):
            place = f"row {index[0]} of column {value.columns[index[1]]!r}"
        raise ValueError(f"{name} must be finite, got {array[index]:g} at {place}")
    raise ValueError(
        f"{name} must have its largest magnitude between {_SIZES[0]:g} and {_SIZES[1]:g}, got "
        f"{np.abs(array).max():g}; rescale it"
    )


def _has_text(array: np.ndarray) -> bool:
    return any(isinstance(item, str) for item in array.flat)


def _culprit(value: Any) -> str:
    for column in getattr(value, "columns", ()):
        try:
            as_data("", value[column].to_numpy())
        except TypeError:
            return f"but column {column!r} holds text or missing values"
        except ValueError:
            continue
    return f"got {brief(value)}"


def as_signs(y: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Class labels as ±1, with the two classes in the order (−1, +1) if there are two.

    The later class in sorted order is +1, as in scikit-learn. Real numbers of more than two
    values and of both signs are noisy labels, and stay as they are.
    """
    array = np.asarray(y)
    if array.dtype.kind in "US" or (array.dtype.kind == "O" and _has_text(array)):
        for index, item in enumerate(array.flat):
            if not isinstance(item, str | bytes):
                raise ValueError(f"y must have no missing labels, got {item!r} at index {index}")
        classes = np.unique(array)
    else:
        numbers = as_data("y", y)
        classes = np.unique(array)
        if len(classes) < 2:
            return np.where(numbers > 0, 1.0, -1.0), None
        if len(classes) > 2 and classes[0] < 0 < classes[-1] and np.any(numbers % 1):
            return numbers, None
    if len(classes) != 2:
        raise ValueError(
            f"y must have two classes for classification, got {len(classes)}: "
            f"{brief(classes.tolist())}"
        )
    return np.where(array == classes[1], 1.0, -1.0), classes
