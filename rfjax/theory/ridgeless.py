"""The derivative in a ridge of exactly 0, from above.

The implicit function theorem cannot give it: where the data are fitted exactly, it is the
difference of terms that grow like 1/ridge. So it comes from values at small ridges.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from rfjax.model.part import Part
from rfjax.numerics.arrays import Array, detach
from rfjax.numerics.chunks import Job
from rfjax.theory.saddle import Saddle
from rfjax.theory.values import MEASURED, NO_TRAIL, Unsolved, Values, solve_point

# The ridges to try, in units of the features' smallest eigenvalue.
_LADDER = 4.0 ** -np.arange(2, 20)


class _AtZero(Part):
    saddle: Saddle
    values: Values
    wanted: Array


def _steadiest(slopes: Array, blur: Array) -> Array:
    """The estimate to trust in each column. A value's relative error spoils one by `blur` times it.

    A large ridge sees higher terms, and a small one rounding. Where the slope is infinite, every
    estimate is refuted by those after it, and the last is taken.
    """
    later = np.triu(np.ones((len(slopes),) * 2, bool), 1)[..., None]
    refuted = (later & (jnp.abs(slopes[:, None] - slopes) > 1e-7 * blur)).any(1)[1:-1]
    changes = jnp.abs(jnp.diff(slopes, axis=0))
    doubt = jnp.where(refuted, jnp.inf, changes[1:] + changes[:-1] + 1e-12 * blur[1:-1])
    best = 1 + jnp.where(refuted.all(0), len(doubt), jnp.argmin(doubt, 0))
    return jnp.take_along_axis(slopes, best[None], 0)[0]


def _slopes(point: _AtZero) -> Array:
    """The slope in the ridge of each value, or 0 unless the point is wanted and ridgeless."""
    saddle, at_zero = point.saddle, jnp.stack(point.values)
    ridges = _LADDER[:, None] * saddle.spectrum.extremes()[0]

    def solve(i: Array, table: Array) -> Array:
        row = solve_point(Unsolved(saddle.unchecked(ridge=ridges[i, 0]), 1.0), NO_TRAIL)
        return lax.dynamic_update_index_in_dim(table, row[: len(at_zero)], i, 0)

    count = jnp.where((point.wanted > 0) & (saddle.ridge == 0), len(ridges), 0)
    above = lax.fori_loop(0, count, solve, jnp.full((len(ridges), len(at_zero)), jnp.nan))

    def extrapolate() -> Array:
        # The parabola through 0 and two neighbouring ridges gives an estimate.
        chords = (above - at_zero) / ridges
        slopes = chords[1:] - ridges[1:] * jnp.diff(chords, axis=0) / jnp.diff(ridges, axis=0)
        best = _steadiest(slopes, jnp.abs(above[1:]) / ridges[1:])
        return jnp.where((np.arange(len(best)) < MEASURED) & jnp.isfinite(best), best, 0.0)

    # Under `jit` every point comes here, and few have a ridge of 0.
    return lax.cond(count > 0, extrapolate, lambda: jnp.zeros_like(at_zero))


@jax.custom_jvp
def rising_from_zero(saddle: Saddle, values: Values, wanted: Array) -> Values:
    """`values`, which hold a ridge of 0 fixed, with their first derivative in it added."""
    return values


@partial(rising_from_zero.defjvp, symbolic_zeros=True)
def _(primals: tuple, tangents: tuple) -> tuple[Values, Values]:
    values, change = rising_from_zero(*primals), tangents[0].ridge
    if isinstance(change, SymbolicZero):
        return values, tangents[1]
    job = Job(_slopes, len(values), primals[0].teacher.cost)
    pairs = zip(_AtZero(*detach(primals)).map_points(job), tangents[1], strict=True)
    return values, Values(
        *(a * change + (0 if isinstance(b, SymbolicZero) else b) for a, b in pairs)
    )
