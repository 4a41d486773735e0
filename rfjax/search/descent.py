"""Gradient descent with an Optax optimiser, on a function that may fail.

Several independent descents, the lanes, share each evaluation. The loop runs on the host and
calls the objective without `jit`. So it reuses the derivative of `predict` that JAX has compiled,
where a `jit` round each new objective would compile it again.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.numerics.arrays import Array

_MAX_TRIES = 25  # along one direction


class Limits(NamedTuple):
    """A lane ends when `patience` steps gain less than a share `tolerance` of its value."""

    tolerance: float
    patience: int
    evaluations: int


class Descent(NamedTuple):
    """Each lane's best point and value, whether it ended in time, and the first lane's values."""

    x: np.ndarray
    value: np.ndarray
    finished: np.ndarray
    history: list[float]


@cache
def _lbfgs() -> Any:
    import optax

    return optax.lbfgs(memory_size=30, linesearch=None)


@partial(jax.jit, static_argnums=0)
def _initial_state(optimizer: Any, x: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), jax.vmap(optimizer.init)(x))


@partial(jax.jit, static_argnums=0)
def _directions(
    optimizer: Any, state: Any, x: Array, value: Array, gradient: Array, moved: Array, fresh: Array
) -> tuple[Array, Any]:
    """The optimiser's steps. Only lanes that `moved` advance, and `fresh` ones forget their past."""

    def lane(
        state: Any, x: Array, value: Array, gradient: Array, moved: Array, fresh: Array
    ) -> Any:
        state = jax.tree.map(partial(jnp.where, fresh), optimizer.init(x), state)
        step, new = optimizer.update(gradient, state, x, value=value)
        return step, jax.tree.map(partial(jnp.where, moved), new, state)

    return jax.vmap(lane)(state, x, value, gradient, moved, fresh)


def descend(
    objective: Callable[[Array], Array], start: np.ndarray, limits: Limits, optimizer: Any = None
) -> Descent:
    """Minimise from each row of `start`. `objective` maps rows to values, NaN where it fails.

    By default the optimiser is L-BFGS, whose steps are cut or stretched to meet the weak Wolfe
    conditions. Another optimiser's steps are taken as they come, and cut only where they fail.
    """
    searching, optimizer = optimizer is None, optimizer or _lbfgs()

    def evaluate(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, pull_back = jax.vjp(objective, x)
        value, gradient = np.array(value), np.array(pull_back(np.ones(len(x)))[0])
        usable = np.isfinite(value) & np.isfinite(gradient).all(1)
        return np.where(usable, value, np.inf), np.where(usable[:, None], gradient, 0.0)

    x, lanes = start.copy(), len(start)
    value, gradient = evaluate(x)
    best_x, best, mark, history = x.copy(), value.copy(), value.copy(), [float(value[0])]
    state, step = _initial_state(optimizer, x), np.zeros_like(x)
    active, moved, fresh = np.isfinite(value), np.ones(lanes, bool), np.ones(lanes, bool)
    # The length to try lies between one that was too short and one that was too long.
    length, short, long, tries, idle = np.zeros((5, lanes))

    for _ in range(limits.evaluations):
        if moved.any():
            steps, state = _directions(optimizer, state, x, value, gradient, moved, fresh & moved)
            step[moved] = np.asarray(steps)[moved]
            reach = np.maximum(np.abs(x).max(1), 1.0) / (np.abs(step).max(1) + 1e-300)
            length[moved] = np.minimum(reach[moved], 1.0) if searching else 1.0
            short[moved], long[moved], tries[moved] = 0.0, np.inf, 0
        slope = (gradient * step).sum(1)
        active &= gradient.any(1)
        if not active.any():
            break

        trial = x + np.where(active, length, 0.0)[:, None] * step
        new_value, new_gradient = evaluate(trial)
        tries += 1
        too_long, too_short = np.isinf(new_value), np.zeros(lanes, bool)
        if searching:
            too_long |= ~(new_value < value + 1e-4 * length * np.minimum(slope, 0.0))
            too_short = ~too_long & ((new_gradient * step).sum(1) < 0.9 * slope)
        # A search that closes in on a kink, or on a wall of failed points, takes what it has.
        cornered = too_short & ((long < 1.05 * length) | (tries >= _MAX_TRIES))
        taken = active & ~too_long & (~too_short | cornered)
        hopeless = (tries >= 2 * _MAX_TRIES) | searching & ~(
            -slope * length > 1e-14 * np.abs(value)
        )
        stuck = active & too_long & hopeless

        better = active & (new_value < best)
        best_x[better], best[better] = trial[better], new_value[better]
        x[taken], value[taken], gradient[taken] = (
            trial[taken],
            new_value[taken],
            new_gradient[taken],
        )
        history += [float(value[0])] * int(taken[0])
        gained = best < mark * (1 - limits.tolerance)
        mark[gained] = best[gained]
        idle = np.where(gained, 0, idle + (taken | stuck))
        active &= (idle < limits.patience) & ~(stuck & (fresh | (not searching)))

        moved = taken | stuck
        fresh = np.where(moved, stuck | cornered, fresh)
        short, long = np.where(too_short, length, short), np.where(too_long, length, long)
        between = np.where(short > 0, (short + long) / 2, long / 4)
        length = np.where(np.isinf(long), 4 * length, between)
    return Descent(best_x, best, ~active, history)
