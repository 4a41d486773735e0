"""Find where a user's function, or its derivative, jumps."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.numerics.arrays import Array, is_traced
from rfjax.numerics.roots import derivative, with_derivative

Elementwise = Callable[[Array], Array]

# Cells are 0.6% of |x| wide, out to 1e7. No point is a round number, where kinks like to be.
GRID = 0.0517 * np.sinh(np.linspace(-19.7, 19.7, 6401) + 1.37e-3)
MAX_BREAKS = 16
# Traced parameters hide how many breaks a function has, so room is kept for this many.
TRACED_BREAKS = 4
_CANDIDATES = 3 * MAX_BREAKS


def beside(x: Array) -> tuple[Array, Array]:
    """Points just left and right of a break, clear of its rounding error."""
    gap = 1e-14 * jnp.abs(x) + 1e-18
    return x - gap, x + gap


def _roughness(function: Elementwise, points: Array) -> Array:
    """The error of Simpson's rule on f′ and f″ in each cell (last axis): tiny unless f breaks."""
    low, high = points[..., :-1], points[..., 1:]
    value, slope = with_derivative(function, jnp.stack([low, (low + high) / 2, high]))
    bend = derivative(derivative(function))(jnp.stack([low, (low + high) / 2, high]))
    width = high - low

    def defect(f: Array, df: Array) -> Array:
        return jnp.abs(f[2] - f[0] - width * (df[0] + 4 * df[1] + df[2]) / 6)

    return jnp.nan_to_num(defect(value, slope) + width * defect(slope, bend), posinf=0.0)


def find_breaks(function: Elementwise, hints: Array) -> tuple[Array, Array]:
    """`MAX_BREAKS + 1` places, the breaks first, and which of them are breaks.

    `function` must carry no derivative. Breaks that share a cell of the grid are told apart only
    if `hints` names them.
    """
    margin = 1e-7 * (jnp.abs(hints) + 1e-3)
    grid = jnp.concatenate([GRID, hints - 0.7 * margin, hints + margin])
    # Without the barrier XLA would run the whole search while compiling, and slowly.
    grid = jnp.sort(grid) if len(hints) else lax.optimization_barrier(grid)
    value, slope = with_derivative(function, grid)
    size = jnp.abs(value) + jnp.abs(slope * grid)
    floor = 1e-6 * jnp.nanmax(jnp.where(jnp.abs(grid) < 3, jnp.abs(value), 0.0)) + 1e-300
    # Per unit width, so that a hint's narrow cell competes fairly.
    score = _roughness(function, grid) / (size[1:] + size[:-1] + floor) / jnp.diff(grid)
    cells = lax.top_k(jnp.nan_to_num(score * (1 + jnp.abs(grid[1:]))), _CANDIDATES)[1]

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = low + 0.4871 * (high - low)
        rough = _roughness(function, jnp.stack([low, middle, high], -1))
        slopes = derivative(function)(jnp.stack([low, middle, high], -1))
        # In a tiny cell the values differ by rounding alone, and only the slopes can tell.
        noise = 1e-13 * (jnp.abs(function(middle)) + floor * 1e6)
        rough = jnp.where(
            rough.max(-1, keepdims=True) > noise[:, None], rough, abs(jnp.diff(slopes))
        )
        left = rough[:, 0] >= rough[:, 1]
        return jnp.where(left, low, middle), jnp.where(left, middle, high)

    place, _ = lax.fori_loop(0, 64, halve, (grid[cells], grid[cells + 1]))
    value, slope = with_derivative(function, jnp.stack(beside(place)))
    length = jnp.abs(place) + 1e-3
    around = jnp.abs(function(place + 0.01 * length)) + jnp.abs(function(place - 0.01 * length))
    jump = jnp.abs(value[1] - value[0]) + length * jnp.abs(slope[1] - slope[0])
    # An infinite slope, as of sqrt(|x|), is a break too.
    broken = (jump > 1e-7 * (around + floor)) | (length * abs(slope[1]) > 1e4 * (around + floor))
    twins = jnp.abs(place[:, None] - place) <= 1e-11 * length
    broken &= ~jnp.any(jnp.tril(twins & broken, -1), axis=1)
    first = jnp.argsort(~broken, stable=True)[: MAX_BREAKS + 1]
    place = jnp.where(jnp.abs(place) < 1e-18, 0.0, place)
    return jnp.where(broken, place, 0.0)[first], broken[first]


def breaks_needed(name: str, broken: Array, least: int = 0) -> int:
    """How many of the places from `find_breaks` to keep."""
    if is_traced(broken):
        return max(TRACED_BREAKS, least)
    count = int(np.max(broken.sum(-1), initial=0))
    if count > MAX_BREAKS:
        raise ValueError(f"{name} may have at most {MAX_BREAKS} kinks and jumps, but has more")
    return count


def follow_kink(function: Elementwise, kink: Array) -> tuple[Array, Array]:
    """How a kink of a continuous function moves with its parameters, and whether it is one.

    The shift is 0 in value. Its first two derivatives are those of the point where the Taylor
    series from the two sides meet.
    """
    sides = jnp.stack(beside(lax.stop_gradient(kink)))
    value, slope = with_derivative(function, sides)
    bend = derivative(derivative(function))(sides)
    gap, jump, curve = value[1] - value[0], slope[1] - slope[0], bend[1] - bend[0]
    nearby = sides + 0.01 * (jnp.abs(sides) + 1e-3) * np.array([[-1.0], [1.0]])
    typical = jnp.abs(derivative(function)(nearby)).max(0)
    usable = (jnp.abs(jump) > 1e-6 * typical) & (jnp.abs(slope).max(0) < 1e3 * typical)
    safe = jnp.where(usable, jump, 1.0)
    shift = jnp.where(usable, lax.stop_gradient(gap) - gap, 0.0) / safe
    return shift - jnp.where(usable, curve, 0.0) * shift**2 / (2 * safe), usable
