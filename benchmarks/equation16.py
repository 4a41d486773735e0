"""Equation 16 of Dhifallah and Lu, solved with JAXopt as the paper writes it.

It shares no code with rfjax: the tests compare against it, and the benchmarks time it. The outer
minimisation over (q, β, ϑ) differentiates through the inner sup over t implicitly. It serves sign
labels with flips and a smooth loss, at the moderate ridges where plain quadrature is enough.
"""

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np


def gaussian_spectrum(delta, nodes=64):
    """Nodes and weights for the non-zero eigenvalues κ of FᵀF, for a Gaussian F."""
    angle = np.arange(1, nodes + 1) * np.pi / (nodes + 1)
    kappa = 1 + delta + 2 * jnp.sqrt(delta) * np.cos(angle)
    weights = np.sin(angle) ** 2 / kappa
    return kappa, weights / weights.sum()


def _samples(flip, offset):
    """Nodes (S, H, Y) and their weights. The panels in S end where the label changes."""
    x, w = np.polynomial.legendre.leggauss(32)
    h, h_weights = np.polynomial.hermite_e.hermegauss(48)
    side = np.array([-1.0, 1.0])[:, None]
    length = 7 + side * offset
    s = side * length * (x + 1) / 2 - offset
    s_weights = length * w / 2 * jnp.exp(-(s**2) / 2) / (2 * np.pi)
    y = np.array([1.0, -1.0])[:, None, None] * side
    weights = jnp.array([1 - flip, flip])[:, None, None] * s_weights
    return s[..., None], h, y[..., None], weights[..., None] * h_weights


def _envelope(loss, a, x):
    """Equation 17, by bisection and then one Newton step, which carries the derivative."""
    slope, curvature = jnp.vectorize(jax.grad(loss)), jnp.vectorize(jax.grad(jax.grad(loss)))
    fixed_a, fixed_x = jax.lax.stop_gradient((a, x))

    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        above = middle + fixed_x * slope(middle) > fixed_a
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    z, _ = jax.lax.fori_loop(0, 40, halve, (fixed_a - 50, fixed_a + 50))
    z -= (z + x * slope(z) - a) / (1 + x * curvature(z))
    return loss(z) + (z - a) ** 2 / (2 * x)


def solve(loss, mu, kappa, kappa_weights, alpha, delta, ridge, flip=0.0, offset=0.0):
    """The optimal value, μ₁q, β and μ₀ϑ, for activation moments `mu` = (μ₀, μ₁, μ⋆)."""
    mu0, mu1, mu_star = mu
    e, d, eta = jnp.minimum(delta, 1.0), jnp.maximum(delta, 1.0), delta / alpha
    omega = mu_star**2 + mu1**2 * kappa
    s, h, y, weights = _samples(flip, offset)

    def mean(values):
        return kappa_weights @ values

    below = 1 - e + e * mu_star**2 * mean(1 / omega)
    t1 = e * mean(kappa / omega) / below
    t2 = mean(kappa / omega**2) / (below * mean(kappa / omega))

    def cost(t, outer):
        q, beta, theta = outer
        t3 = t2 + t * (1 + mu1**2 * t1) - t1 / (e * mean(kappa / (1 + t * omega)))
        t4 = eta / d * mean(omega / (1 + t * omega))
        t4 += eta * (1 - 1 / d) * mu_star**2 / (1 + t * mu_star**2)
        v = beta * y * h + mu0 * y * theta + mu1 * q * y * s
        expectation = jnp.sum(weights * _envelope(loss, v, t4 / ridge))
        return ridge * q**2 / (2 * t1) * (t + t2 - t3) - ridge * t * beta**2 / 2 + expectation

    def stationarity(log_t, outer):
        return jax.grad(cost)(jnp.exp(log_t), outer)

    inner = jaxopt.Bisection(stationarity, -12.0, 16.0, 40, tol=0.0, check_bracket=False)

    def feasible(free):
        q, slack, theta = free
        return q, jnp.sqrt(q**2 / t1 + jnp.exp(slack)), theta

    def sup(free):
        outer = feasible(free)
        return cost(jnp.exp(inner.run(None, outer).params), outer)

    result = jaxopt.BFGS(sup, maxiter=100, tol=1e-8).run(jnp.array([0.5, -1.0, 0.0]))
    q, beta, theta = feasible(result.params)
    return result.state.value, mu1 * q, beta, mu0 * theta
