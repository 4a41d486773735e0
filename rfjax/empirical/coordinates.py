"""Coordinate ascent on the dual of a wedge loss, with shrinking (Hsieh et al., 2008).

Where the penalty is large, a few passes over the rows settle all but those on the kink. It takes
one row at a time, so it suits only a CPU, and cannot keep the balance that an intercept needs.
"""

from functools import partial
from threading import Event
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.empirical.forms import Form, Primal
from rfjax.empirical.iteration import Goal, Progress, State, in_bursts, iterate
from rfjax.empirical.linear import Method
from rfjax.empirical.steps import Task, no_rows
from rfjax.empirical.wedge import assess, without_ties
from rfjax.numerics.arrays import Array
from rfjax.numerics.fusion import as_one_kernel, stored

_PRIME = 2**31 - 1  # so that its multiples, modulo any count, shuffle the rows
_PASSES = 8  # the work between two certificates


class _Sweep(NamedTuple):
    weights: Array
    slope: Array
    rows: Array  # of which the first `live` are still worth a visit
    live: Array
    worst: Array  # the greatest distance from the kink of a row that moved


@as_one_kernel
def _ascend(features: Array, task: Task, penalty: Array, energy: Array, start: _Sweep) -> _Sweep:
    """Sweep over ever fewer rows, until they are solved or the work is spent."""
    kink, low, high = (x[0] for x in task.kernel[:3])

    def sweep(state: tuple[_Sweep, Array]) -> tuple[_Sweep, Array]:
        before, visits = state

        def visit(i: Array, now: _Sweep) -> _Sweep:
            row = before.rows[lax.rem(i * _PRIME + visits, before.live)]
            x, scale, old = features[row], task.scale[row], before.slope[row]
            distance = scale * (x @ now.weights) - task.shift[row] - kink
            new = jnp.clip(old + distance * penalty / energy[row], low, high)
            new, distance, pull = stored((new, jnp.abs(distance), scale * (new - old) / penalty))
            return _Sweep(
                now.weights - pull * x,
                lax.dynamic_update_index_in_dim(now.slope, new, row, 0),
                lax.dynamic_update_index_in_dim(now.rows, row, now.live, 0),
                now.live + ((new != old) | (distance <= before.worst)),
                jnp.maximum(now.worst, jnp.where(new != old, distance, 0.0)),
            )

        after = lax.fori_loop(0, before.live, visit, before._replace(live=0, worst=0.0))
        return after, visits + before.live + 8  # a sweep has a cost of its own

    def going(state: tuple[_Sweep, Array]) -> Array:
        return (state[0].worst > 1e-13 * task.reach) & (state[1] < _PASSES * len(features))

    return lax.while_loop(going, sweep, (start, 0))[0]


@in_bursts
def _sweeps(form: Primal, task: Task, goal: Goal, state: State, method: Method) -> State:
    before, rows, (energy, worst) = state
    # Each round takes back every row, since one may have been dropped too soon.
    everyone = np.arange(len(energy)), task.present.sum(), jnp.maximum(worst, 1e-9 * task.reach)
    start = _Sweep(before.coefficients[:-1], rows.slope, *everyone)
    weights, slope, *_, worst = _ascend(form.features, task, goal.penalty, energy, start)
    progress, rows = assess(form, task, goal, before, jnp.append(weights, 0.0), slope)
    return State(progress, rows, (energy, worst))


def coordinate_ascent(form: Form, task: Task, goal: Goal, wanted: np.ndarray, stop: Event) -> State:
    """Start from slopes of 0, and give up once the work nears that of the other methods."""
    features = np.asarray(form[0])
    energy = task.scale**2 * np.vecdot(features, features) + 1e-300
    progress = Progress.at_zero(form, wanted, 12 + min(features.shape[1:]) // 16)
    state = State(progress, no_rows(0 * energy), (energy, np.full(len(energy), np.inf)))
    advance = partial(_sweeps, form, task, goal)
    return without_ties(form, task, goal, iterate(advance, state, Method.DOUBLE, stop))
