"""Choose among equally good fits, which losses with straight pieces can have.

An optimal dual point g describes them all: a fit is optimal if g is a subgradient at every row.
"""

import jax.numpy as jnp
import numpy as np

from rfjax.empirical.attempts import Attempts, Solution
from rfjax.empirical.design import View
from rfjax.empirical.devices import per_trial
from rfjax.empirical.steps import Constraint, Task
from rfjax.numerics.arrays import Array

# Slopes this close count as equal, and an interval this long as endless, relative to their scales.
_SAME_SLOPE, _ENDLESS = 1e-7, 1e5


@per_trial
def _level_sets(task: Task, prediction: Array, slope: Array) -> Array:
    """For each row, the ends of the interval of arguments on which `slope` is a subgradient."""
    nudge = _SAME_SLOPE * jnp.abs(slope).max() * jnp.array([[-1.0], [1.0]])
    v = 10 * _ENDLESS * task.reach / (nudge[1, 0] + 1e-100)
    argument = task.argument(prediction)
    ends = task.kernel.prox(argument + v * (slope + nudge), v).point
    endless = (jnp.abs(ends - argument) > _ENDLESS * task.reach) | ~task.present
    return jnp.where(endless, jnp.array([[-jnp.inf], [jnp.inf]]), ends)


def _bounds(attempts: Attempts, solution: Solution) -> np.ndarray:
    prediction = solution.prediction - attempts.level[:, None]
    return np.asarray(_level_sets(attempts.task, prediction, solution.slope)).swapaxes(0, 1)


def least_norm(attempts: Attempts, solution: Solution, view: View, wanted: np.ndarray) -> None:
    """Replace unpenalised fits by the tied one of least norm, which a vanishing ridge picks."""
    if not (wanted := wanted & (attempts.shape.low < np.inf)).any():
        return
    low, high = _bounds(attempts, solution)
    pinned = high - low < 1e-3 * attempts.task.reach[:, None]
    if not (wanted := wanted & ~attempts.has_full_rank(view, pinned)).any():
        return
    # The present fit meets these bounds exactly, so that some fit does.
    argument = attempts.task.argument(solution.prediction - attempts.level[:, None])
    low = np.where(pinned, argument, np.fmin(low, argument))
    high = np.where(pinned, argument, np.fmax(high, argument))
    smallest = attempts.blank()
    attempts.constrain(smallest, view, Constraint(low, high), wanted)
    found = ~smallest.unsolved
    for name in ("weights", "intercept", "prediction"):
        getattr(solution, name)[found] = getattr(smallest, name)[found]


def settle_intercept(
    attempts: Attempts, solution: Solution, penalty: np.ndarray, wanted: np.ndarray
) -> None:
    """Make a constant fit exactly constant, and put the intercept in the middle of its interval."""
    if not wanted.any():
        return
    task, rows = attempts.task, attempts.rows
    prediction = solution.prediction[:, :rows]
    # Weights that only a large penalty keeps small still pull on the rows.
    pull = penalty * np.linalg.norm(solution.weights, axis=1)
    most = np.sqrt(attempts.design.row_energy(attempts.width)) * np.linalg.norm(
        solution.slope, axis=1
    )
    constant = wanted & (np.ptp(prediction, axis=1) < 1e-7 * task.reach) & (pull < 1e-6 * most)
    solution.intercept[constant] = prediction[constant].mean(1)
    solution.weights[constant], prediction[constant] = 0.0, solution.intercept[constant, None]

    argument = task.argument(solution.prediction - attempts.level[:, None])
    with np.errstate(divide="ignore", invalid="ignore"):
        shifts = (_bounds(attempts, solution) - argument) / task.scale
        down, up = shifts.min(0).max(1), shifts.max(0).min(1)
        loose = wanted & np.isfinite(up - down) & (up - down > 1e-5 * task.reach)
    middle = (down[loose] + up[loose]) / 2
    solution.intercept[loose] += middle
    solution.prediction[loose] += middle[:, None]
