"""What `rfjax tune` shows of a search: the values found, the gain, and the floor below both."""

from typing import TYPE_CHECKING

import numpy as np

from rfjax.model.activations import evaluate, hermite_split
from rfjax.model.features import RandomFeatures
from rfjax.model.problem import Problem
from rfjax.report.curves import axis_values
from rfjax.report.plot import finish
from rfjax.theory.limits import bayes_error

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
    """The tuned numbers at each point. A loss has none that would mean much to a reader."""
    if what == "ridge":
        return {"ridge": best.ridge}
    if what == "activation" and isinstance(best.features, RandomFeatures):
        _, mu1, rest = hermite_split(best.features.activation)
        return {"mu1": mu1, "mu_star": np.sqrt(rest)}
    return {}


def draw_floor(ax: "Axes", problem: Problem, x: str) -> None:
    """Add the Bayes error against the input `x`, which varies along the last axis."""
    if (error := floor(problem)) is not None:
        places = axis_values(problem)[x]
        places = places.reshape(-1, places.shape[-1])
        order = np.argsort(places[0])
        error = error.reshape(places.shape)
        lines = ax.plot(places.T[order], error.T[order], ":", color="black", linewidth=1)
        if "Bayes error" not in ax.get_legend_handles_labels()[1]:
            lines[0].set_label("Bayes error")
        finish(ax)


def draw_found(ax: "Axes", what: str, best: Problem, x: str) -> None:
    """The tuned loss or activation itself, at a few points of the first curve."""
    curve = best[(0,) * (len(best.shape) - 1)] if len(best.shape) > 1 else best
    places = np.unique(np.linspace(0, curve.size - 1, 4).round().astype(int))
    task = best.teacher.task
    for point in [curve[int(place)] for place in places] if curve.shape else [curve]:
        if what == "loss":
            values = np.asarray(point.loss(_ARGUMENTS, task))
            values = values - values.min()
            values = values / np.abs(values[np.abs(_ARGUMENTS) <= 1]).max()
        else:
            values = evaluate(point.features.activation, _ARGUMENTS)  # type: ignore[attr-defined]
        ax.plot(_ARGUMENTS, values, label=f"{x.replace('_', ' ')} = {point.inputs()[x]:.3g}")
    if what == "loss":
        ax.set(xlabel="margin" if task == "classification" else "residual", ylim=(-0.1, 3))
        ax.set_ylabel("tuned loss, rescaled")
    else:
        ax.set(xlabel="input", ylabel="tuned activation")
    finish(ax)
