"""What `rfjax tune` shows of a search: the values found, the gain, and the floor below both."""

from typing import TYPE_CHECKING

import numpy as np

from rfjax.model.activations import evaluate, hermite_split
from rfjax.model.features import RandomFeatures
from rfjax.model.problem import Problem
from rfjax.report.curves import axis_values
from rfjax.report.plot import finish
from rfjax.theory.limits import bayes_error
from rfjax.theory.predict import Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ARGUMENTS = np.linspace(-3, 3, 241)


def floor(problem: Problem) -> np.ndarray | None:
    """The Bayes error, for the teachers whose Bayes error is known."""
    try:
        return np.asarray(bayes_error(problem))
    except ValueError:
        return None


def found(what: str, best: Problem) -> dict[str, np.ndarray]:
    """The tuned numbers at each point. For a loss they are the arguments that rebuild it."""
    if what == "ridge":
        return {"ridge": best.ridge}
    if what == "activation" and isinstance(best.features, RandomFeatures):
        _, mu1, rest = hermite_split(best.features.activation)
        return {"mu1": mu1, "mu_star": np.sqrt(rest)}
    return {
        f"loss_{slot.name}_{index}": column
        for slot, leaf in best.loss.numbers()
        for index, column in enumerate(np.moveaxis(leaf, -1, 0))
    }


def draw_floor(ax: "Axes", problem: Problem, x: str) -> None:
    """Add the Bayes error against the input `x`, which varies along the last axis."""
    error, places = floor(problem), axis_values(problem).get(x)
    if error is not None and places is not None:
        places = places.reshape(-1, places.shape[-1])
        order = np.argsort(places[0])
        error = error.reshape(places.shape)
        style = ":" if len(order) > 1 else "_"
        lines = ax.plot(places.T[order], error.T[order], style, color="black", linewidth=1)
        if "Bayes error" not in ax.get_legend_handles_labels()[1]:
            lines[0].set_label("Bayes error")
        finish(ax)


def draw_found(ax: "Axes", what: str, best: Prediction, x: str) -> None:
    """The tuned loss or activation itself, at a few points of the first curve."""
    curve = best[(0,) * (len(best.shape) - 1)] if len(best.shape) > 1 else best
    places = np.unique(np.linspace(0, curve.size - 1, 4).round().astype(int))
    task = best.problem.teacher.task
    for point in [curve[int(place)] for place in places] if curve.shape else [curve]:
        problem = point.problem
        if isinstance(problem.features, RandomFeatures) and what == "activation":
            values = evaluate(problem.features.activation, _ARGUMENTS)
        else:
            values = _standard_loss(point)
        place = problem.inputs().get(x, np.nan)
        ax.plot(_ARGUMENTS, values, label=f"{x.replace('_', ' ')} = {place:.3g}")
    if what == "loss":
        argument = "margin" if task == "classification" else "residual"
        ax.set(xlabel=f"{argument}, over its usual size", ylabel="best loss, rescaled")
        ax.set_ylim(-0.1, 2.5)
    else:
        ax.set(xlabel="input", ylabel="best activation")
    finish(ax)


def _standard_loss(point: Prediction) -> np.ndarray:
    """The shape of a loss, since the units of its argument and its value differ between points."""
    teacher = point.problem.teacher
    if teacher.task == "classification":
        unit = np.hypot(point.overlap, point.orthogonal_norm)
    else:
        unit = np.sqrt(point.test_error + point.problem.inputs()["noise"] ** 2)
    values = np.asarray(
        point.problem.loss(_ARGUMENTS * (unit if 0 < unit < np.inf else 1), teacher.task)
    )
    values = values - values.min()
    return values / (values[np.abs(_ARGUMENTS) <= 1].max() or 1)
