"""Where Newton's method starts: from the squared loss, or from the points solved just before."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from rfjax.numerics.arrays import Array
from rfjax.numerics.roots import with_derivative
from rfjax.theory.saddle import Saddle, curvature_shift


def first_guess(saddle: Saddle, moments: tuple, steepness: Array, jitter: Array) -> Array:
    """The solution for a squared loss this steep, on half the data if ours is one-sided."""
    mean, covariance, spread = moments
    power = spread + (1 - saddle.has_intercept) * mean**2
    spectrum, alpha, shift = saddle.spectrum, saddle.samples_per_dim, curvature_shift(saddle)
    low, high = saddle.kernel.minimisers()
    active = jnp.where(jnp.isfinite(low) & jnp.isfinite(high), 1.0, 0.5)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        tau = jnp.exp(middle) - shift
        above = tau * (1 / steepness + spectrum.response(saddle.ridge, tau)[1] / alpha) > active
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    _, log_tau = lax.fori_loop(0, 22, halve, (jnp.log(shift), jnp.log(shift + steepness)))
    tau = jnp.exp(log_tau) - shift
    (stiffness, v), (bias, dv) = with_derivative(lambda t: spectrum.response(saddle.ridge, t), tau)
    drive = tau * covariance / (stiffness + spectrum.coupling() * tau)
    overlap, intercept = spectrum.coupling() * drive, mean * saddle.has_intercept
    misfit = power - 2 * overlap * covariance + overlap**2
    feedback = -dv / alpha * active / (1 / steepness + v / alpha) ** 2
    variance = overlap * drive * bias + feedback * jnp.maximum(misfit + jitter**2, 1e-4 * power)
    variance /= jnp.maximum(1 - feedback, jnp.where(active < 1, 0.2, 0.01))
    # A one-sided loss does not hold wide margins back, so its weights are larger.
    return jnp.stack([drive / active, jnp.log(variance / active) / 2, intercept, log_tau])


class Trail(NamedTuple):
    """The last point's first guess and how far off it was, and how both had changed, or NaN.

    Along a curve the guess is off by nearly as much from one point to the next.
    """

    guess: Array
    error: Array
    guess_change: Array
    error_change: Array

    def _is_near(self, guess: Array, units: Array) -> Array:
        return jnp.abs((guess - self.guess) / units).max() < 1

    def corrected(self, guess: Array, units: Array) -> Array:
        """`guess` less its extrapolated error, or NaN if the last point is too far away."""
        change, before = (guess - self.guess) / units, self.guess_change / units
        pace = jnp.clip((jnp.sum(change * before) + 1e-12) / (jnp.sum(before**2) + 1e-12), -1, 2)
        better = guess - self.error - pace * self.error_change
        return jnp.where(self._is_near(guess, units), better, jnp.nan)

    def extended(self, guess: Array, solution: Array, units: Array) -> "Trail":
        now = jnp.stack([guess, guess - solution])
        changes = jnp.where(self._is_near(guess, units), now - jnp.stack(self[:2]), 0.0)
        return Trail(*now, *changes)
