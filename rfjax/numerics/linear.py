"""Tiny linear systems."""

import jax.numpy as jnp
from jax import lax

from rfjax.numerics.arrays import Array


def linear_solve(matrix: Array, right: Array) -> Array:
    """The solution of matrix·x = right, by Gauss–Jordan elimination with scaled pivots.

    For a batch of 4 × 4 systems this beats one LAPACK call each, and loads no library.
    """
    size = len(matrix)
    rows = jnp.arange(size)

    def eliminate(column: Array, table: Array) -> Array:
        best = jnp.argmax(jnp.where(rows >= column, jnp.abs(table[:, column]), -1.0))
        pivot = table[best] / table[best, column]
        table = jnp.where((rows == best)[:, None], table[column], table)
        return jnp.where((rows == column)[:, None], pivot, table - table[:, column, None] * pivot)

    scales = lax.stop_gradient(jnp.abs(matrix).max(1, keepdims=True))
    table = jnp.concatenate([matrix, right], axis=1) / scales
    return lax.fori_loop(0, size, eliminate, table)[:, size:]


def inverse(matrix: Array) -> Array:
    return linear_solve(matrix, jnp.eye(len(matrix)))
