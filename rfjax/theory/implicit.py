"""Derivatives of the saddle point, from the implicit function theorem."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from rfjax.numerics.arrays import Array, freeze_unless
from rfjax.numerics.linear import inverse
from rfjax.numerics.series import moving_leaves, put, take
from rfjax.theory.saddle import Saddle, equations
from rfjax.theory.solver import Solution


@jax.custom_jvp
def following(saddle: Saddle, solution: Solution) -> Solution:
    """`solution`, which solves `saddle`, as a function of it that differentiates to any order.

    A point that failed adds nothing to a derivative.
    """
    return solution


@partial(following.defjvp, symbolic_zeros=True)
def _(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    solution = following(*primals)
    good, setting = solution.converged > 0, lax.stop_gradient(solution.setting)
    moving = moving_leaves(tangents[0])
    parameters, direction = take(primals[0], moving), take(tangents[0], moving)

    def system(x: Array, parameters: Array, saddle: Saddle) -> Array:
        return equations(x, put(saddle, moving, parameters), setting)

    x, parameters, saddle = freeze_unless(good, (solution.x, parameters, primals[0]))
    _, linear = jax.linearize(partial(system, saddle=saddle), x, parameters)
    direction = [jnp.where(good, d, 0.0) for d in direction]
    still = [jnp.zeros_like(p) for p in parameters]
    jacobian = jax.vmap(lambda dx: linear(dx, still)[:4], out_axes=1)(jnp.eye(4))
    dx = -jnp.sum(inverse(jacobian) * linear(jnp.zeros(4), direction)[:4], 1)
    dx, dstate = jax.tree.map(lambda d: jnp.where(good, d, 0.0), (dx, linear(dx, direction)[4:]))
    return solution, zero_from_primal(solution, symbolic_zeros=True)._replace(x=dx, state=dstate)
