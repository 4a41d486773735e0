"""The best activation of random features."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from rfjax.model.activations import Moments, as_activation, hermite_split
from rfjax.model.checks import brief
from rfjax.model.features import RandomFeatures
from rfjax.model.problem import Problem, require_problem
from rfjax.numerics.arrays import Array, detach, namespace
from rfjax.search.optimum import Optimum, optimum
from rfjax.search.scalar import Axis, tune
from rfjax.theory.predict import probe

# E[z·sin(ωz)], and the deviation of what is left of sin(ωz), for a standard normal z.
_FREQUENCY = 3.0
_LINEAR_PART = _FREQUENCY * np.exp(-(_FREQUENCY**2) / 2)
_DEVIATION = np.sqrt((1 - np.exp(-2 * _FREQUENCY**2)) / 2 - _LINEAR_PART**2)


def rippled_line(z: Array, mu0: Array, mu1: Array, mu_star: Array) -> Array:
    """A line plus a sine wave, with the given moments.

    Any shape with these moments has the same limit. This one nears it fast: the wave is bounded
    and odd, and has little weight on the Hermite polynomials of low order, which are the ones
    that stay correlated between features at a finite size.
    """
    return mu0 + mu1 * z + mu_star * (jnp.sin(_FREQUENCY * z) - _LINEAR_PART * z) / _DEVIATION


def _with_activation(problem: Problem, activation: object) -> Problem:
    return problem.unchecked(features=problem.features.unchecked(activation=activation))


def _moments_of(problem: Problem) -> Moments:
    return vars(problem.features)["activation"]


def _with_odds(problem: Problem, odds: Array) -> Problem:
    """Unit variance, with μ⋆²/μ₁² = `odds`."""
    xp = namespace(odds)
    mu1 = 1 / xp.sqrt(1 + odds)
    mu_star = xp.where(odds == 0, 0.0, mu1 * xp.sqrt(xp.where(odds == 0, 1.0, odds)))
    return _with_activation(problem, _moments_of(problem).unchecked(mu1=mu1, mu_star=mu_star))


def optimal_activation(problem: Problem) -> Optimum:
    """The activation with the least test error, for each point of the batch on its own.

    The theory sees an activation only through its `Moments`, and their scale trades against the
    ridge. So the search keeps the given μ₀ and ridge, and covers all of μ₁² + μ⋆² = 1. The result's
    activation is the function μ₀ + μ₁z + μ⋆·ripple(z), where the ripple is sin 3z made orthonormal
    to 1 and z. It is exactly linear where that is best. Its moments are in `problem.inputs()`, as
    `activation_mu0`, `activation_mu1` and `activation_mu_star`.

    Like `optimal_ridge`, it works under `jit`, `vmap` and `grad`.

    Examples
    --------
    >>> import rfjax as rf
    >>> features = rf.RandomFeatures("relu", features_per_dim=2.0)
    >>> problem = rf.Problem(rf.Regression(noise=0.5), features, "squared", 3.0, ridge=1.0)
    >>> float(rf.optimal_activation(problem).problem.inputs()["activation_mu_star"])
    0.0
    """
    require_problem(problem)
    if not isinstance(problem.features, RandomFeatures):
        raise TypeError(
            "problem.features must be RandomFeatures to have an activation to tune, got "
            f"{brief(problem.features)}"
        )
    mu0 = hermite_split(problem.features.activation)[0]
    one = np.ones(())
    linear = _with_activation(problem, Moments(0.0, 1.0, 0.0).unchecked(mu0=mu0 * one))
    fixed = detach(linear)
    xp = namespace(fixed)

    def error(odds: Array) -> Array:
        return xp.asarray(probe(_with_odds(fixed, odds)).test_error)

    # μ⋆² acts as a second ridge, so it matters down to the size of the first.
    bottom = xp.where(fixed.ridge > 0, xp.clip(1e-4 * fixed.ridge, 1e-13, 1e-9), 1e-9)
    axis = Axis(bottom, 100 * bottom, 30 * one, 1e12 * one, 1.2 * one)
    odds, finished = tune(_with_odds, linear, axis, error(axis.top))
    # At ridge 0 the error jumps at μ⋆ = 0, so the line is a candidate of its own.
    found = error(detach(odds))
    straight = (error(0 * one) <= found * (1 + 1e-10)) | xp.isnan(found)
    best = optimum(_with_odds(linear, namespace(odds).where(straight, 0.0, odds)), finished)

    function = as_activation("activation", Partial(rippled_line, **vars(_moments_of(best.problem))))
    realised = best.prediction.unchecked(problem=_with_activation(problem, function))
    return Optimum(realised, best.status)
