"""The best convex loss, by gradient descent on the graph of its derivative."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.model.kernels import Polyline
from rfjax.model.losses import LOSSES, Loss
from rfjax.model.piecewise import Piecewise
from rfjax.model.problem import Problem, require_problem
from rfjax.numerics.arrays import Array, is_traced
from rfjax.search.descent import Limits, descend
from rfjax.search.optimum import Optimum, optimum, select
from rfjax.search.ridge import best_ridge, eigenvalue_range
from rfjax.theory.predict import Prediction, probe

VERTICES = 16
_MIDDLE = VERTICES // 2
_KNOTS = np.linspace(-1.0, 1.0, VERTICES)
_LIMITS = Limits(tolerance=1e-6, patience=10, evaluations=1000)


class _Graph(NamedTuple):
    """The arguments of `Piecewise`."""

    points: Array
    slopes: Array
    tails: Array

    def scaled(self, factor: Array) -> "_Graph":
        factor = factor[..., None]
        return _Graph(self.points, factor * self.slopes, factor * self.tails)


class _Bare(Loss):
    """A trial loss. It needs no checks and no level, which would slow every step."""

    graph: Polyline

    def kernel(self, task: str) -> Polyline:
        return self.graph


def _with_graph(problem: Problem, graph: _Graph, ridge: Array) -> Problem:
    return problem.unchecked(loss=_Bare(Polyline(*graph, np.zeros(()))), ridge=ridge)


def _named_graphs(task: str) -> dict[str, _Graph]:
    """The named losses that are piecewise quadratic, with their last vertex repeated."""
    kernels = {name: loss.kernel(task) for name, loss in LOSSES.items() if task in loss.tasks}

    def padded(x: Array) -> Array:
        return np.pad(x, (0, VERTICES - len(x)), "edge")

    return {
        name: _Graph(padded(kernel.points), padded(kernel.slopes), kernel.tails)
        for name, kernel in kernels.items()
        if isinstance(kernel, Polyline)
    }


def _starts(points: Problem, named: dict[str, _Graph]) -> list[_Graph]:
    """A smooth loss to descend from and, for a ridge of 0, one with a flat bottom.

    A flat bottom can fit all the data, and the least-norm such fit is regularised without a ridge.
    """

    def tuned(name: str) -> Prediction:
        problem = _with_graph(points, named[name], points.ridge)
        return probe(problem.unchecked(ridge=best_ridge(problem)[0]))

    side, flat = np.sign(_KNOTS), not points.ridge.all()
    outward = 2 * side * (np.abs(_KNOTS) - _KNOTS[_MIDDLE])
    if points.teacher.task == "regression":
        fit = tuned("squared")
        spread = np.sqrt(np.asarray(fit.train_error) + 1e-4 * np.asarray(fit.test_error))[:, None]
        spread, r = np.where(spread > 0, spread, 1.0), 3 * _KNOTS
        graphs = [(spread * r, spread * 3 * np.tanh(r / 3))]
        if flat:
            graphs.append((spread * (2.5 * side + outward), spread * outward))
    else:
        z = 1.5 + 2 * np.sinh(2 * _KNOTS)
        graphs = [(z, -1 / (1 + np.exp(z)))]
        if flat:
            fit = tuned("squared_hinge")
            width = np.fmax(2.5 * np.hypot(fit.overlap, fit.orthogonal_norm), 1.0)[:, None]
            graphs.append((1 + width * (side > 0) + outward, outward))
    ends = [0, -1]
    return [_Graph(z, g, np.diff(g)[..., ends] / np.diff(z)[..., ends]) for z, g in graphs]


def _coordinates(start: _Graph) -> tuple[Array, Array]:
    """The vectors that `_graph_at` maps to `start`, and the mean sides of its segments."""
    sides = np.diff(np.stack(start[:2], 1))
    unit = sides.mean(-1)
    tails = start.tails * unit[:, :1] / unit[:, 1:]
    middle = np.stack(start[:2], 1)[..., _MIDDLE] / unit / 4
    roots = np.sqrt(sides / unit[..., None]).reshape(len(unit), -1)
    return np.column_stack([0 * unit, middle, np.sqrt(tails), roots]), unit


@jax.jit
def _graph_at(x: Array, unit: Array, pinned: Array) -> _Graph:
    """A convex loss for every row of `x`. Where `pinned`, the middle slope is 0.

    A row holds the logarithms of two scales, the middle vertex, and the square roots of the tails
    and of each segment's sides. Squares reach 0, so kinks and straight parts are within reach.
    """
    unit = unit * jnp.exp(x[:, :2])
    middle = 4 * x[:, 2:4].at[:, 1].multiply(~pinned)
    sides = x[:, 6:].reshape(len(x), 2, -1) ** 2
    before, after = sides[..., :_MIDDLE], sides[..., _MIDDLE:]
    offsets = [-jax.lax.cumsum(before, 2, reverse=True), 0 * after[..., :1], after.cumsum(2)]
    vertices = unit[..., None] * (middle[..., None] + jnp.concatenate(offsets, 2))
    # Some curvature in the tails gives every loss a minimum.
    tails = (x[:, 4:6] ** 2 + 1e-6) * unit[:, 1:] / unit[:, :1]
    return _Graph(vertices[:, 0], vertices[:, 1], tails)


def _stack(graphs: list[_Graph], count: int) -> _Graph:
    return _Graph(
        *(
            np.stack([np.broadcast_to(x, (count, x.shape[-1])) for x in column])
            for column in zip(*graphs, strict=True)
        )
    )


def _working_ridge(points: Problem, graph: _Graph, floor: float) -> Array:
    """The best ridge for a loss, at least `floor` times the features' scale; 0 where it must be."""
    if not points.ridge.any():
        return points.ridge
    ridge, _ = best_ridge(_with_graph(points, graph, points.ridge))
    return np.where(points.ridge > 0, np.maximum(ridge, floor * eigenvalue_range(points)[0]), 0.0)


def _refine(points: Problem, starts: _Graph, ridges: Array) -> tuple[_Graph, Array]:
    """Descend from every start at every point. The arguments have both axes, in that order."""
    kinds, count = ridges.shape
    lanes = select(points, np.tile(np.arange(count), kinds))
    x, unit = _coordinates(_Graph(*(x.reshape(kinds * count, -1) for x in starts)))
    # A flat bottom regularises only while it is exactly flat.
    ridge = ridges.ravel()
    pinned = (np.arange(kinds * count) >= count) & (ridge == 0)

    def error(x: Array) -> Array:
        return probe(_with_graph(lanes, _graph_at(x, unit, pinned), ridge)).test_error

    result = descend(error, x, _LIMITS)
    ends = (np.reshape(x, (kinds, count, -1)) for x in _graph_at(result.x, unit, pinned))
    return _Graph(*map(np.asarray, ends)), result.finished.reshape(kinds, count)


def optimal_loss(problem: Problem) -> Optimum:
    """The convex loss with the least test error, for each point of the batch on its own.

    The given loss is ignored and the ridge is kept. Above 0, the loss's scale tunes the ridge too.
    The result's loss is piecewise quadratic, with 16 vertices that the search places freely. It
    runs in `predict`, `fit` and `simulate`, and calling it gives its values, for a plot.

    The search descends from a smooth loss, and keeps a named piecewise quadratic loss instead
    where that is as good. It cannot run under `jit`, `vmap` or `grad`.

    Examples
    --------
    >>> import rfjax as rf
    >>> problem = rf.Problem(rf.Classification(flip=0.1), rf.Isotropic(), "lad", 8.0, ridge=0.0)
    >>> round(float(rf.optimal_loss(problem).prediction.correlation), 3)
    0.934
    """
    require_problem(problem)
    if is_traced(problem):
        raise TypeError("problem must be concrete: optimal_loss cannot run under jit, vmap or grad")
    shape, count, task = problem.shape, problem.size, problem.teacher.task
    if not count:
        empty = np.zeros((*shape, VERTICES))
        return optimum(problem.unchecked(loss=Piecewise(empty, empty, empty[..., :2])), True)
    points = select(problem, np.arange(count))
    points = points.unchecked(ridge=np.broadcast_to(points.ridge, count))

    # Each loss keeps a natural scale while it is searched, and the ridge adapts instead.
    named = _named_graphs(task)
    ridges = {name: _working_ridge(points, graph, 1e-10) for name, graph in named.items()}
    starts = _starts(points, named)
    start_ridges = np.stack([_working_ridge(points, graph, 1e-4) for graph in starts])
    ends, finished = _refine(points, _stack(starts, count), start_ridges)

    graphs = _stack([*named.values(), *map(_Graph._make, zip(*ends, strict=True))], count)
    working = np.stack([*ridges.values(), *start_ridges])
    graphs = graphs.scaled(
        np.divide(points.ridge, working, np.ones_like(working), where=working > 0)
    )
    errors = np.stack(
        [
            probe(_with_graph(points, _Graph(*graph), points.ridge)).test_error
            for graph in zip(*graphs, strict=True)
        ]
    )
    # A named loss wins a tie.
    errors[: len(named)] *= 1 - 1e-9
    winner = np.argmin(np.where(np.isnan(errors), np.inf, errors), 0), np.arange(count)
    loss = Piecewise(*(x[winner].reshape(*shape, -1) for x in graphs))
    finished = np.vstack([np.ones((len(named), count), bool), finished])[winner]
    return optimum(problem.unchecked(loss=loss), finished.reshape(shape))
