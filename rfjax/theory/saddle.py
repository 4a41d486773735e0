"""The saddle problem behind every prediction, and the equations that its solution satisfies.

With the overlap M, the orthogonal norm β, the intercept b and the mean curvature τ:

    min over (M, β, b)   sup over τ   M²(1/A(τ) − τ)/2 − τβ²/2 + E[env(Ms + βh + b; V(τ))]

This is equation 16 of Dhifallah and Lu, and on isotropic features equation 40 of Taheri,
Pedarsani and Thrampoulidis. The spectrum supplies A and V, the kernel the envelope, and the teacher
the expectation. With g the envelope's slope, and primes on A and V for d/dτ, it is stationary at

    M(1/A − τ) + E[gs] = 0        β² = M²(1/A − τ)′ − E[g²]V′        E[g] = 0        τ = E[g′]

Everything here takes one point's parameters.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from rfjax.model.kernels import Kernel
from rfjax.model.part import Part
from rfjax.model.spectra import Spectrum
from rfjax.model.teachers import Teacher
from rfjax.numerics.arrays import Array
from rfjax.numerics.roots import with_derivative
from rfjax.theory.means import Integral, Means, training_means


class Saddle(Part):
    """A problem reduced to what its saddle point depends on, so that few structures compile."""

    teacher: Teacher
    spectrum: Spectrum
    kernel: Kernel
    samples_per_dim: Array
    ridge: Array
    has_intercept: Array


class Setting(NamedTuple):
    """What the solver chooses, and holds fixed while differentiating."""

    # Noise of this size on every prediction keeps the equations regular where β is 0.
    jitter: Array
    # The labels' mean and size.
    centre: Array
    scale: Array
    # Each quadrature panel is cut into this many pieces.
    pieces: Array
    # 1 to sum over one label only, as a symmetric teacher allows while it stays so.
    mirrored: Array


class State(NamedTuple):
    """What follows from a point. It travels as one vector, which compiles to far fewer kernels."""

    overlap: Array
    orthogonal_norm: Array
    intercept: Array
    mean_curvature: Array
    prox_step: Array
    weight_norm: Array
    train_loss: Array
    train_error: Array
    mass: Array


def curvature_shift(saddle: Saddle) -> Array:
    """The solver steps in log(τ + shift): τ may underflow, and matters only beside the ridge."""
    return lax.stop_gradient(saddle.ridge / (2 * saddle.spectrum.extremes()[1]))


def equations(x: Array, saddle: Saddle, setting: Setting) -> Array:
    """The four residuals at x = (M/coupling, log β, b, log(τ + shift)), then the `State`."""
    spectrum, alpha, shift = saddle.spectrum, saddle.samples_per_dim, curvature_shift(saddle)
    drive, beta, intercept, tau = x[0], jnp.exp(x[1]), x[2], jnp.exp(x[3]) - shift
    overlap = spectrum.coupling() * drive

    def response(ridge: Array, tau: Array) -> Array:
        stiffness, v = spectrum.response(ridge, tau)
        return jnp.stack([stiffness, v / alpha])

    (stiffness, v), by_tau = with_derivative(lambda tau: response(saddle.ridge, tau), tau)
    _, by_ridge = with_derivative(lambda ridge: response(ridge, tau), saddle.ridge)
    blurred = jnp.sqrt(beta**2 + setting.jitter**2)
    pieces = jnp.asarray(setting.pieces, int)
    integral = Integral(saddle.teacher, saddle.kernel, pieces, setting.mirrored)
    means = Means(*training_means(jnp.stack([overlap, blurred, intercept, v]), integral))

    # ‖w‖² and β² are the derivatives of twice the saddle function in λ and in τ.
    weight_norm, implied = (
        overlap * drive * d[0] - means.square * d[1] for d in (by_ridge, by_tau)
    )
    # Where the loss is linear over all the data and the labels balance, any intercept in an
    # interval will do. Take its middle.
    linear = (means.curvature * setting.scale) ** 2 < 1e-14 * means.square
    free = (saddle.has_intercept > 0) & ~(linear & (means.slope**2 < 1e-18 * means.square))
    # If they do not balance, the equation has no slope, and is given a trace of one.
    trace = 1e-14 * lax.stop_gradient(jnp.abs(means.slope)) / setting.scale
    balance = means.slope + trace * (intercept - lax.stop_gradient(intercept))
    residuals = [
        drive * stiffness + means.field,
        x[1] - jnp.log(implied) / 2,
        jnp.where(free, balance, intercept - setting.centre),
        x[3] - jnp.log(means.curvature + shift),
    ]
    state = State(overlap, beta, intercept, tau, v, jnp.sqrt(weight_norm), *means[-3:])
    return jnp.stack([*residuals, *state])
