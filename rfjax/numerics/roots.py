"""Roots of scalar functions, elementwise."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from rfjax.numerics.arrays import Array
from rfjax.numerics.quadrature import argsort


def with_derivative(function: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """The value and the derivative of an elementwise function."""
    x = jnp.asarray(x, float)
    return jax.jvp(function, (x,), (jnp.ones_like(x),))


def derivative(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The derivative of an elementwise function."""
    return lambda x: with_derivative(function, x)[1]


def _middle(low: Array, high: Array) -> Array:
    """Halve the floats between two ends, so that a bracket of any size closes in 64 steps."""

    def rank(bits: Array) -> Array:
        return jnp.where(bits < 0, jnp.iinfo(jnp.int64).min - bits, bits)

    a, b = (rank(lax.bitcast_convert_type(end, jnp.int64)) for end in (low, high))
    return lax.bitcast_convert_type(rank((a >> 1) + (b >> 1)), jnp.float64)


def increasing_root(
    function: Callable[[Array], Array], low: Array, high: Array, guess: Array
) -> Array:
    """The root of an increasing function in [low, high], by Newton steps inside a bracket.

    A step that leaves the bracket, or is more than half the one before, gives way to bisection.
    The result is not differentiable: apply the implicit function theorem to it.
    """

    def step(state: tuple) -> tuple:
        x, low, high, last, done, count = state
        value, slope = with_derivative(function, x)
        low, high = jnp.where(value < 0, x, low), jnp.where(value > 0, x, high)
        newton = x - value / slope
        size = jnp.abs(newton - x)
        arrived = (size <= 1e-14 * jnp.abs(x)) & jnp.isfinite(slope) | (value == 0)
        trusted = (newton > low) & (newton < high) & (size < 0.5 * last)
        # Roots are mostly near 1 in size: shifting keeps bisection away from tiny floats.
        shift = jnp.where(high - low > 1, jnp.where(low + high > 0, 1 - low, -1 - high), 0.0)
        shift = jnp.where(low * high <= 0, shift, 0.0)
        middle = jnp.clip(_middle(low + shift, high + shift) - shift, low, high)
        middle = jnp.where((low < 0) & (high > 0), 0.0, middle)
        moved = jnp.where(done | arrived, x, jnp.where(trusted, newton, middle))
        done = done | arrived | ~(high - low > 4e-16 * jnp.abs(x) + 1e-300)
        return moved, low, high, jnp.abs(moved - x), done, count + 1

    low, high, guess = jnp.broadcast_arrays(low, high, jnp.clip(guess, low, high))
    start = (guess, low, high, jnp.full(guess.shape, jnp.inf), jnp.zeros(guess.shape, bool), 0)
    return lax.while_loop(lambda s: ~jnp.all(s[4]) & (s[5] < 150), step, start)[0]


def crossings(function: Callable[[Array], Array], grid: Array, count: int) -> Array:
    """Up to `count` places on `grid`'s span where any output of `function` changes sign.

    `function` maps n points to an (n, outputs) array. Those nearest 0 come first, and unused
    places are infinite. The result has no derivative.
    """
    positive = lax.stop_gradient(function(grid)) > 0
    changes = positive[1:] != positive[:-1]
    order = argsort(jnp.abs(grid[1:] + grid[:-1]))
    seen = jnp.cumsum(changes[order].ravel())
    wanted = jnp.arange(1, count + 1)
    found = jnp.minimum(jnp.sum(seen < wanted[:, None], axis=1), seen.size - 1)
    cell, output = order[found // changes.shape[1]], found % changes.shape[1]

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        value = lax.stop_gradient(function(middle))[wanted - 1, output]
        same = (value > 0) == positive[cell, output]
        return jnp.where(same, middle, ends[0]), jnp.where(same, ends[1], middle)

    root, _ = lax.fori_loop(0, 30, halve, lax.stop_gradient((grid[cell], grid[cell + 1])))
    return jnp.where(wanted <= seen[-1], root, jnp.inf)
