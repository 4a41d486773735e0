"""Scalar nonlinearities: the activations of random features, regression links and readouts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.model.checks import FINITE, NON_NEGATIVE, Name, as_name
from rfjax.model.functions import Function, as_function
from rfjax.model.part import Part, number, pointwise
from rfjax.numerics.arrays import Array, namespace, zero_where
from rfjax.numerics.breaks import GRID, breaks_needed, find_breaks, follow_kink
from rfjax.numerics.quadrature import Rule
from rfjax.numerics.roots import with_derivative

_KINK = (0.0,), ()
_KNEE = (), (-18.0, -9.0, -4.5, -2.2, -1.0, 0.0, 1.0, 2.2, 4.5, 9.0, 18.0)

# Each function, with its breaks and its bends.
ACTIVATIONS: dict[str, tuple[Callable[[Array], Array], tuple[tuple[float, ...], ...]]] = {
    "identity": (lambda x: x, ((), ())),
    "relu": (jax.nn.relu, _KINK),
    "softplus": (jax.nn.softplus, _KNEE),
    "tanh": (jnp.tanh, _KNEE),
    "erf": (lax.erf, _KNEE),
    "sign": (jnp.sign, _KINK),
    "step": (lambda x: (x >= 0).astype(x.dtype), _KINK),
    "gelu": (lambda x: jax.nn.gelu(x, approximate=False), _KNEE),
    "abs": (jnp.abs, _KINK),
    "sigmoid": (jax.nn.sigmoid, _KNEE),
    "silu": (jax.nn.silu, _KNEE),
}

_BEND_QUANTILES = np.array(
    [1e-8, 1e-4, 5e-3, 0.06, 0.25, 0.5, 0.75, 0.94, 0.995, 1 - 1e-4, 1 - 1e-8]
)


class Moments(Part):
    """An activation σ as the theory sees it, for a standard normal z.

    Parameters
    ----------
    mu0, mu1 : array_like
        E[σ(z)] and E[zσ(z)].
    mu_star : array_like
        The standard deviation of what is left, σ(z) − mu0 − mu1·z.
    """

    mu0: Array = number(FINITE)
    mu1: Array = number(FINITE)
    mu_star: Array = number(NON_NEGATIVE)


class Nonlinearity(Part):
    """A function, with its `breaks` (kinks and jumps) and points along its smooth `bends`."""

    function: Name | Function
    breaks: Array = number(axes=1)
    bends: Array = number(axes=1)

    @property
    def edges(self) -> Array:
        """Where quadrature panels should end."""
        return jnp.append(self.breaks, self.bends)

    @property
    def is_identity(self) -> bool:
        return isinstance(self.function, str) and self.function == "identity"

    def __call__(self, x: Array) -> Array:
        return evaluate(self.function, x)


def as_activation(name: str, value: Any) -> Name | Function:
    """An activation's name or a JAX function, given for the argument `name`."""
    if callable(value):
        return as_function(name, value)
    return as_name(name, value, ACTIVATIONS, "or a JAX function")


def evaluate(function: Name | Function | Nonlinearity, x: Array) -> Array:
    """Apply a named activation or a function."""
    return ACTIVATIONS[function][0](jnp.asarray(x)) if isinstance(function, str) else function(x)


@pointwise
def _survey(function: Function) -> tuple[Array, Array, Array]:
    """A function's breaks, which of them are real, and quantiles of where it bends."""
    fixed = lax.stop_gradient(function)
    breaks, broken = find_breaks(fixed, jnp.zeros(0))
    value, slope = with_derivative(fixed, GRID)
    bend = jnp.nan_to_num(jnp.abs(jnp.diff(slope)), posinf=0.0)
    bend = jnp.where(jnp.abs(value[1:]) < 1e12, bend, 0.0) / (1 + (GRID[1:] / 10) ** 8)
    cumulative = jnp.cumsum(bend + 1e-30 * np.diff(np.arctan(GRID)))
    bends = jnp.interp(_BEND_QUANTILES, cumulative / cumulative[-1], GRID[1:])
    return breaks + follow_kink(function, breaks)[0], broken, bends


def with_edges(name: str, function: Name | Function | Nonlinearity) -> Nonlinearity:
    """Prepare the argument `name` for integration."""
    if isinstance(function, Nonlinearity):
        return function
    if isinstance(function, str):
        return Nonlinearity(function, *map(np.array, ACTIVATIONS[function][1]))
    breaks, broken, bends = _survey(function)
    return Nonlinearity(function, breaks[..., : breaks_needed(name, broken)], bends)


class _Activation(Part):
    function: Name | Function


@pointwise
def _moments(activation: _Activation) -> Array:
    function = activation.function
    if isinstance(function, str):
        edges = jnp.zeros(1)
    else:
        breaks, _, bends = _survey(function)
        edges = jnp.concatenate([breaks, bends])
    z, weights = Rule(16).normal(edges, np.linspace(-12, 12, 97), shift=10.0)
    values = evaluate(function, z)
    mean, slope = weights @ values, weights @ (z * values)
    power = weights * (values - mean - slope * z) ** 2
    # What has not faded by the end of the range has no finite variance to speak of.
    fades = jnp.where(jnp.abs(z) > 11, power, 0.0).sum() <= 1e-8 * (weights @ values**2)
    return jnp.stack([mean, slope, jnp.where(fades, power.sum(), jnp.inf)])


def hermite_split(activation: Name | Function | Moments) -> tuple[Array, Array, Array]:
    """μ₀, μ₁ and μ⋆². Answers jump where μ₀ or μ⋆ is 0, so rounding errors are removed."""
    if isinstance(activation, Moments):
        mu0, mu1, rest = activation.mu0, activation.mu1, activation.mu_star**2
    else:
        moments = _moments(_Activation(activation))
        mu0, mu1, rest = moments[..., 0], moments[..., 1], moments[..., 2]
    power = mu0**2 + mu1**2 + namespace(rest).where(rest < np.inf, rest, 0.0)
    return (
        zero_where(mu0**2 < 1e-22 * power, mu0),
        zero_where(mu1**2 < 1e-26 * power, mu1),
        zero_where(rest < 1e-14 * mu1**2 + 1e-26 * power, rest),
    )
