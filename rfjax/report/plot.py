"""`plot`: lines for predictions and error bars for simulations, fit for a paper."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from rfjax.model.checks import as_name, brief
from rfjax.model.results import Result
from rfjax.numerics.arrays import is_traced
from rfjax.report.curves import Curve, choose_x, count_curves, cut, group
from rfjax.report.frame import SIZE, Shading, colour_bar, frame
from rfjax.report.wording import describe, describe_runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

MOST_CURVES = 500
_MARKERS = "osD^v<>PX*"
_DASHES = ("-", "--", ":", "-.")
_GREY = "0.3"


@dataclasses.dataclass
class _Drawn:
    """What a line shows, so that a later call on its axes can match its colour and label it."""

    curve: Curve
    x: str
    label: str
    shading: Shading | None
    grey: bool = False  # in the legend, where it stands for curves of several colours


_DRAWN: "WeakKeyDictionary[Line2D, _Drawn]" = WeakKeyDictionary()


def plot(
    *results: Any,
    x: str | None = None,
    y: str | Sequence[str] = "test_error",
    ax: "Axes | None" = None,
    labels: Sequence[str | None] | None = None,
) -> "Axes":
    """Draw predictions as lines, and simulations as means with bars of one standard error.

    A simulation takes the colour of its problem's prediction, and the legend says how the curves
    differ. An axis is logarithmic where the values call for it. A failed point leaves a gap, and
    an infinite one is a triangle on the frame.

    Parameters
    ----------
    *results : Prediction, Simulation or Optimum
    x : str, optional
        An input, or "features_per_sample". By default it is the input that varies along the last
        batch axis. The other axes give one line each. A result without this input is a baseline.
    y : str or sequence of str
        The field, or several.
    ax : matplotlib.axes.Axes, optional
        Where to draw. Curves that earlier calls drew there are matched and labelled too.
    labels : sequence of str, optional
        One for each result, or None to keep its automatic label.

    Returns
    -------
    matplotlib.axes.Axes
        Save it with `ax.figure.savefig("curve.pdf")`.
    """
    import matplotlib.axes

    if len(results) == 1 and isinstance(results[0], list | tuple) and not _is_result(results[0]):
        results = tuple(results[0])
    plain = [_as_result(result) for result in results]
    if not plain:
        raise TypeError("plot needs at least one result of predict, simulate or a search")
    if ax is not None and not isinstance(ax, matplotlib.axes.Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, got {brief(ax)}")
    labels = [None] * len(plain) if labels is None else labels
    labels = [labels] if isinstance(labels, str) else list(labels)
    if len(labels) != len(plain):
        raise ValueError(
            f"labels must have one entry for each of the {len(plain)} results, got {brief(labels)}"
        )

    earlier = [_DRAWN[line] for line in ax.lines if line in _DRAWN] if ax is not None else []
    problems = [result.problem for result in plain]
    x = earlier[-1].x if earlier and x in (None, earlier[-1].x) else choose_x(problems, x)
    if (count := max(count_curves(problem, x) for problem in problems)) > MOST_CURVES:
        raise ValueError(
            f"a result may give at most {MOST_CURVES} curves against {x}, and one gives {count}; "
            "select some, as in result[::10]"
        )
    curves = [
        curve
        for given, result, label in zip(results, plain, labels, strict=True)
        for field in (y if isinstance(y, list | tuple) and y else [y])
        for curve in cut(result, x, _as_field(field, result), label, tuned=given is not result)
    ]

    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=SIZE, layout="constrained")[1]
    _draw(ax, curves, x)
    return ax


def _is_result(value: Any) -> bool:
    return isinstance(getattr(value, "prediction", value), Result)


def _as_result(value: Any) -> Result:
    if not _is_result(value):
        raise TypeError(f"results must come from predict, simulate or a search, got {brief(value)}")
    result = getattr(value, "prediction", value)
    if is_traced(result):
        raise TypeError("plot cannot run under jit, grad or vmap; return the result and plot that")
    if not result.problem.size:
        raise ValueError(f"results must have at least one point, got the shape {result.shape}")
    return result


def _as_field(y: Any, result: Result) -> str:
    return str(as_name("y", y, [name for name in result.measurements() if name != "status"]))


def _draw(ax: "Axes", new: list[Curve], x: str) -> None:
    """Add curves to `ax`, and bring its labels, scales and legend up to date."""
    lines = {_DRAWN[line].curve: line for line in ax.lines if line in _DRAWN}
    groups = group([*lines, *new])
    leaders = [members[0] for members in groups]
    shadings = [_DRAWN[line].shading for line in lines.values()]
    shading = next(filter(None, shadings), None) or colour_bar(ax, [c for c in leaders if c in new])
    descriptions = describe(leaders, skip=shading.name if shading else None)
    runs = describe_runs(groups)
    kinds, dashes = list(dict.fromkeys(runs.values())), list(dict.fromkeys(descriptions))

    for members, description in zip(groups, descriptions, strict=True):
        shade = shading.of(members[0]) if shading else None
        colour = next((lines[c].get_color() for c in members if c in lines), shade)
        for curve in members:
            if curve not in lines:
                if curve.simulated:
                    lines[curve] = _bars(ax, curve, colour, kinds.index(runs[curve]))
                else:
                    dash = _DASHES[dashes.index(description) % len(_DASHES) if shading else 0]
                    lines[curve] = _line(ax, curve, colour, dash)
                colour = lines[curve].get_color()
                _DRAWN[lines[curve]] = _Drawn(curve, x, str(lines[curve].get_label()), shading)
                _mark_infinities(ax, curve, colour)

    _relabel(lines, _entries(groups, descriptions, runs))
    for curve, line in lines.items():
        shaded = shading is not None and curve.fixed(shading.name) is not None
        _DRAWN[line].grey = shaded or (len(groups) > 1 and curve not in leaders)
    finish(ax)
    frame(ax, list(lines), x)


def _entries(
    groups: list[list[Curve]], descriptions: list[str], runs: dict[Curve, str]
) -> dict[Curve, str]:
    """The legend's entries: one for each problem, and one for each kind of simulation."""
    entries: dict[str, Curve] = {}
    for (leader, *_), description in zip(groups, descriptions, strict=True):
        kind = None if leader.label else runs.get(leader)
        entries.setdefault(", ".join(filter(None, [description, kind])) or "theory", leader)
    for _, *others in groups:
        for curve in others:
            entries.setdefault(runs[curve], curve)
    return {curve: label for label, curve in entries.items()}


def _relabel(lines: dict[Curve, "Line2D"], labels: dict[Curve, str]) -> None:
    for curve, line in lines.items():
        if line.get_label() == _DRAWN[line].label:  # or else the caller has changed it
            _DRAWN[line].label = labels.get(curve, "_unlabelled")
            line.set_label(_DRAWN[line].label)


def _line(ax: "Axes", curve: Curve, colour: Any, dash: str) -> "Line2D":
    if np.isnan(curve.x).all():
        return _baseline(ax, curve, colour)
    finite = np.isfinite(curve.y)
    padded = np.pad(finite, 1)
    alone = finite & ~padded[:-2] & ~padded[2:]
    dots = {"marker": "_", "markersize": 10, "markevery": alone.tolist()} if alone.any() else {}
    return ax.plot(curve.x, np.where(finite, curve.y, np.nan), dash, color=colour, **dots)[0]


def _baseline(ax: "Axes", curve: Curve, colour: Any) -> "Line2D":
    """A level line, for a problem that does not have the input on the axis."""
    dash, level = ":" if curve.simulated else "--", float(curve.y[0])
    (line,) = ax.plot([], [], dash, color=colour)  # unlike `axhline`, it takes the next colour
    line.remove()
    level = level if np.isfinite(level) else np.nan
    if curve.error is not None and np.isfinite(error := curve.error[0]):
        ax.axhspan(level - error, level + error, color=line.get_color(), alpha=0.15, linewidth=0)
    return ax.axhline(level, linestyle=dash, color=line.get_color())


def _bars(ax: "Axes", curve: Curve, colour: Any, kind: int) -> "Line2D":
    if np.isnan(curve.x).all():
        return _baseline(ax, curve, colour)
    return ax.errorbar(
        curve.x,
        np.where(np.isfinite(curve.y), curve.y, np.nan),
        curve.error if np.isfinite(curve.error).any() else None,  # type: ignore[arg-type]
        linestyle="none",
        color=colour,
        marker=_MARKERS[kind % len(_MARKERS)],
        markersize=6 if kind else 4,
        markerfacecolor="none" if kind else None,
        markeredgewidth=0.8,
        elinewidth=0.8,
        capsize=2,
        zorder=3,
    ).lines[0]


def _mark_infinities(ax: "Axes", curve: Curve, colour: Any) -> None:
    for value, height, marker in ((np.inf, 1, "^"), (-np.inf, 0, "v")):
        places = curve.x[(curve.y == value) & np.isfinite(curve.x)]
        if len(places):
            label = "infinite" if value > 0 else "−infinite"
            ax.scatter(
                places,
                np.full(len(places), height),
                s=16,
                marker=marker,
                color=colour,
                transform=ax.get_xaxis_transform(),
                clip_on=False,
                zorder=4,
                label=None if label in ax.get_legend_handles_labels()[1] else label,
            )
            ax.update_datalim(np.column_stack([places, places]), updatey=False)


def finish(ax: "Axes") -> None:
    """Draw a faint grid, and the legend of everything on `ax` that has a label."""
    from matplotlib.lines import Line2D

    ax.grid(True, linewidth=0.5, alpha=0.3)
    own, shared = [], []
    for handle in ax.get_legend_handles_labels()[0]:
        if isinstance(handle, Line2D) and handle in _DRAWN and _DRAWN[handle].grey:
            key = Line2D([], [])
            key.update_from(handle)
            hollow = handle.get_markerfacecolor() == "none"
            key.set(color=_GREY, markeredgecolor=_GREY, markerfacecolor="none" if hollow else _GREY)
            shared.append(key)
        else:
            own.append(handle)
    handles = [*own, *shared]
    ax.legend(
        handles=handles, loc="best", fontsize="small", frameon=False, ncols=1 + len(handles) // 12
    )
