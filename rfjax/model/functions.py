"""A user's elementwise JAX function, as a pytree whose numbers batch and differentiate."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from rfjax.model.checks import FINITE, as_numbers, brief
from rfjax.model.part import Part, Slot, number
from rfjax.numerics.arrays import Array, namespace


@dataclasses.dataclass(frozen=True)
class _Program:
    """What a function computed when it was handed over.

    Comparing the text too means that a function is compiled again when a global that it reads
    has changed, as happens in notebooks.
    """

    source: Any
    text: str
    names: tuple[str, ...]
    jaxpr: Any = dataclasses.field(compare=False)
    structure: Any = dataclasses.field(compare=False)  # of the `Partial` that was traced


class Function(Part):
    """An elementwise function, with `parameters` from `Partial` and `captured` from a closure."""

    program: _Program = eqx.field(static=True)
    parameters: tuple[Array, ...]
    captured: tuple[Array, ...] = number(axes=1)

    def __call__(self, x: Array) -> Array:
        jaxpr = self.program.jaxpr
        count = len(self.captured)

        def scalar(*arguments: Array) -> Array:
            constants = [
                flat.reshape(variable.aval.shape).astype(variable.aval.dtype)
                for flat, variable in zip(arguments[:count], jaxpr.constvars, strict=True)
            ]
            return jaxpr_as_fun(ClosedJaxpr(jaxpr, constants))(*arguments[count:])[0].astype(float)

        cores = [f"(n{i})" for i in range(count)] + ["()"] * (len(self.parameters) + 1)
        vectorised = jnp.vectorize(scalar, signature=",".join(cores) + "->()")
        return vectorised(*self.captured, *self.parameters, jnp.asarray(x, float))

    def _slots(self, prefix: str) -> Iterator[Slot]:
        for name in self.program.names:
            yield Slot(f"{prefix}_{name}", 0, FINITE)
        for _ in self.captured:
            yield Slot(prefix, 1, None)

    def __reduce__(self) -> tuple:
        bound = jax.tree.unflatten(self.program.structure, self.parameters)
        return as_function, ("function", bound)

    def __repr__(self) -> str:
        return getattr(self.program.source, "__name__", type(self.program.source).__name__)


def as_function(name: str, function: Callable[..., Array]) -> Function:
    """Trace `function` on one number. `name` is the argument that it was given for."""
    if isinstance(function, Function):
        return function
    bound = (
        function if isinstance(function, jax.tree_util.Partial) else jax.tree_util.Partial(function)
    )
    # A list is one batched number, as everywhere else in a problem.
    paths, structure = jax.tree.flatten_with_path(bound, lambda x: isinstance(x, list))
    names = tuple(_parameter_name(path) for path, _ in paths)
    parameters = [
        as_numbers(f"{name} parameter {n}", x) for n, (_, x) in zip(names, paths, strict=True)
    ]

    def scalar(*arguments: Array) -> Array:
        return jnp.asarray(jax.tree.unflatten(structure, arguments[:-1])(arguments[-1]))

    try:
        traced = jax.make_jaxpr(scalar)(*[np.float64(0)] * (len(parameters) + 1))
    except Exception as error:
        raise TypeError(
            f"{name} must be a function of one number, written with jax.numpy (jnp.where in place "
            f"of `if`), but {brief(function)} raised {type(error).__name__}: "
            f"{str(error).partition(chr(10))[0]}"
        ) from error
    (output,) = traced.out_avals
    if output.shape or output.dtype.kind == "c":
        raise ValueError(f"{name} must return one real number for each input, got {output}")
    captured = tuple(namespace(x).asarray(x, float).ravel() for x in traced.consts)
    source = function.func if isinstance(function, jax.tree_util.Partial) else function
    source = source if inspect.isroutine(source) or hasattr(source, "__name__") else type(source)
    program = _Program(source, str(traced.jaxpr), names, traced.jaxpr, structure)
    return Function(program, tuple(parameters), captured)


def _parameter_name(path: tuple) -> str:
    """The keyword or position under which a parameter was bound."""
    return "_".join(jax.tree_util.keystr((key,), simple=True) for key in path[1:])
