"""A bound on a fit's distance from the optimum, from a dual point g.

With p the point at which g is a subgradient of the loss, and u the loss's argument, the duality gap
of Σ loss + (penalty/2)‖w‖² is

    Σ [loss(u) − loss(p) − g·(u − p)] + ‖penalty·w + Xᵀg‖²/(2·penalty) + b·Σg

The dual asks for Σg = 0 with an intercept, and for Xᵀg = 0 without a penalty.
"""

from typing import NamedTuple

import jax.numpy as jnp

from rfjax.numerics.arrays import Array

# The gaps that a result promises, for a loss without and with kinks.
SMOOTH_GAP, KINKED_GAP = 1e-8, 1e-6
_TINY = 1e-300


class Totals(NamedTuple):
    """Sums over the rows. Here g is the slope in the prediction z."""

    loss: Array
    outlying: Array  # the part of `loss` from far outliers, which would hide every other row's gap
    excess: Array  # the gap's first term
    outside: Array  # the squared relative distance from the loss's domain
    pull: Array  # g
    size: Array  # |g|
    energy: Array  # g²
    work: Array  # g·z


class Products(NamedTuple):
    """What takes the features to compute."""

    squared_norm: Array  # ‖w‖²
    intercept: Array
    gradient: Array  # ‖penalty·w + Xᵀg‖²
    alignment: Array  # the sum over the columns x of (x·g)²/‖x‖²


class Certificate(NamedTuple):
    """All but `objective` are relative, and `gap` is at least `quadratic`."""

    objective: Array
    gap: Array
    quadratic: Array  # the part of the gap that is quadratic in the weights' error
    infeasibility: Array
    alignment: Array  # how far g is from orthogonal to every column, and the intercept's


def certify(rows: Totals, matrix: Products, penalty: Array, has_intercept: Array) -> Certificate:
    """One fit's certificate."""
    objective, penalised = rows.loss + penalty * matrix.squared_norm / 2, penalty > 0
    size = jnp.maximum(abs(objective - rows.outlying), 1e-12 * abs(objective))
    size = jnp.minimum(size, abs(objective)) + _TINY
    quadratic = (rows.excess + jnp.where(penalised, matrix.gradient / (2 * penalty), 0.0)) / size
    linear = abs(jnp.where(penalised, matrix.intercept * rows.pull, rows.work)) / size
    imbalance = has_intercept * abs(rows.pull) / (rows.size + _TINY)
    alignment = jnp.maximum(jnp.sqrt(matrix.alignment / (rows.energy + _TINY)), imbalance)
    infeasibility = jnp.sqrt(rows.outside)
    violation = jnp.maximum(jnp.where(penalised, imbalance, alignment), infeasibility)
    gap = jnp.maximum(quadratic + linear, violation)
    return Certificate(objective, gap, quadratic, infeasibility, alignment)
