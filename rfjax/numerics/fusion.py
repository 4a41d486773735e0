"""Tell XLA how to group a CPU's work into kernels.

Left alone, it compiles and launches hundreds of kernels for one solver. On small arrays a single
kernel both compiles and runs several times faster.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from rfjax.numerics.arrays import Array, on_cpu

T = TypeVar("T")

# XLA hands these, reductions this long and products of two matrices to libraries, which a single
# kernel cannot call. Nor can it call LAPACK or Python, whose primitives `lax` does not list.
_LIBRARY_CALLS = ("sort", "top_k", "approx_top_k", "scatter", "fft", "conv_general")
_LONG_REDUCTION = 4096
_UNLISTED = ("add_any", "stop_gradient", "stack", "unstack", "xla_metadata_value")


def _is_inline(step: JaxprEqn) -> bool:
    name, operands = step.primitive.name, [cast(ShapedArray, x.aval) for x in step.invars]
    if name.startswith(_LIBRARY_CALLS):
        return False
    if inner := list(jaxprs_in_params(step.params)):
        return all(map(_is_self_contained, inner))
    if name == "dot_general":
        matrices = [sum(side > 1 for side in x.shape) > 1 for x in operands]
        _, (batch_axes, _) = step.params["dimension_numbers"]
        if any(matrices):
            return not all(matrices) and not batch_axes
    if name.startswith(("reduce", "cum", "dot")):
        return operands[0].size < _LONG_REDUCTION or not jnp.issubdtype(
            operands[0].dtype, jnp.floating
        )
    return hasattr(lax, f"{name}_p") or name in _UNLISTED


def _is_self_contained(jaxpr: Jaxpr) -> bool:
    return all(map(_is_inline, jaxpr.eqns))


def as_one_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Compile `function` as a single kernel, unless it needs a library, as a user's code may."""

    @jax.jit
    def compiled(*arguments: Any) -> T:
        # XLA aborts on a kernel that leaves an argument unused. An inner call uses them all.
        return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")

    def call(*arguments: Any) -> T:
        if not _is_self_contained(compiled.trace(*arguments).jaxpr.jaxpr):
            return compiled(*arguments)
        return set_xla_metadata(compiled(*arguments), xla_cpu_small_call="true", inlineable="false")

    return call


def in_turn(function: Callable[[Array, Array], Array], carried: int, rows: Array) -> Array:
    """Stack `function(row, carry)` for the first rows, which begin with 1. Padding begins with 0.

    The carry is the last `carried` numbers of the result before, and at first is NaN.
    """
    step, start = jax.jit(function), np.full(carried, np.nan)
    (width,) = step.trace(rows[0], start).out_info.shape

    @as_one_kernel
    def loop(rows: Array) -> Array:
        def advance(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            result = step(rows[i], state[1])
            table = lax.dynamic_update_index_in_dim(state[0], result, i, 0)
            return table, result[width - carried :]

        count = jnp.count_nonzero(rows[:, 0])
        return lax.fori_loop(0, count, advance, (jnp.zeros((len(rows), width)), start))[0]

    return loop(rows)


@partial(jax.jit, static_argnums=1)
def _reshape(values: T, shape: tuple[int, ...] | None) -> T:
    values = lax.optimization_barrier(values) if on_cpu() else values
    return values if shape is None else jax.tree.map(lambda x: x.reshape(shape), values)


def stored(values: T, shape: tuple[int, ...] | None = None) -> T:
    """The same `values`, reshaped if asked. This is for speed alone, so ignore it when reading.

    On a CPU, XLA repeats cheap arithmetic in every loop that uses it, however long the chain, and
    cannot vectorise across a reshape. It stops at the boundary of a call.
    """
    values = _reshape(values, shape)
    return set_xla_metadata(values, inlineable="false") if on_cpu() else values
