"""The saddle problem behind every prediction, and the equations that its solution satisfies.

With the overlap M, the orthogonal norm β, the intercept b and the mean curvature τ:

    min over (M, β, b)   sup over τ   M²(1/A(τ) − τ)/2 − τβ²/2 + E[env(Ms + βh + b; V(τ))]

This is equation 16 of Dhifallah and Lu, and on isotropic features equation 40 of Taheri,
Pedarsani and Thrampoulidis. The spectrum supplies A and V, the kernel the envelope, and the teacher
the expectation. With g the envelope's slope, and primes on A and V for d/dτ, it is stationary at

    M(1/A − τ) + E[gs] = 0        β² = M²(1/A − τ)′ − E[g²]V′        E[g] = 0        τ = E[g′]

Everything here takes one point's parameters.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rfjax.model.kernels import Kernel
from rfjax.model.part import Part
from rfjax.model.spectra import Spectrum
from rfjax.model.teachers import Teacher
from rfjax.numerics.arrays import Array
from rfjax.numerics.quadrature import Rule, normal_pdf
from rfjax.numerics.roots import with_derivative
from rfjax.numerics.series import series

ORDER = 8  # nodes in a panel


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


class Means(NamedTuple):
    """Expectations over a training sample."""

    slope: Array  # E[g]
    field: Array  # E[gs]
    square: Array  # E[g²]
    curvature: Array  # E[g′]
    loss: Array
    error: Array
    mass: Array  # E[1], by which the others have been divided


class State(NamedTuple):
    """A point that satisfies the equations, or is on its way to."""

    overlap: Array
    orthogonal_norm: Array
    intercept: Array
    mean_curvature: Array
    prox_step: Array
    weight_norm: Array
    means: Means


def _integrands(inputs: Any, index: Array) -> Array:
    (overlap, norm, intercept, v), teacher, kernel, pieces = inputs
    rule = Rule(ORDER, pieces, index)
    law = teacher.law(overlap, norm, intercept, lambda gain: kernel.bends(v * gain**2), rule)
    t, dt, (z, g, curvature) = jax.vmap(lambda *component: kernel.nodes(*component, rule))(
        law.centre, law.spread, law.edges, v * law.gain**2
    )
    density, field = (x * dt * normal_pdf(t) for x in law.density(t))
    gain = law.gain[:, None, None]
    terms = Means(
        slope=density * gain * g,
        field=field * gain * g,
        square=density * (gain * g) ** 2,
        curvature=density * gain**2 * curvature,
        loss=density * kernel.value(z),
        error=density * (z < 0 if teacher.task == "classification" else z**2),
        mass=density,
    )
    return jnp.stack([jnp.sum(term) for term in terms])


def training_means(saddle: Saddle, point: tuple[Array, ...], pieces: Array) -> Means:
    """The means at `point` = (M, β, b, V)."""
    inputs = (point, saddle.teacher, saddle.kernel, pieces)
    sums = series(_integrands, len(Means._fields), inputs, pieces**saddle.teacher.integrals)
    return Means(*(sums[:-1] / sums[-1]), mass=sums[-1])


def curvature_shift(saddle: Saddle) -> Array:
    """The solver steps in log(τ + shift): τ may underflow, and matters only beside the ridge."""
    return lax.stop_gradient(saddle.ridge / (2 * saddle.spectrum.extremes()[1]))


def equations(x: Array, saddle: Saddle, setting: Setting) -> tuple[Array, State]:
    """The four residuals at x = (M/coupling, log β, b, log(τ + shift)), and the state there."""
    spectrum, alpha, shift = saddle.spectrum, saddle.samples_per_dim, curvature_shift(saddle)
    drive, beta, intercept, tau = x[0], jnp.exp(x[1]), x[2], jnp.exp(x[3]) - shift
    overlap = spectrum.coupling() * drive

    def response(ridge: Array, tau: Array) -> Array:
        stiffness, v = spectrum.response(ridge, tau)
        return jnp.stack([stiffness, v / alpha])

    (stiffness, v), by_tau = with_derivative(lambda tau: response(saddle.ridge, tau), tau)
    _, by_ridge = with_derivative(lambda ridge: response(ridge, tau), saddle.ridge)
    blurred = jnp.sqrt(beta**2 + setting.jitter**2)
    means = training_means(saddle, (overlap, blurred, intercept, v), setting.pieces)

    # ‖w‖² and β² are the derivatives of twice the saddle function in λ and in τ.
    weights = jnp.stack([overlap * drive, -means.square])
    # Where the loss is linear over all the data and the labels balance, any intercept in an
    # interval will do. Take its middle.
    force = jnp.sqrt(means.square)
    flat = (means.curvature * setting.scale < 1e-7 * force) & (jnp.abs(means.slope) < 1e-9 * force)
    residuals = [
        drive * stiffness + means.field,
        x[1] - jnp.log(weights @ by_tau) / 2,
        jnp.where((saddle.has_intercept > 0) & ~flat, means.slope, intercept - setting.centre),
        x[3] - jnp.log(means.curvature + shift),
    ]
    state = State(overlap, beta, intercept, tau, v, jnp.sqrt(weights @ by_ridge), means)
    return jnp.stack(residuals), state
