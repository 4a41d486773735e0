"""Newton's method on the saddle equations, with continuation as its safeguard.

A step in τ and the outer variables together is the outer Newton step, differentiated through the
inner sup. It starts from the squared loss's solution. If that fails, it follows the solution from
a large ridge and a blurred loss down to the problem. Then it doubles the quadrature until the
solution stops moving, so convergence covers the integrals too.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from rfjax.numerics.arrays import Array
from rfjax.numerics.linear import linear_solve
from rfjax.numerics.roots import with_derivative
from rfjax.theory.saddle import Saddle, Setting, State, curvature_shift, equations

TOLERANCE = 1e-5  # on the last step, which is then taken: the error left is near its square
MAX_PIECES = 32
MAX_STEPS = 400
JITTER = 1e-10  # times the labels' size; it moves a regular solution by its square
_ROUNDING = 2e-16 * np.eye(4)[:, 1::2]  # in the two equations that are logarithms


class Solution(NamedTuple):
    x: Array
    setting: Setting
    residual: Array
    converged: Array  # 1 or 0
    # The `State`, and its derivatives in log λ and log jitter, which tell degenerate cases apart.
    state: Array
    by_ridge: Array
    by_jitter: Array


def _first_guess(saddle: Saddle, moments: tuple, steepness: Array, jitter: Array) -> Array:
    """The solution for a squared loss this steep, on half the data if ours is one-sided."""
    mean, covariance, spread = moments
    power = spread + (1 - saddle.has_intercept) * mean**2
    spectrum, alpha, shift = saddle.spectrum, saddle.samples_per_dim, curvature_shift(saddle)
    low, high = saddle.kernel.minimisers()
    active = jnp.where(jnp.isfinite(low) & jnp.isfinite(high), 1.0, 0.5)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        tau = jnp.exp(middle) - shift
        above = tau * (1 / steepness + spectrum.response(saddle.ridge, tau)[1] / alpha) > active
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    _, log_tau = lax.fori_loop(0, 16, halve, (jnp.log(shift), jnp.log(shift + steepness)))
    tau = jnp.exp(log_tau) - shift
    (stiffness, v), (bias, dv) = with_derivative(lambda t: spectrum.response(saddle.ridge, t), tau)
    drive = tau * covariance / (stiffness + spectrum.coupling() * tau)
    overlap, intercept = spectrum.coupling() * drive, mean * saddle.has_intercept
    misfit = power - 2 * overlap * covariance + overlap**2
    feedback = -dv / alpha * active / (1 / steepness + v / alpha) ** 2
    variance = overlap * drive * bias + feedback * jnp.maximum(misfit + jitter**2, 1e-4 * power)
    variance /= jnp.maximum(1 - feedback, jnp.where(active < 1, 0.2, 0.01))
    # A one-sided loss does not hold wide margins back, so its weights are larger.
    return jnp.stack([drive / active, jnp.log(variance / active) / 2, intercept, log_tau])


def _advance(x: Array, step: Array) -> Array:
    """Take a step. M and b keep pace with β, as they do where the whole solution is rescaled."""
    growth = step[1]
    stretch = jnp.where(jnp.abs(growth) < 1e-8, 1.0, jnp.expm1(growth) / growth)
    return x + step * jnp.stack([stretch, 1.0, stretch, 1.0])


class _Search(NamedTuple):
    """The iteration's memory. The path runs from an easy problem at 0 to the real one at 1."""

    x: Array
    place: Array
    tries: Array  # steps at this place, or −1 once the real problem is solved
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
    state: Array  # columns: `state`, `by_ridge` and `by_jitter` of a `Solution`


def solve(saddle: Saddle, wanted: Array) -> Solution:
    """Solve the saddle equations at a ridge above 0, unless the point is not `wanted`."""
    teacher, spectrum = saddle.teacher, saddle.spectrum
    moments = teacher.label_moments()
    largest, coupling = spectrum.extremes()[1], spectrum.coupling()
    # An intercept absorbs the mean of real labels, which then counts only through its rounding.
    absorbed = (saddle.has_intercept > 0) & (teacher.task == "regression")
    scale = jnp.sqrt(moments[2] + jnp.where(absorbed, 1e-8, 1.0) * moments[0] ** 2) + 1e-30
    mirrored = teacher.is_symmetric()
    # By symmetry the intercept is 0.
    saddle = saddle.unchecked(has_intercept=jnp.where(mirrored, 0.0, saddle.has_intercept))
    # A huge ridge shrinks the predictions, and the jitter must stay far below them, but above the
    # rounding of an intercept.
    shrinkage = jnp.clip(
        1e-3 * saddle.ridge / largest, 1.0, jnp.where(saddle.has_intercept, 10, 1e6)
    )
    jitter = JITTER * scale / shrinkage
    # The curvature of the squared loss that pulls as hard as ours on a prediction of 0.
    misfits = np.array([-0.01] if teacher.task == "classification" else [-1.0, 1.0]) * scale
    steepness = jnp.abs(saddle.kernel.slope(misfits)).max() / scale
    steepness = jnp.where(steepness > 0, steepness, 1 / scale)
    easy_ridge = largest * steepness
    end, start = ends = jnp.log(jnp.array([[saddle.ridge, jitter], [easy_ridge, scale]]))
    setting = Setting(jitter, moments[0] * saddle.has_intercept, scale, 1.0, 1.0 * mirrored)
    first, easy = jax.vmap(
        lambda ridge, jitter: _first_guess(
            saddle.unchecked(ridge=ridge), moments, steepness, jitter
        )
    )(*jnp.exp(ends).T)

    def iterate(search: _Search) -> _Search:
        x, place, tries = search.x, search.place, search.tries

        def system(y: Array) -> tuple[Array, Array]:
            ridge, jitter = jnp.exp(y[4:])
            here = setting._replace(jitter=jitter, pieces=search.pieces)
            values = equations(y[:4], saddle.unchecked(ridge=ridge), here)
            return values, values

        logs = end + (1 - place) * (start - end)
        jacobian, values = jax.jacfwd(system, has_aux=True)(jnp.append(x, logs))
        # Columns: the Newton step, and how the solution moves with log λ and with log jitter.
        causes = jnp.column_stack([values, jacobian[:, 4:]])
        moves = -linear_solve(jacobian[:4, :4], jnp.column_stack([causes[:4], _ROUNDING]))
        moves, noise = moves[:, :3], jnp.abs(moves[1::2, 3:]).max()
        step, state = moves[:, 0], State(*values[4:])

        blurred = jnp.sqrt(state.orthogonal_norm**2 + jnp.exp(2 * logs[1]))
        reach = jnp.maximum(jnp.abs(state.overlap) + blurred, scale)
        units = jnp.array([[blurred, 1.0, blurred, 1.0], [3 * reach, 1.5, reach, 3.0]])
        length, excess = (jnp.abs(step * jnp.stack([coupling, 1.0, 1.0, 1.0])) / units).max(1)
        moved = _advance(x, step / jnp.maximum(excess, 1.0))

        checking = search.pieces > coarsest
        # Where β is as small as the jitter, few digits of M and b are left to resolve it.
        offsets = jnp.abs(state.overlap) + jnp.abs(state.intercept) + 0.01 * scale
        rounding = jnp.minimum(1e-11 * offsets / blurred, 1e-2)
        arrived = (place == 1) & (length < jnp.where(checking, TOLERANCE, 3e-4) + rounding)
        passed = (place < 1) & (length < 0.1)
        lost = search.anchor_place < 0
        patience = jnp.where(lost, jnp.where(place == 1, 45, 100), jnp.where(place == 1, 10, 6))
        # With no data near a kink, the intercept only jumps to and fro across it.
        jumping = (tries >= 2) & (jnp.abs(step[2]) > 1e9 * reach)
        failed = ~arrived & ~passed & (~jnp.isfinite(length) | jumping | (tries >= patience))

        # `equations` holds the shift of τ fixed, but along the path it follows the ridge.
        shifting = (1 - state.mean_curvature * jnp.exp(-x[3])) * (end - start)[0]
        direction = (moves[:, 1:] * (end - start)).sum(1) + shifting * (np.arange(4) == 3)
        anchor = jnp.where(passed, moved, search.anchor)
        anchor_place = jnp.where(passed, place, search.anchor_place)
        direction = jnp.where(passed, direction, search.direction)
        growth = jnp.where(passed & (tries < 3), 2.0, jnp.where(failed & ~lost, 0.25, 1.0))
        stride = jnp.minimum(search.stride * growth, 1 - anchor_place)
        target = jnp.where(stride >= 1 - anchor_place, 1.0, anchor_place + stride)
        restart = failed & lost
        predicted = jnp.where(restart, easy, _advance(anchor, stride * direction))

        states = causes[4:] + sum(jacobian[4:, i, None] * moves[i] for i in range(4))
        # Doubling the quadrature must leave both the point and the training errors where they were.
        now, before = State(*states[:, 0]), State(*search.state[:, 0])
        errors = jnp.array([[x.train_loss, x.train_error] for x in (now, before)])
        floor = 1e-4 * jnp.minimum(scale, 1.0) ** 2
        settled = jnp.abs(errors[0] - errors[1]) < (TOLERANCE + rounding) * (abs(errors[0]) + floor)
        unmoved = checking & (tries == 0) & settled.all()
        sound = (jnp.abs(state.mass - 1) < 1e-7 + rounding) & (noise < TOLERANCE)
        return _Search(
            jnp.where(passed | failed, predicted, moved),
            jnp.where(restart, 0.0, jnp.where(passed | failed, target, place)),
            jnp.where(arrived, -1.0, jnp.where(passed | failed, 0.0, tries + 1)),
            anchor,
            anchor_place,
            direction,
            stride,
            search.pieces,
            search.steps + 1,
            length,
            1.0 * (arrived & unmoved & sound),
            states,
        )

    def unfinished(search: _Search) -> Array:
        affordable = (search.pieces / coarsest) ** teacher.integrals <= MAX_PIECES
        return wanted & (search.verified == 0) & affordable & (search.steps < MAX_STEPS)

    def refine(search: _Search) -> _Search:
        tries = jnp.where(unfinished(search), 0.0, -1.0)
        search = search._replace(
            pieces=2 * search.pieces, tries=tries, anchor_place=-1.0, stride=0.05
        )
        return _while(
            lambda search: (search.tries >= 0) & (search.steps < MAX_STEPS), iterate, search
        )

    # At the interpolation threshold a tiny ridge magnifies the quadrature's error.
    critical = jnp.abs(spectrum.rank() / saddle.samples_per_dim - 1) < 1e-4
    coarsest = jnp.where(critical & (saddle.ridge < 1e-9 * largest), 4.0, 1.0)
    blank = jnp.zeros((len(State._fields), 3))
    begun = _Search(first, 1.0, 0.0, first, 0.0, first, 0.0, coarsest / 2, 0.0, 0.0, 0.0, blank)
    found = _while(unfinished, refine, begun)
    setting = setting._replace(pieces=found.pieces)
    return Solution(found.x, setting, found.length, found.verified, *found.state.T)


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
