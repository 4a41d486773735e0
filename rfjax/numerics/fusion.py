"""Tell XLA how to group a CPU's work into kernels.

Left alone, it compiles and launches hundreds of kernels for one solver. On small arrays a single
kernel both compiles and runs several times faster.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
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
    if inner := list(jaxprs_in_params(step.params)):
        return step.primitive.name[:7] != "scatter" and all(map(_is_self_contained, inner))
    name = step.primitive.name
    if name == "dot_general":
        fewer, more = sorted(sum(side > 1 for side in x.aval.shape) for x in step.invars)  # type: ignore[attr-defined]
        if more > 1:
            return fewer < 2 and not step.params["dimension_numbers"][1][0]
    if name.startswith(("reduce", "cum", "dot")):
        operand: Array = step.invars[0].aval
        return operand.size < _LONG_REDUCTION or not jnp.issubdtype(operand.dtype, jnp.floating)
    return (hasattr(lax, f"{name}_p") or name in _UNLISTED) and not name.startswith(_LIBRARY_CALLS)


def _is_self_contained(jaxpr: Jaxpr) -> bool:
    return all(map(_is_inline, jaxpr.eqns))


def in_turn(function: Callable[[Array, Array], Array], carried: int, rows: Array) -> Array:
    """Stack `function(row, carry)` for the first rows, which begin with 1. Padding begins with 0.

    The carry is the last `carried` numbers of the result before, and at first is NaN. The loop is
    one kernel, unless `function` needs a library, as a user's may.
    """
    step, start = jax.jit(function), jnp.full(carried, jnp.nan)
    traced = step.trace(rows[0], start)
    (width,) = traced.out_info.shape

    def advance(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        result = step(rows[i], state[1])
        return lax.dynamic_update_index_in_dim(state[0], result, i, 0), result[width - carried :]

    @jax.jit
    def loop() -> Array:
        count = jnp.count_nonzero(rows[:, 0])
        return lax.fori_loop(0, count, advance, (jnp.zeros((len(rows), width)), start))[0]

    if not _is_self_contained(traced.jaxpr.jaxpr):
        return loop()
    return set_xla_metadata(loop(), xla_cpu_small_call="true", inlineable="false")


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
