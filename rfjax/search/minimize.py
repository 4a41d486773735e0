"""Tune any parameters that a problem is built from."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from rfjax.model.checks import as_count, as_numbers, brief
from rfjax.model.problem import Problem, require_problem
from rfjax.model.results import Status
from rfjax.numerics.arrays import Array, freeze_unless, is_traced
from rfjax.search.descent import Descent, Limits, descend
from rfjax.search.optimum import Optimum, optimum
from rfjax.theory.predict import probe

_TOLERANCE = 1e-9
_MAX_WALLED = 64  # parameters, up to which each is checked against the edge of the allowed values


def _on_vectors(optimizer: Any, unravel: Callable, error: Callable[[Any], Array]) -> Any:
    """An optimiser that works on one vector, while `optimizer` sees the user's own pytree."""
    import optax

    inner = optax.with_extra_args_support(optimizer)

    def update(gradient: Array, state: Any, x: Array, value: Array) -> tuple[Array, Any]:
        tree = unravel(gradient)
        step, state = inner.update(tree, state, unravel(x), value=value, grad=tree, value_fn=error)
        return ravel_pytree(step)[0], state

    return optax.GradientTransformationExtraArgs(lambda x: inner.init(unravel(x)), update)


def _descend_along_walls(error: Callable[[Array], Array], start: Array, steps: int) -> Descent:
    """L-BFGS. Where one parameter is pressed against failed points, hold it and move the others."""

    def run(x: Array, free: Array) -> Descent:
        limits = Limits(_TOLERANCE, 4, steps)
        return descend(lambda rows: error(freeze_unless(free, rows[0]))[None], x, limits)

    def free_at(x: Array) -> Array:
        # Both sides are tried: beside a wall such as a ridge of 0, the slope may be all rounding.
        nudges = np.diag(1e-4 * np.maximum(np.abs(x), 1e-2))
        errors = [[jax.vjp(error, x + side * nudge)[0] for side in (-1, 1)] for nudge in nudges]
        return np.isfinite(errors).all(1)

    result = run(start[None], True)
    for _ in range(10):
        if not (1 < len(start) <= _MAX_WALLED and result.finished[0]):
            break
        free = free_at(result.x[0])
        if free.all() or not free.any():
            break
        along = run(result.x, free)
        away = run(along.x, True)
        gain = result.value[0] - away.value[0]
        result = away._replace(history=result.history + along.history[1:] + away.history[1:])
        if not gain > _TOLERANCE * away.value[0]:
            break
    return result


def minimize(
    build: Callable[[Any], Problem], params: Any, optimizer: Any = None, steps: int = 1000
) -> Optimum:
    """Minimise the mean test error of `build(params)` over `params`, by gradient descent.

    The search is local. A step that lands on a failed or invalid point is shortened until it does
    not, and the result is the best point that was seen. Give a positive number such as a ridge by
    its logarithm, so that steps suit its scale.

    Parameters
    ----------
    build : callable
        Maps `params` to a `Problem`, or to a batch of them, with `jax.numpy`.
    params : pytree
        The start. Its numbers are tuned, and any other leaves are kept.
    optimizer : optax.GradientTransformation, optional
        By default L-BFGS with a line search, which needs no learning rate.
    steps : int
        The most evaluations that one descent may take. It ends sooner once the error stops falling.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> import rfjax as rf
    >>> def build(log_ridge):
    ...     teacher = rf.Regression(noise=0.5)
    ...     return rf.Problem(teacher, rf.Isotropic(), "squared", 2.0, jnp.exp(log_ridge))
    >>> round(float(rf.minimize(build, 0.0).problem.ridge), 4)
    0.125
    """
    if not callable(build):
        raise TypeError(f"build must be a function from params to a Problem, got {brief(build)}")
    if not (optimizer is None or (hasattr(optimizer, "init") and hasattr(optimizer, "update"))):
        raise TypeError(
            "optimizer must be None or an Optax optimiser, such as optax.adam(0.1), got "
            f"{brief(optimizer)}"
        )
    if is_traced(params):
        raise TypeError("params must be concrete: minimize cannot run under jit, vmap or grad")
    steps = as_count("steps", steps)
    numbers, others = eqx.partition(params, lambda x: eqx.is_array_like(x) and type(x) is not bool)
    start, unravel = ravel_pytree(jax.tree.map(lambda x: as_numbers("params", x), numbers))
    if not start.size:
        raise ValueError(f"params must hold at least one number to tune, got {brief(params)}")

    def params_at(x: Array) -> Any:
        return eqx.combine(unravel(x), others)

    def mean_error(numbers: Any) -> Array:
        return jnp.mean(probe(build(eqx.combine(numbers, others))).test_error)

    def error(x: Array) -> Array:
        return mean_error(unravel(x))

    first = build(params_at(start))
    require_problem(first, "build(params)")
    if not first.size:
        return optimum(first, True, params=params_at(start), history=np.zeros(0))
    if optimizer is None:
        result = _descend_along_walls(error, np.asarray(start), steps)
    else:
        # Momentum overshoots, and takes many steps to come back.
        limits, flat = Limits(_TOLERANCE, 60, steps), _on_vectors(optimizer, unravel, mean_error)
        result = descend(lambda rows: error(rows[0])[None], np.array([start]), limits, flat)
    if np.isinf(result.value[0]):
        status = Status(int(np.max(probe(first).status)))
        raise ValueError(
            "params must start where the test error and its gradient are finite, but they are not "
            f"at {brief(params)}, where the status is {status.name}"
        )
    best = params_at(result.x[0])
    return optimum(build(best), result.finished[0], params=best, history=np.array(result.history))
