"""One step of Newton's method on the saddle equations.

A step in τ and the outer variables together is the outer Newton step, differentiated through the
inner sup.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.numerics.arrays import Array
from rfjax.numerics.fusion import stored
from rfjax.numerics.linear import linear_solve
from rfjax.theory.saddle import Saddle, Setting, State, equations

_ROUNDING = 2e-16 * np.eye(4)[:, 1::2]  # in the two equations that are logarithms


class Step(NamedTuple):
    """What a step found. Columns for the ridge and the jitter are derivatives in their logs."""

    moved: Array
    length: Array  # relative
    drift: Array  # of the solution: ridge, jitter
    states: Array  # columns: the `State` after the step, ridge, jitter
    # The length that cannot be resolved where β is lost in the rounding of M or b.
    rounding: Array
    # How far rounding in the equations moves β and τ.
    noise: Array
    mass_error: Array
    # With no data near a kink, the intercept only jumps to and fro across it.
    jumps: Array


def advance(x: Array, step: Array) -> Array:
    """Take a step. M and b keep pace with β, as they do where the whole solution is rescaled."""
    growth = step[1]
    stretch = jnp.where(jnp.abs(growth) < 1e-8, 1.0, jnp.expm1(growth) / growth)
    return x + step * jnp.where(np.arange(4) % 2, 1.0, stretch)


def newton_step(saddle: Saddle, setting: Setting, x: Array, logs: Array) -> Step:
    """The step from `x`, with the ridge and the jitter at exp(`logs`)."""

    def system(y: Array) -> tuple[Array, Array]:
        ridge, jitter = jnp.exp(y[4:])
        values = equations(y[:4], saddle.unchecked(ridge=ridge), setting._replace(jitter=jitter))
        return values, values

    jacobian, values = stored(jax.jacfwd(system, has_aux=True)(jnp.append(x, logs)))
    causes = jnp.column_stack([values, jacobian[:, 4:]])
    moves = -linear_solve(jacobian[:4, :4], jnp.column_stack([causes[:4], _ROUNDING]))
    step, state, scale = moves[:, 0], State(*values[4:]), setting.scale

    blurred = jnp.sqrt(state.orthogonal_norm**2 + jnp.exp(2 * logs[1]))
    reach = jnp.maximum(jnp.abs(state.overlap) + blurred, scale)
    sizes = jnp.abs(step) * jnp.where(np.arange(4), 1.0, saddle.spectrum.coupling())
    units = jnp.array([[blurred, 1.0, blurred, 1.0], [3 * reach, 1.5, reach, 3.0]])
    length, excess = (sizes / units).max(1)
    offsets = jnp.abs(state.overlap) + jnp.abs(state.intercept) + 0.01 * scale
    # `equations` holds the shift of τ fixed, but it does follow the ridge.
    shifting = (1 - state.mean_curvature * jnp.exp(-x[3])) * np.outer([0, 0, 0, 1], [1, 0])
    return stored(
        Step(
            moved=advance(x, step / jnp.maximum(excess, 1.0)),
            length=length,
            drift=moves[:, 1:3] + shifting,
            states=causes[4:] + sum(jacobian[4:, i, None] * moves[i, :3] for i in range(4)),
            rounding=jnp.minimum(1e-11 * offsets / blurred, 1e-2),
            noise=jnp.abs(moves[1::2, 3:]).max(),
            mass_error=jnp.abs(state.mass - 1),
            jumps=sizes[2] > 1e9 * reach,
        )
    )
