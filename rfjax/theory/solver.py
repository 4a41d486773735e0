"""Solve the saddle equations by Newton's method, with continuation as its safeguard.

It starts from a guess. If that fails, it follows the solution from a large ridge and a blurred loss
down to the problem. Then it doubles the quadrature until the solution stops moving, so convergence
covers the integrals too.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from rfjax.numerics.arrays import Array
from rfjax.theory.guess import Trail, first_guess
from rfjax.theory.newton import Step, advance, newton_step
from rfjax.theory.saddle import Saddle, Setting, State

TOLERANCE = 1e-5  # on the last step, which is then taken: the error left is near its square
MAX_PIECES = 32
MAX_STEPS = 400
JITTER = 1e-10  # times the labels' size; it moves a regular solution by its square


class Solution(NamedTuple):
    x: Array
    setting: Setting
    residual: Array
    converged: Array  # 1 or 0
    # The `State`, and its derivatives in log λ and log jitter, which tell degenerate cases apart.
    state: Array
    by_ridge: Array
    by_jitter: Array


class _Path(NamedTuple):
    """From an easy problem at 0 to the real one at 1: their log ridge and jitter, and guesses."""

    start: Array
    end: Array
    easy_guess: Array
    guess: Array


class _Search(NamedTuple):
    """The iteration's memory."""

    x: Array
    place: Array  # on the path
    tries: Array  # steps at this place, or −1 once the real problem is solved
    borrowed: Array  # 1 while x stems from a neighbour's solution
    # The last point that was solved on the path, the path's direction there, and the next stride.
    anchor: Array
    anchor_place: Array
    direction: Array
    stride: Array
    pieces: Array
    steps: Array
    # What the last step found.
    length: Array
    verified: Array
    states: Array


def _prepare(saddle: Saddle) -> tuple[Saddle, Setting, _Path]:
    """Fit the solver's choices to the sizes of the labels, the features and the loss."""
    teacher, largest = saddle.teacher, saddle.spectrum.extremes()[1]
    moments, mirrored = teacher.label_moments(), teacher.is_symmetric()
    # An intercept absorbs the mean of real labels, which then counts only through its rounding.
    absorbed = (saddle.has_intercept > 0) & (teacher.task == "regression")
    scale = jnp.sqrt(moments[2] + jnp.where(absorbed, 1e-8, 1.0) * moments[0] ** 2) + 1e-30
    # By symmetry the intercept is 0.
    saddle = saddle.unchecked(has_intercept=jnp.where(mirrored, 0.0, saddle.has_intercept))
    # A huge ridge shrinks the predictions, and the jitter must stay far below them, but above the
    # rounding of an intercept.
    most = jnp.where(saddle.has_intercept, 10, 1e6)
    jitter = JITTER * scale / jnp.clip(1e-3 * saddle.ridge / largest, 1.0, most)
    # The curvature of the squared loss that pulls as hard as ours on a prediction of 0.
    misfits = np.array([-0.01] if teacher.task == "classification" else [-1.0, 1.0]) * scale
    steepness = jnp.abs(saddle.kernel.slope(misfits)).max() / scale
    steepness = jnp.where(steepness > 0, steepness, 1 / scale)
    # At the interpolation threshold a tiny ridge magnifies the quadrature's error.
    critical = jnp.abs(saddle.spectrum.rank() / saddle.samples_per_dim - 1) < 1e-4
    pieces = jnp.where(critical & (saddle.ridge < 1e-9 * largest), 4.0, 1.0)

    def guess(ridge: Array, jitter: Array) -> Array:
        return first_guess(saddle.unchecked(ridge=ridge), moments, steepness, jitter)

    ends = jnp.array([[largest * steepness, scale], [saddle.ridge, jitter]])
    setting = Setting(jitter, moments[0] * saddle.has_intercept, scale, pieces, 1.0 * mirrored)
    return saddle, setting, _Path(*jnp.log(ends), *jax.vmap(guess)(*ends.T))


def _follow(path: _Path, search: _Search, step: Step, arrived: Array) -> _Search:
    """Take the step, or move along the path: on after a success, and back after a failure."""
    place, tries, lost = search.place, search.tries, search.anchor_place < 0
    passed = (place < 1) & (step.length < 0.1)
    patience = jnp.where(lost, jnp.where(place == 1, 45, 100), jnp.where(place == 1, 10, 6))
    stuck = ~jnp.isfinite(step.length) | ((tries >= 2) & step.jumps) | (tries >= patience)
    # A neighbour's solution that does not help at once is dropped, so it cannot cause a failure.
    misled = (search.borrowed > 0) & ~arrived & ~(step.length < 0.5 ** (tries + 1))
    failed = ~arrived & ~passed & ~misled & stuck

    direction = (step.drift * (path.end - path.start)).sum(1)
    anchor = jnp.where(passed, step.moved, search.anchor)
    anchor_place = jnp.where(passed, place, search.anchor_place)
    direction = jnp.where(passed, direction, search.direction)
    growth = jnp.where(passed & (tries < 3), 2.0, jnp.where(failed & ~lost, 0.25, 1.0))
    stride = jnp.minimum(search.stride * growth, 1 - anchor_place)
    target = jnp.where(stride >= 1 - anchor_place, 1.0, anchor_place + stride)
    restart, leaves = failed & lost, passed | failed
    predicted = jnp.where(restart, path.easy_guess, advance(anchor, stride * direction))
    return search._replace(
        x=jnp.where(misled, path.guess, jnp.where(leaves, predicted, step.moved)),
        place=jnp.where(restart, 0.0, jnp.where(leaves, target, place)),
        tries=jnp.where(arrived, -1.0, jnp.where(leaves | misled, 0.0, tries + 1)),
        borrowed=search.borrowed * ~(arrived | misled),
        anchor=anchor,
        anchor_place=anchor_place,
        direction=direction,
        stride=stride,
    )


def _is_confirmed(step: Step, earlier: Array, scale: Array) -> Array:
    """Whether a step is sound, and leaves the training errors of the `earlier` states unmoved."""
    states = State(*step.states[:, 0]), State(*earlier[:, 0])
    now, before = jnp.array([[state.train_loss, state.train_error] for state in states])
    floor = 1e-4 * jnp.minimum(scale, 1.0) ** 2
    unmoved = jnp.abs(now - before) < (TOLERANCE + step.rounding) * (jnp.abs(now) + floor)
    return unmoved.all() & (step.mass_error < 1e-7 + step.rounding) & (step.noise < TOLERANCE)


def solve(saddle: Saddle, wanted: Array, trail: Trail) -> tuple[Solution, Trail]:
    """Solve the saddle equations at a ridge above 0, unless the point is not `wanted`."""
    saddle, setting, path = _prepare(saddle)
    coarsest = setting.pieces

    def iterate(search: _Search) -> _Search:
        logs = path.end + (1 - search.place) * (path.start - path.end)
        step = newton_step(saddle, setting._replace(pieces=search.pieces), search.x, logs)
        checking = search.pieces > coarsest
        close = step.length < jnp.where(checking, TOLERANCE, 3e-4) + step.rounding
        arrived = (search.place == 1) & close
        at_once = arrived & checking & (search.tries == 0)
        return _follow(path, search, step, arrived)._replace(
            steps=search.steps + 1,
            length=step.length,
            verified=1.0 * (at_once & _is_confirmed(step, search.states, setting.scale)),
            states=step.states,
        )

    def unfinished(search: _Search) -> Array:
        affordable = (search.pieces / coarsest) ** saddle.teacher.integrals <= MAX_PIECES
        return wanted & (search.verified == 0) & affordable & (search.steps < MAX_STEPS)

    def refine(search: _Search) -> _Search:
        tries = jnp.where(unfinished(search), 0.0, -1.0)
        search = search._replace(
            pieces=2 * search.pieces, tries=tries, anchor_place=-1.0, stride=0.05
        )
        return _while(lambda s: (s.tries >= 0) & (s.steps < MAX_STEPS), iterate, search)

    coupling = saddle.spectrum.coupling()
    size = jnp.abs(coupling * path.guess[0]) + jnp.exp(path.guess[1])
    units = jnp.stack([size / (coupling + 1e-100), 1.0, size, 1.0])
    near = trail.corrected(path.guess, units)
    borrowed = jnp.isfinite(near).all()
    x, blank = jnp.where(borrowed, near, path.guess), jnp.zeros((len(State._fields), 3))
    begun = _Search(x, 1.0, 0.0, borrowed, x, 0.0, x, 0.0, coarsest / 2, 0.0, 0.0, 0.0, blank)
    found = _while(unfinished, refine, begun)
    setting = setting._replace(pieces=found.pieces)
    solution = Solution(found.x, setting, found.length, found.verified, *found.states.T)
    return solution, trail.extended(jnp.where(found.verified, path.guess, jnp.nan), found.x, units)


def _while(condition: Callable, body: Callable, start: _Search) -> _Search:
    """`lax.while_loop` on one flat vector: under `vmap` each leaf compiles its own kernels."""
    flat, unravel = ravel_pytree(jax.tree.map(lambda x: jnp.asarray(x, float), start))
    return unravel(
        lax.while_loop(
            lambda flat: condition(unravel(flat)),
            lambda flat: ravel_pytree(body(unravel(flat)))[0],
            flat,
        )
    )
