"""The figures of both papers, at the settings of their captions.

"random-features" is Dhifallah and Lu, and "one-bit" is Taheri, Pedarsani and Thrampoulidis.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rfjax.empirical.simulate import simulate
from rfjax.model.checks import as_count, as_name
from rfjax.model.features import Isotropic, RandomFeatures
from rfjax.model.problem import Problem
from rfjax.model.teachers import Classification, Regression, Teacher
from rfjax.report.curves import RATIO
from rfjax.report.frame import new_figure
from rfjax.report.plot import finish, plot
from rfjax.report.tables import compare, deviations
from rfjax.report.wording import title
from rfjax.theory.limits import correlation_bound, fisher_information
from rfjax.theory.predict import Prediction, predict
from rfjax.theory.separability import separability_threshold

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_UNPLOTTED = {f.name for f in dataclasses.fields(Prediction)} - {
    "test_error",
    "objective",
    "correlation",
}
_FORMULATIONS = {
    "features": "simulation, real features",
    "gaussian": "simulation, Gaussian features",
}


class Size(NamedTuple):
    """How much to simulate. Without trials, only the theory is drawn."""

    dim: int
    trials: int
    points: int = 10
    seed: int = 0

    def thin(self, places: Sequence[float]) -> np.ndarray:
        """`points` values that are spread as `places` are."""
        return np.interp(np.linspace(0, len(places) - 1, self.points), range(len(places)), places)


class _Panel(NamedTuple):
    title: str
    teacher: Teacher
    activation: str
    loss: str
    samples_per_dim: float
    ridge: object
    widths: Sequence[float]  # features per sample at which to simulate
    ensemble: str = "gaussian"

    def at(self, features_per_sample: np.ndarray) -> Problem:
        width = features_per_sample * self.samples_per_dim
        features = RandomFeatures(self.activation, width, self.ensemble)
        return Problem(self.teacher, features, self.loss, self.samples_per_dim, self.ridge)


# Simulated widths crowd round the peak: at k = m, or earlier where the data become separable.
_PEAK_AT_ONE = (0.1, 0.25, 0.45, 0.65, 0.85, 1.0, 1.15, 1.4, 1.9, 2.5)
_EARLY_PEAK = (0.05, 0.125, 0.2, 0.3, 0.4, 0.5, 0.65, 0.85, 1.15, 1.5)


def _panels(number: int) -> tuple[_Panel, _Panel]:
    sign, flipped = Classification(), Classification(flip=0.05)
    linear, rectified = Regression(noise=0.1), Regression("relu", noise=0.05)
    ridges = np.array([[1e-3], [1e-2], [1e-1], [1.0]])
    return {
        1: (
            _Panel(
                "Linear regression, ReLU features", linear, "relu", "squared", 2, 1e-3, _PEAK_AT_ONE
            ),
            _Panel("Logistic loss, sign features", sign, "sign", "logistic", 3, 1e-4, _EARLY_PEAK),
        ),
        2: (
            _Panel("ReLU features", rectified, "relu", "squared", 3, 1e-2, _PEAK_AT_ONE),
            _Panel("SoftPlus features", rectified, "softplus", "squared", 3, 1e-2, _PEAK_AT_ONE),
        ),
        3: (
            _Panel("Hinge loss", flipped, "step", "hinge", 3, 1e-4, _EARLY_PEAK),
            _Panel("LAD loss", flipped, "step", "lad", 3, 1e-4, _PEAK_AT_ONE),
        ),
        4: (
            _Panel("Gaussian F, tanh", sign, "tanh", "squared", 4, ridges, _PEAK_AT_ONE),
            _Panel(
                "Orthogonal F, erf", sign, "erf", "squared", 4, ridges, _PEAK_AT_ONE, "orthogonal"
            ),
        ),
    }[number]


def _random_features(number: int, figure: "Figure", size: Size) -> Iterator["pd.DataFrame"]:
    """Two panels against k/m. Below the test error is what the paper calls the training error."""
    fields = ["test_error"] if number == 4 else ["test_error", "objective"]
    figure.set_size_inches(10, 4.2 if number == 4 else 6)
    grid = figure.add_gridspec(len(fields), 2, height_ratios=[3, 2][: len(fields)])
    # Only the first figure's panels show different tasks.
    axes = grid.subplots(sharex="col", sharey="row" if number > 1 else False, squeeze=False)
    for ax in axes[1:].flat:
        ax.set_yscale("log")
    for letter, panel, column in zip("ab", _panels(number), axes.T, strict=True):
        problem = panel.at(size.thin(panel.widths))
        formulations = _FORMULATIONS if size.trials else {}
        runs = {f: simulate(problem, size.dim, size.trials, size.seed, f) for f in formulations}
        theory = predict(panel.at(np.arange(4, 201 * panel.widths[-1] + 5) / 200))
        for ax, field in zip(column, fields, strict=True):
            labels = [None, *formulations.values()]
            plot(theory, *runs.values(), x=RATIO, y=field, ax=ax, labels=labels)
            ax.set_xlim(left=0)
            ax.yaxis.set_tick_params(labelleft=True)
        column[0].set_title(f"({letter}) {panel.title}")
        for above, below in pairwise(column):
            above.set_xlabel("")
            below.legend().remove()
        for formulation, simulation in runs.items():
            yield compare(predict(problem), simulation, panel=letter, formulation=formulation)
        if not runs:
            yield compare(theory, None, panel=letter)


def _threshold(figure: "Figure", size: Size) -> Iterator["pd.DataFrame"]:
    import pandas as pd

    flip = np.geomspace(0.002, 0.5, 200)
    threshold = np.asarray(separability_threshold(Classification(flip=flip)))
    ax = figure.subplots()
    ax.plot(flip, threshold, label="separability threshold")
    ax.fill_between(flip, threshold, alpha=0.12, label="separable: minimisers are unbounded")
    ax.set(xlabel=title("flip"), ylabel=title("samples_per_dim"), xlim=(0, 0.5), ylim=(0, 10))
    finish(ax)
    yield pd.DataFrame({"flip": flip, "separability_threshold": threshold})


def _information(figure: "Figure", size: Size) -> Iterator["pd.DataFrame"]:
    import pandas as pd

    ax, spread = figure.subplots(), np.linspace(0.02, 4, 200)
    for flip in (0.0, 0.1, 0.25):
        information = np.asarray(fisher_information(Classification(flip=flip), spread))
        ax.plot(spread, spread**2 * information, label=f"flip probability = {flip:g}")
        yield pd.DataFrame({"flip": flip, "spread": spread, "fisher_information": information})
    ax.set(xlabel=r"$\sigma$, the orthogonal norm over the overlap", xlim=(0, 4), ylim=(0, 1))
    ax.set_ylabel(r"$\sigma^2\,\mathcal{I}(\sigma h + sy)$")
    finish(ax)


def _one_bit(flip: float, figure: "Figure", size: Size) -> Iterator["pd.DataFrame"]:
    """The correlation of unpenalised fits. The hinge has one only above the threshold."""
    ax, teacher = figure.subplots(), Classification(flip=flip)
    threshold = float(separability_threshold(teacher))
    dense, places = (
        np.linspace(1.02, 12.5, 250),
        size.thin((1.5, 2, 2.75, 3.5, 4.5, 5.5, 7, 8.5, 10, 12)),
    )
    for loss, least in (("squared", 1.0), ("lad", 1.0), ("hinge", threshold)):
        if least == np.inf:
            continue
        theory = predict(Problem(teacher, Isotropic(), loss, dense[dense > least], ridge=0))
        plot(theory, y="correlation", ax=ax)
        if size.trials and np.any(places > least):
            problem = theory.problem.replace(samples_per_dim=places[places > least])
            runs = simulate(problem, size.dim, size.trials, size.seed)
            plot(runs, y="correlation", ax=ax)
            yield compare(
                predict(problem), runs, loss=loss, samples_per_dim=problem.samples_per_dim
            )
        elif not size.trials:
            yield compare(theory, None, loss=loss)
    for kind, dash, label in (("fisher", "--", "the paper's bound"), ("tight", ":", "tight bound")):
        ax.plot(dense, correlation_bound(teacher, dense, kind), dash, color="black", label=label)
    if threshold < np.inf:
        ax.axvline(threshold, color="0.6", linewidth=0.8, label="separability threshold")
    ax.set(title=f"Flip probability {flip:g}", xlim=(1, 12.5), ylim=(0.3 if flip < 0.2 else 0.1, 1))
    finish(ax)


# Each figure, with its paper's input dimension and number of trials.
FIGURES: dict[str, tuple[Callable[["Figure", Size], Iterator["pd.DataFrame"]], int, int]] = {
    "random-features-1": (partial(_random_features, 1), 400, 50),
    "random-features-2": (partial(_random_features, 2), 400, 50),
    "random-features-3": (partial(_random_features, 3), 200, 50),
    "random-features-4": (partial(_random_features, 4), 200, 50),
    "one-bit-1": (_threshold, 1, 0),
    "one-bit-2": (_information, 1, 0),
    "one-bit-3": (partial(_one_bit, 0.0), 128, 25),
    "one-bit-4": (partial(_one_bit, 0.1), 128, 25),
    "one-bit-5": (partial(_one_bit, 0.25), 128, 25),
}


def draw(
    name: str, dim: int | None = None, trials: int | None = None, points: int = 10, seed: int = 0
) -> tuple["Figure", "pd.DataFrame"]:
    """A figure and the table behind it. `dim` and `trials` default to the paper's."""
    import pandas as pd

    paint, usual_dim, usual_trials = FIGURES[as_name("figure", name, FIGURES)]
    size = Size(
        as_count("dim", usual_dim if dim is None else dim),
        as_count("trials", usual_trials if trials is None else trials, least=0),
        as_count("points", points, least=2),
        as_count("seed", seed, least=0),
    )
    figure = new_figure()
    return figure, pd.concat(list(paint(figure, size)), ignore_index=True)


def summary(table: "pd.DataFrame") -> str:
    """How far each simulated curve of `draw` lies from its theory, or else the table itself."""
    if "simulated_test_error" not in table:
        shown = [name for name in table if name not in _UNPLOTTED]
        return table[shown].to_string(index=False, max_rows=20, float_format="{:.5g}".format)
    keys = [name for name in ("panel", "formulation", "loss") if name in table]
    field = "test_error" if "panel" in keys else "correlation"
    apart = table[keys].assign(
        difference=(table[f"simulated_{field}"] - table[field]).abs(),
        deviation=deviations(table, field).abs(),
    )
    rows = apart.groupby(keys, sort=False).agg(
        points=("difference", "size"),
        largest_difference=("difference", "max"),
        largest_in_std_errors=("deviation", "max"),
        rms_in_std_errors=("deviation", lambda z: np.sqrt((z**2).mean())),
    )
    text = rows.reset_index().to_string(index=False, float_format="{:.2g}".format)
    return f"Simulation against theory, in {field}:\n{text}"
