"""Compile a whole loop for a CPU as one kernel.

XLA otherwise compiles and launches each group of operations apart. For a solver of small arrays,
one kernel compiles three times faster and runs three times faster.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from rfjax.numerics.arrays import Array

# XLA hands these, reductions this long and products of matrices to libraries, which one kernel
# cannot call. Nor can it call LAPACK or Python, whose primitives are not in `lax`.
_LIBRARY_CALLS = ("sort", "top_k", "approx_top_k", "scatter", "fft", "conv_general")
LONG_REDUCTION = 4096


def _is_inline(step: JaxprEqn) -> bool:
    name, shapes = step.primitive.name, [getattr(x.aval, "shape", ()) for x in step.invars]
    if inner := list(jaxprs_in_params(step.params)):
        return all(map(_is_self_contained, inner))
    if name == "dot_general":
        fewer, more = sorted(sum(side > 1 for side in shape) for shape in shapes)
        if more > 1:
            return fewer < 2 and not step.params["dimension_numbers"][1][0]
    if name.startswith(("reduce", "cum", "dot")):
        operand = step.invars[0].aval
        return operand.size < LONG_REDUCTION or not jnp.issubdtype(operand.dtype, jnp.floating)
    known = hasattr(lax, f"{name}_p") or name in ("add_any", "stop_gradient", "stack", "unstack", "xla_metadata_value")
    return known and not name.startswith(_LIBRARY_CALLS)


def _is_self_contained(jaxpr: Jaxpr) -> bool:
    return all(map(_is_inline, jaxpr.eqns))


def in_turn(function: Callable[[Array, Array], Array], carried: int, rows: Array) -> Array:
    """Stack `function(row, carry)` for the first rows, which begin with 1. Padding begins with 0.

    The carry is the last `carried` numbers of the result before, and at first is NaN.
    """
    step, start = jax.jit(function), jnp.full(carried, jnp.nan)
    traced = step.trace(jax.ShapeDtypeStruct(rows.shape[1:], float), start)
    (width,) = traced.out_info.shape

    @jax.jit
    def loop(rows: Array) -> Array:
        def advance(i: Array, state: Any) -> tuple[Array, Array]:
            result = step(rows[i], state[1])
            return lax.dynamic_update_index_in_dim(state[0], result, i, 0), result[width - carried :]

        count = jnp.count_nonzero(rows[:, 0])
        return lax.fori_loop(0, count, advance, (jnp.zeros((len(rows), width)), start))[0]

    if not _is_self_contained(traced.jaxpr.jaxpr):
        return loop(rows)
    return set_xla_metadata(loop(rows), xla_cpu_small_call="true", inlineable="false")


@partial(jax.jit, static_argnums=1)
def _barrier(values: Any, shape: tuple | None) -> Any:
    values = lax.optimization_barrier(values)
    return values if shape is None else jax.tree.map(lambda x: x.reshape(shape), values)


def stored(values: Any, shape: tuple | None = None) -> Any:
    """The same values, computed once."""
    return set_xla_metadata(_barrier(values, shape), inlineable="false")
