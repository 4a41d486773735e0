"""The base of everything that holds a batch of numbers."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import numpy as np

from rfjax.model.checks import Interval, as_numbers, common_shape
from rfjax.numerics.arrays import Array, is_traced, namespace
from rfjax.numerics.batching import map_points
from rfjax.numerics.chunks import Job, Layout

T = TypeVar("T")


def number(allowed: Interval | None = None, *, axes: int = 0, **default: Any) -> Any:
    """Declare a field that batches, checked against `allowed`. Its last `axes` are its own."""
    return eqx.field(metadata={"allowed": allowed, "axes": axes}, **default)


class Slot(NamedTuple):
    """What is declared of one leaf."""

    name: str
    axes: int
    allowed: Interval | None

    def split(self, leaf: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A leaf's batch shape and its own shape."""
        shape = np.shape(leaf)
        return shape[: len(shape) - self.axes], shape[len(shape) - self.axes :]


class Part(eqx.Module):
    """An immutable pytree whose numbers broadcast to a batch, and which indexes like an array."""

    # Equinox would make each method that is called a pytree, which takes longer than most calls.
    __getattribute__ = object.__getattribute__

    def __post_init__(self) -> None:
        self._check_numbers()

    def _check_numbers(self) -> None:
        checked = False
        for field in dataclasses.fields(self):
            if (allowed := field.metadata.get("allowed")) is not None:
                value = as_numbers(field.name, getattr(self, field.name), allowed)
                if value.ndim < field.metadata["axes"]:
                    raise ValueError(f"{field.name} must be a list or an array, got {value}")
                object.__setattr__(self, field.name, value)
                checked = True
        if checked:
            _ = self.shape

    def _slots(self, prefix: str) -> Iterator[Slot]:
        """One slot for each leaf, in order. `prefix` is the name that this part goes by."""
        for field in dataclasses.fields(self):
            if field.metadata.get("static"):
                continue
            for item in jax.tree.leaves(getattr(self, field.name), lambda x: isinstance(x, Part)):
                if isinstance(item, Part):
                    yield from item._slots(prefix if field.name == "function" else field.name)
                else:
                    get = field.metadata.get
                    yield Slot(field.name, get("axes", 0), get("allowed"))

    def numbers(self) -> list[tuple[Slot, Array]]:
        """Every leaf, with what is declared of it."""
        leaves, structure = jax.tree.flatten(self)
        return list(zip(_slots_of(structure), leaves, strict=True))

    def map_numbers(self, function: Callable[[Slot, Array], Array]) -> Self:
        """A copy, unchecked, with `function(slot, leaf)` in place of every leaf."""
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, map(function, _slots_of(structure), leaves))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch."""
        return common_shape([(slot.name, slot.split(x)[0]) for slot, x in self.numbers()])

    @property
    def size(self) -> int:
        """The number of points in the batch."""
        return math.prod(self.shape)

    def in_range(self) -> Array:
        """Which points have only allowed values. Constructors cannot check traced ones."""
        good = True
        for slot, leaf in self.numbers():
            if slot.allowed is not None:
                inside = slot.allowed.contains(leaf)
                good = good & (inside.all(tuple(range(-slot.axes, 0))) if slot.axes else inside)
        return good

    def ravel(self) -> Self:
        """The same points along one axis, with every number broadcast."""
        shape = self.shape

        def flatten(slot: Slot, leaf: Array) -> Array:
            own = slot.split(leaf)[1]
            return namespace(leaf).broadcast_to(leaf, shape + own).reshape(math.prod(shape), *own)

        return self.map_numbers(flatten)

    def at_full_rank(self) -> Self:
        """The same batch, with axes of length 1 in front of each number that lacks some."""
        rank = len(self.shape)
        return self.map_numbers(
            lambda slot, x: namespace(x).reshape(
                x, (1,) * (rank + slot.axes - np.ndim(x)) + np.shape(x)
            )
        )

    def map_points(self, job: Job) -> list[Array]:
        """Compile `job` and run it on the whole batch, for an array of each of its numbers."""
        leaves, structure = jax.tree.flatten(self)
        slots = zip(_slots_of(structure), leaves, strict=True)
        shapes = [(slot.name, *slot.split(leaf)) for slot, leaf in slots]
        shape = common_shape([(name, batch) for name, batch, _ in shapes])
        return map_points(job, Layout(structure, tuple(own for *_, own in shapes)), shape, leaves)

    def __getitem__(self, index: Any) -> Self:
        shape = self.shape
        index = index if isinstance(index, tuple) else (index,)

        def pick(slot: Slot, leaf: Array) -> Array:
            batch, own = slot.split(leaf)
            if own and not batch:  # shared by every point, and maybe large
                return leaf
            full = namespace(leaf, index).broadcast_to(leaf, shape + own)
            return full[(*index, *[slice(None)] * len(own))]

        return self.map_numbers(pick)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"this {type(self).__name__} is a single point, and has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def replace(self, **changes: Any) -> Self:
        """A copy with some arguments changed, and checked."""
        fields = [field.name for field in dataclasses.fields(self) if field.init]
        for name in changes.keys() - set(fields):
            raise TypeError(f"{type(self).__name__} has no {name!r}; it has {', '.join(fields)}")
        return dataclasses.replace(self, **changes)

    def unchecked(self, **changes: Any) -> Self:
        """A copy with some fields changed, made as unflattening would make it."""
        result = object.__new__(type(self))
        vars(result).update(vars(self), **changes)
        return result

    def __repr__(self) -> str:
        def show(value: Any) -> str:
            if isinstance(value, np.ndarray | np.floating | jax.Array) and not is_traced(value):
                plain: Any = {"float_kind": "{:g}".format}
                text = np.array2string(
                    np.asarray(value), threshold=6, edgeitems=2, separator=", ", formatter=plain
                )
                return " ".join(text.split())
            return repr(value)

        fields = [field.name for field in dataclasses.fields(self) if field.init]
        return (
            f"{type(self).__name__}({', '.join(f'{f}={show(getattr(self, f))}' for f in fields)})"
        )


@lru_cache(maxsize=1024)
def _slots_of(structure: Any) -> tuple[Slot, ...]:
    return tuple(structure.unflatten([0.0] * structure.num_leaves)._slots(""))


def pointwise(function: Callable[[Any], T]) -> Callable[[Part], T]:
    """Extend a function of one point to a batch: its outputs gain the batch's axes in front.

    Concrete parts give concrete results, even inside a caller's `jit`, and recent ones are kept.
    """
    mapped = jax.jit(lambda points, size: jax.lax.map(lambda p: function(p[0]), (points, size)))

    def apply(part: Part) -> T:
        outputs = mapped(part.ravel(), np.zeros(part.size))
        return jax.tree.map(
            lambda x: namespace(x).asarray(x).reshape(part.shape + x.shape[1:]), outputs
        )

    @lru_cache(maxsize=64)
    def remembered(structure: Any, contents: tuple[tuple[tuple[int, ...], bytes], ...]) -> T:
        leaves = [np.frombuffer(data).reshape(shape) for shape, data in contents]
        with jax.core.eval_context():
            return apply(structure.unflatten(leaves))

    def extended(part: Part) -> T:
        if is_traced(part):
            return apply(part)
        leaves, structure = jax.tree.flatten(part)
        return remembered(structure, tuple((np.shape(x), np.float64(x).tobytes()) for x in leaves))

    return extended
