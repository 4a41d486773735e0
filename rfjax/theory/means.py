"""The expectations over a training sample that the saddle equations need, and their Jacobian.

The prediction is x = Ms + βh + b, and g is the slope in x of the envelope with step V.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from rfjax.model.kernels import Kernel
from rfjax.model.teachers import Law, Learner, Teacher
from rfjax.numerics.arrays import Array
from rfjax.numerics.fusion import stored
from rfjax.numerics.quadrature import Rule, normal_pdf
from rfjax.numerics.series import moving_leaves, put, series, take

ORDER = 8  # nodes in a panel


class Means(NamedTuple):
    slope: Array  # E[g]
    field: Array  # E[gs]
    square: Array  # E[g²]
    curvature: Array  # E[g′]
    loss: Array
    error: Array
    mass: Array  # E[1], by which the others have been divided


class Integral(NamedTuple):
    """What is averaged over, and how finely."""

    teacher: Teacher
    kernel: Kernel
    pieces: Array  # each panel is cut into this many
    mirrored: Array  # 1 where one branch of the teacher stands for both


# Which means, and which of their derivatives in (M, β, b, V), change sign in the mirror image.
_ODD = np.array([1, 0, 0, 0, 0, 0, 0])[:, None] != np.array([0, 0, 0, 1, 0])


class _Panels(NamedTuple):
    """For each branch, the edges of a teacher's outer integral, and its first panel in range."""

    edges: Array
    first: Array


def _outer_panels(learner: Learner, integral: Integral) -> tuple[_Panels | None, Array]:
    """Few of the edges that a teacher may need lie in range, and empty panels are skipped."""
    teacher, kernel, pieces, _ = integral

    def edges(branch: Array) -> Array | None:
        rule = Rule(ORDER, pieces, branch=branch)
        own = teacher.outer_edges(learner, kernel.bends, rule)
        return None if own is None else rule.normal_edges(own)

    if (ends := jax.vmap(edges)(np.arange(teacher.branches))) is None:
        return None, 1
    first, beyond = (ends == ends[:, :1]).sum(1) - 1, (ends < ends[:, -1:]).sum(1)
    count = (beyond - first).max()
    return _Panels(ends, jnp.minimum(first, ends.shape[1] - 1 - count)), count


def _term(inputs: tuple, index: Array, columns: int) -> Array:
    """The term `index` of the quadrature, which runs over branches, outer panels and pieces."""
    learner, (teacher, kernel, pieces, _), panels, count = inputs
    outer, terms = None, pieces**teacher.integrals
    panel = lax.div(index, terms)
    rule = Rule(ORDER, pieces, lax.rem(index, terms), lax.div(panel, count))
    if panels is not None:
        start = panels.first[rule.branch] + lax.rem(panel, count)
        ends = lax.dynamic_slice_in_dim(panels.edges[rule.branch], start, 2)
        outer = stored(rule.nested().normal_panels(ends))
    law = teacher.law(learner, outer, rule)
    rows = _table(law, kernel, rule, learner, teacher.task)
    return jnp.stack([x for row in rows for x in row[:columns]])


def _table(law: Law, kernel: Kernel, rule: Rule, learner: Learner, task: str) -> list[list[Array]]:
    """A row holds a mean, then its derivatives in (M, β, b, V)."""
    norm, v, total = learner.norm, learner.step, jnp.sum
    nodes = jax.vmap(partial(kernel.nodes, rule=rule))
    t, dt, (z, g, c) = stored(nodes(law.centre, law.spread, law.edges, v * law.gain**2))
    gain, weight = law.gain[:, None, None], dt * normal_pdf(t)
    density = law.density(t, gain * norm / law.spread[:, None, None])
    loss, g, c = kernel.value_at_nodes(z, g), gain * g, gain**2 * c  # c = g′
    # The least that g′ is over all of a component.
    even = lax.stop_gradient(jnp.minimum(c[:, :1, :1], c[:, -1:, -1:]))
    at_nodes = jnp.broadcast_arrays(*(weight * x for x in density), z, g, c, loss, even, gain)
    p, s, h, ss, sh, hh, z, g, c, loss, even, gain = stored(at_nodes, (-1,))

    # x moves with (M, β, b) by (s, h, 1), and a change of V acts on g as moving x by −g does.
    # Where a derivative in x would be a spike, integrate by parts: E[f′] = E[fh]/β.
    if task == "classification":
        error, pull = 1.0 * (z < 0), gain * kernel.slope(0.0)
        by_error = [total(error * x) / norm for x in (sh, hh - p, h, -pull * h)]
    else:
        error, rate = z**2, 2 * z * (1 - v * c)
        by_error = [total(rate * x) for x in (s, h, p, -g * p)]
    # Only what varies of g′ goes through that, or quadrature errors would swamp a small change.
    rest, gc = (c - even) / norm, g * c
    slope, field, curvature, cs = total(g * p), total(g * s), total(c * p), total(c * s)
    by_square = [total(gc * s), total(gc * h), total(gc * p), -total(gc * g * p)]
    square = total(g * g * p)
    # The loss at the prox is the envelope less V·g²/2.
    by_envelope = [field, norm * curvature, slope, -square]
    by_curvature = [rest * sh, rest * (hh - p), rest * h, -rest * g * h - even * c * p]
    return [
        [slope, cs, total(c * h), curvature, -by_square[2]],
        [field, total(c * ss), total(c * sh), cs, -by_square[0]],
        [square, *(2 * x for x in by_square)],
        [curvature, *map(total, by_curvature)],
        [
            total(loss * p),
            *(a - v * b for a, b in zip(by_envelope, by_square, strict=True)),
        ],
        [total(error * p), *by_error],
        [total(p), 0.0, 0.0, 0.0, 0.0],
    ]


def _integrate(point: Array, integral: Integral, columns: int) -> Array:
    teacher, _, pieces, mirrored = integral
    learner = Learner(*point)
    panels, count = _outer_panels(learner, integral)
    terms = pieces**teacher.integrals * count * jnp.where(mirrored > 0, 1, teacher.branches)
    inputs = learner, integral, panels, jnp.asarray(count, int)
    sums = series(partial(_term, columns=columns), 7 * columns, inputs, terms)
    sums = jnp.where((mirrored > 0) & _ODD[:, :columns], 0.0, sums.reshape(7, columns))
    mass = sums[-1, 0]
    return stored(jnp.where(np.arange(7)[:, None] < 6, sums / mass, sums * (1 + mirrored)))


@jax.custom_jvp
def training_means(point: Array, integral: Integral) -> Array:
    """The fields of `Means`, as a vector, at `point` = (M, β, b, V)."""
    return _integrate(point, integral, 1)[:, 0]


@partial(training_means.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Integral], tangents: Any) -> tuple[Array, Array]:
    # The Jacobian in the point comes from its formulas, at a fraction of the cost of
    # differentiating through the nodes. That is left for the teacher's and the loss's numbers.
    point, integral = primals
    table = _integrate(point, integral, 5)
    change = (
        jnp.zeros(7)
        if isinstance(tangents[0], SymbolicZero)
        else sum(table[:, 1 + i] * tangents[0][i] for i in range(4))
    )
    if moving := moving_leaves(tangents[1]):
        change += jax.jvp(
            lambda moved: _integrate(point, put(integral, moving, moved), 1)[:, 0],
            (take(integral, moving),),
            (take(tangents[1], moving),),
        )[1]
    return table[:, 0], stored(change)
