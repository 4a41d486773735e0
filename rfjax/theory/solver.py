"""Newton's method on the saddle equations, with continuation as its safeguard.

A step in τ and the outer variables together is the outer Newton step, differentiated through the
inner sup. It starts from the squared loss's solution. If that fails, it follows the solution from
a large ridge and a blurred loss down to the problem. Then it doubles the quadrature until the
solution stops moving, so convergence covers the integrals too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rfjax.numerics.arrays import Array
from rfjax.numerics.linear import inverse
from rfjax.numerics.roots import with_derivative
from rfjax.theory.saddle import Means, Saddle, Setting, State, curvature_shift, equations

TOLERANCE = 1e-5  # on the last step, which is then taken: the error left is near its square
MAX_PIECES = 32
MAX_STEPS = 400
JITTER = 1e-10  # times the labels' size; it moves a regular solution by its square


class Solution(NamedTuple):
    x: Array
    setting: Setting
    state: State
    residual: Array
    converged: Array
    # The state's derivatives in log λ and in log jitter, which tell the degenerate cases apart.
    by_ridge: State
    by_jitter: State
    steps: Array


def _first_guess(saddle: Saddle, moments: tuple[Array, Array, Array], jitter: Array) -> Array:
    """The solution for a squared loss. If the real loss is one-sided, it acts on half the data."""
    mean, covariance, power = moments
    spectrum, alpha, shift = saddle.spectrum, saddle.samples_per_dim, curvature_shift(saddle)
    low, high = saddle.kernel.minimisers()
    active = jnp.where(jnp.isfinite(low) & jnp.isfinite(high), 1.0, 0.5)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        tau = jnp.exp(middle) - shift
        above = tau * (1 + spectrum.response(saddle.ridge, tau)[1] / alpha) > active
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    _, log_tau = lax.fori_loop(0, 16, halve, (jnp.log(shift), jnp.log(shift + 1)))
    tau = jnp.exp(log_tau) - shift
    (stiffness, v), (bias, dv) = with_derivative(lambda t: spectrum.response(saddle.ridge, t), tau)
    drive = tau * covariance / (stiffness + spectrum.coupling() * tau)
    overlap, intercept = spectrum.coupling() * drive, mean * saddle.has_intercept
    misfit = power - 2 * overlap * covariance + overlap**2 - intercept**2
    feedback = -dv / alpha * active / (1 + v / alpha) ** 2
    variance = overlap * drive * bias + feedback * jnp.maximum(misfit + jitter**2, 1e-4 * power)
    variance /= jnp.maximum(1 - feedback, jnp.where(active < 1, 0.2, 0.01))
    return jnp.stack([drive, jnp.log(variance) / 2, intercept, log_tau])


def _advance(x: Array, step: Array) -> Array:
    """Take a step. M and b keep pace with β, as they do where the whole solution is rescaled."""
    growth = step[1]
    stretch = jnp.where(jnp.abs(growth) < 1e-8, 1.0, jnp.expm1(growth) / growth)
    return x + step * jnp.stack([stretch, 1.0, stretch, 1.0])


class _Search(NamedTuple):
    """The iteration's memory. The path runs from an easy problem at 0 to the real one at 1."""

    x: Array
    place: Array
    tries: Array
    # The last point that was solved on the path, the path's direction there, and the next stride.
    anchor: Array
    anchor_place: Array
    direction: Array
    stride: Array
    arrived: Array
    solution: Solution


def solve(saddle: Saddle, wanted: Array) -> Solution:
    """Solve the saddle equations at a ridge above 0, unless the point is not `wanted`."""
    moments = saddle.teacher.label_moments()
    scale = jnp.sqrt(moments[2]) + 1e-30
    largest = saddle.spectrum.extremes()[1]
    # A huge ridge shrinks the predictions, and the jitter must stay far below them.
    jitter = JITTER * scale / jnp.clip(1e-3 * saddle.ridge / largest, 1.0, 1e3)
    end = jnp.log(jnp.stack([saddle.ridge, jitter]))
    start = jnp.log(
        jnp.stack([jnp.maximum(saddle.ridge, largest / jnp.maximum(scale, 1.0)), scale])
    )
    setting = Setting(jitter, moments[0] * saddle.has_intercept, scale, jnp.array(1))

    def at(logs: Array, pieces: Array) -> tuple[Saddle, Setting]:
        ridge, jitter = jnp.exp(logs)
        return saddle.unchecked(ridge=ridge), setting._replace(jitter=jitter, pieces=pieces)

    def guess(logs: Array) -> Array:
        return _first_guess(at(logs, 1)[0], moments, jnp.exp(logs[1]))

    first, easy = jax.vmap(guess)(jnp.stack([end, start]))

    def iterate(search: _Search) -> _Search:
        x, place, pieces = search.x, search.place, search.solution.setting.pieces
        logs = end + (1 - place) * (start - end)

        def system(y: Array) -> tuple[tuple[Array, State], tuple[Array, State]]:
            result = equations(y[:4], *at(y[4:], pieces))
            return result, result

        (jacobian, state_jacobian), (residuals, state) = jax.jacfwd(system, has_aux=True)(
            jnp.append(x, logs)
        )
        blurred = jnp.hypot(state.orthogonal_norm, jnp.exp(logs[1]))
        # Where the loss is linear over all the data, the intercept's equation has no slope.
        lean = 1e-14 * jnp.sqrt(state.means.square) / scale
        solver = -inverse(jacobian[:, :4].at[2, 2].add(lean))
        step, (by_ridge, by_jitter) = solver @ residuals, (solver @ jacobian[:, 4:]).T
        # `equations` holds the shift of τ fixed, but along the path it follows the ridge.
        path = jnp.stack(
            [by_ridge.at[3].add(1 - state.mean_curvature / jnp.exp(x[3])), by_jitter], 1
        )

        coupling, size = saddle.spectrum.coupling(), jnp.hypot(state.overlap, blurred)
        length = jnp.abs(step * jnp.stack([coupling / blurred, 1.0, 1 / blurred, 1.0])).max()
        rounding = 1e-14 * (size + jnp.abs(state.intercept) + scale) / jnp.maximum(blurred, jitter)
        tolerance = TOLERANCE + jnp.minimum(10 * rounding, 1e-3)
        reach = jnp.maximum(size, scale)
        excess = jnp.abs(step * jnp.stack([coupling / reach / 3, 1 / 1.5, 1 / reach, 1 / 3])).max()
        moved = _advance(x, step / jnp.maximum(excess, 1.0))

        arrived = (place == 1) & (length < tolerance)
        passed = (place < 1) & (length < 0.1)
        lost = search.anchor_place < 0
        patience = jnp.where(lost, jnp.where(place == 1, 30, 100), jnp.where(place == 1, 10, 6))
        failed = ~arrived & ~passed & (~jnp.isfinite(length) | (search.tries >= patience))

        anchor = jnp.where(passed, moved, search.anchor)
        anchor_place = jnp.where(passed, place, search.anchor_place)
        direction = jnp.where(passed, path @ (end - start), search.direction)
        stride = search.stride * jnp.where(passed, jnp.where(search.tries < 3, 2.0, 1.0), 1.0)
        stride = jnp.minimum(jnp.where(failed & ~lost, stride / 4, stride), 1 - anchor_place)
        restart = failed & lost
        predicted = jnp.where(restart, easy, _advance(anchor, stride * direction))
        target = jnp.where(stride >= 1 - anchor_place, 1.0, anchor_place + stride)

        corrected = jax.tree.map(lambda value, row: value + row[:4] @ step, state, state_jacobian)
        accurate = (pieces > 1) & (search.tries == 0) & (jnp.abs(state.means.mass - 1) < 1e-7)
        solution = Solution(
            moved,
            search.solution.setting,
            corrected,
            length,
            arrived & (accurate | (pieces > 1) & (rounding > 1e-6)),
            jax.tree.map(lambda row: row[:4] @ by_ridge + row[4], state_jacobian),
            jax.tree.map(lambda row: row[:4] @ by_jitter + row[5], state_jacobian),
            search.solution.steps + 1,
        )
        return _Search(
            jnp.where(passed | failed, predicted, moved),
            jnp.where(restart, 0.0, jnp.where(passed | failed, target, place)),
            jnp.where(passed | failed, 0, search.tries + 1),
            anchor,
            anchor_place,
            direction,
            stride,
            arrived,
            solution,
        )

    def refine(solution: Solution) -> Solution:
        setting = solution.setting._replace(pieces=jnp.maximum(2 * solution.setting.pieces, 1))
        search = _Search(
            solution.x, 1.0, 0, first, -1.0, first, 0.05, ~unfinished(solution),
            solution._replace(setting=setting),
        )  # fmt: skip
        return lax.while_loop(
            lambda search: ~search.arrived & (search.solution.steps < MAX_STEPS), iterate, search
        ).solution

    def unfinished(solution: Solution) -> Array:
        affordable = solution.setting.pieces**saddle.teacher.integrals < 2 * MAX_PIECES
        return wanted & ~solution.converged & affordable & (solution.steps < MAX_STEPS)

    blank = State(*[0.0] * 6, Means(*[0.0] * 7))
    begun = Solution(
        first, setting._replace(pieces=jnp.array(0)), blank, 0.0, False, blank, blank, 0
    )
    return lax.while_loop(unfinished, refine, begun)
