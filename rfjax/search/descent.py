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

_MAX_TRIES = 40  # along one direction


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
    """The optimiser's steps. Only lanes that `moved` advance, and `fresh` ones start anew."""

    def lane(
        state: Any, x: Array, value: Array, gradient: Array, moved: Array, fresh: Array
    ) -> Any:
        state = jax.tree.map(partial(jnp.where, fresh), optimizer.init(x), state)
        step, new = optimizer.update(gradient, state, x, value=value)
        return step, jax.tree.map(partial(jnp.where, moved), new, state)

    return jax.vmap(lane)(state, x, value, gradient, moved, fresh)


class _Line:
    """A search along each lane's step, for a `length` between one too `short` and one too `long`.

    Its verdicts say which lanes take the trial, which do so only for want of a better one, and
    which are stuck.
    """

    def __init__(self, lanes: int) -> None:
        self.length, self.short, self.long, self.lowest, self.tries = np.zeros((5, lanes))

    def begin(self, lanes: Array, value: Array, length: Array) -> None:
        self.length[lanes], self.lowest[lanes] = length[lanes], value[lanes]
        self.short[lanes], self.long[lanes], self.tries[lanes] = 0.0, np.inf, 0

    def any_finite(self, new_value: Array) -> tuple[Array, Array, Array]:
        failed = np.isinf(new_value)
        self.length, self.tries = self.length / 4, self.tries + 1
        return ~failed, np.zeros_like(failed), failed & (self.tries >= _MAX_TRIES)

    def wolfe(
        self, value: Array, new_value: Array, slope: Array, new_slope: Array
    ) -> tuple[Array, Array, Array]:
        cornered = self.length == self.short
        enough = np.minimum(value + 1e-4 * self.length * slope, self.lowest)
        too_long = ~cornered & ~(new_value < enough)
        too_short = ~cornered & ~too_long & (new_slope < 0.9 * slope)
        self.short = np.where(too_short, self.length, self.short)
        self.lowest = np.where(too_short, new_value, self.lowest)
        self.long = np.where(too_long, self.length, self.long)
        self.tries += 1

        spent = (self.tries >= _MAX_TRIES) | ~(-slope * self.length > 1e-14 * value)
        between = np.where(self.short > 0, (self.short + self.long) / 2, self.long / 4)
        self.length = np.where(np.isinf(self.long), 4 * self.length, between)
        # At a kink, or at a wall of failed points, no length is right: go back to the best one.
        closed = (self.short > 0) & ((self.long < 1.05 * self.short) | (self.tries >= _MAX_TRIES))
        self.length = np.where(closed, self.short, self.length)
        return ~too_long & ~too_short, cornered, too_long & spent & (self.short == 0)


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
    negligible = 1e-6 * limits.tolerance * np.nan_to_num(value, posinf=0.0)
    state, step, idle = _initial_state(optimizer, x), np.zeros_like(x), np.zeros(lanes)
    active, moved, fresh = np.isfinite(value), np.ones(lanes, bool), np.ones(lanes, bool)
    line = _Line(lanes)

    for _ in range(limits.evaluations):
        if moved.any():
            steps, state = _directions(optimizer, state, x, value, gradient, moved, fresh & moved)
            step[moved] = np.asarray(steps)[moved]
            reach = np.maximum(np.abs(x).max(1), 1.0) / np.maximum(np.abs(step).max(1), 1e-100)
            line.begin(moved, value, np.minimum(reach, 1.0) if searching else np.ones(lanes))
        active &= gradient.any(1)
        if not active.any():
            break

        trial = x + np.where(active, line.length, 0.0)[:, None] * step
        new_value, new_gradient = evaluate(trial)
        if searching:
            slopes = (gradient * step).sum(1), (new_gradient * step).sum(1)
            taken, cornered, stuck = line.wolfe(value, new_value, *slopes)
        else:
            taken, cornered, stuck = line.any_finite(new_value)
        taken, better = active & taken, active & (new_value < best)
        best_x[better], best[better] = trial[better], new_value[better]
        for old, new in ((x, trial), (value, new_value), (gradient, new_gradient)):
            old[taken] = new[taken]
        if taken[0]:
            history.append(float(value[0]))

        gained, moved = best < mark * (1 - limits.tolerance) - negligible, taken | stuck
        mark, idle = np.where(gained, best, mark), np.where(gained, 0, idle + moved)
        # L-BFGS gets a second chance, without the curvature that it has learned.
        active &= (idle < limits.patience) & ~(stuck & (fresh | (not searching)))
        fresh = np.where(moved, stuck | cornered, fresh)
    return Descent(best_x, best, ~active, history)
