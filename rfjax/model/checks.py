"""Turn what users type into clean values, or into an error that names the argument."""

import difflib
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.numerics.arrays import Array, is_traced


class Interval(NamedTuple):
    """The finite values that a number may take."""

    low: float = -np.inf
    high: float = np.inf
    closed: bool = True

    def contains(self, value: Array) -> Array:
        if self.closed:
            return (value >= self.low) & (value <= self.high) & (abs(value) < np.inf)
        return (value > self.low) & (value < self.high)

    def __str__(self) -> str:
        if self.high < np.inf:
            return f"{'' if self.closed else 'strictly '}between {self.low:g} and {self.high:g}"
        if self.low > -np.inf:
            return f"finite and {'at least' if self.closed else 'above'} {self.low:g}"
        return "finite"


FINITE = Interval()
NON_NEGATIVE = Interval(0.0)
POSITIVE = Interval(0.0, closed=False)


def brief(value: Any) -> str:
    """A value as an error message quotes it."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else text[:57] + "..."


def as_numbers(name: str, value: Any, allowed: Interval = FINITE) -> Array:
    """`value` as a float64 array that cannot change. Traced values are converted, not checked."""
    if isinstance(value, jax.core.Tracer) and value.dtype == float:
        return value
    if isinstance(value, jax.core.Tracer | list | tuple) and is_traced(value):
        return jnp.asarray(value, dtype=float)
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "iufO" or (array.dtype.kind == "O" and None in array):
            raise TypeError
        array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(
            f"{name} must be a real number or a rectangular array of them, got {brief(value)}"
        ) from None
    good = allowed.contains(array)
    if not good.all():
        index = tuple(int(i) for i in np.argwhere(~good)[0])
        place = f" at index {index[0] if len(index) == 1 else index}" if index else ""
        raise ValueError(f"{name} must be {allowed}, got {array[index]:g}{place}")
    array.flags.writeable = False
    return array


def as_count(name: str, value: Any, least: int = 1, most: float = np.inf) -> int:
    """`value` as a whole number from `least` to `most`."""
    is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    array = np.asarray(None if is_key else value)
    if array.ndim or array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be one whole number, got {brief(value)}")
    if not (np.isfinite(array) and array == np.floor(array) and array >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value}")
    if array > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value}")
    return int(array)


def as_flag(name: str, value: Any) -> bool:
    """`value` as a single truth value."""
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {brief(value)}")


@jax.tree_util.register_static
class Name(str):
    """A string that JAX treats as static."""

    __slots__ = ()


def as_name(name: str, value: Any, choices: Collection[str], otherwise: str = "") -> Name:
    """One of `choices`, in any letter case. `otherwise` says what else the argument may be."""
    allowed = ", ".join(repr(str(choice)) for choice in choices) + (otherwise and f", {otherwise}")
    if not isinstance(value, str):
        raise TypeError(f"{name} must be one of {allowed}; got {brief(value)}")
    spellings = {choice.replace("-", "_"): choice for choice in choices}
    key = value.strip().lower().replace("-", "_").replace(" ", "_")
    if key in spellings:
        return Name(spellings[key])
    close = difflib.get_close_matches(key, list(choices), n=1)
    hint = f". Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"{name} must be one of {allowed}; got {value!r}{hint}")


def common_shape(shapes: list[tuple[str, tuple[int, ...]]]) -> tuple[int, ...]:
    """The broadcast of named shapes."""
    try:
        return np.broadcast_shapes(*{shape for _, shape in shapes})
    except ValueError:
        listed = " and ".join(f"{name} has shape {shape}" for name, shape in shapes if shape)
        raise ValueError(
            f"shapes must broadcast as in NumPy, but {listed}. "
            "For a grid, give each its own axis, as in values[:, None]."
        ) from None
