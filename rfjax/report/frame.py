"""What surrounds the curves: the figure, the axes' titles and scales, and a colour bar."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rfjax.report.curves import Curve, is_geometric
from rfjax.report.wording import title

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure

SIZE = (6.0, 4.0)  # inches
_SHADES = "viridis"
_MOST_COLOURS = 10  # beyond this, a colour bar replaces the legend


def new_figure(panels: int = 1) -> "Figure":
    """A figure to save, which needs no window and no state of pyplot's."""
    from matplotlib.figure import Figure

    return Figure(figsize=(SIZE[0] + 4 * (panels - 1), SIZE[1]), layout="constrained")


class Shading(NamedTuple):
    """An input that a colour bar shows."""

    name: str
    norm: "Normalize"

    def of(self, curve: Curve) -> Any:
        """The curve's colour, or None if it has no one value of the input."""
        from matplotlib import colormaps

        value = curve.fixed(self.name)
        return None if value is None else colormaps[_SHADES](float(self.norm(value)))


def colour_bar(ax: "Axes", leaders: list[Curve]) -> Shading | None:
    """Where lines outnumber the colours, shade them by the input that takes the most values."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LogNorm, Normalize, SymLogNorm

    if len(leaders) <= _MOST_COLOURS:
        return None
    names = dict.fromkeys(name for curve in leaders for name in curve.numbers)
    taken = {name: {curve.fixed(name) for curve in leaders} for name in names}
    name = max(taken, key=lambda name: len(taken[name]))
    values = np.sort([value for value in taken[name] if value is not None])
    if len(values) < 3:
        return None
    norm = Normalize(values[0], values[-1])
    if values[0] >= 0 and is_geometric(positive := values[values > 0]):
        norm = (
            LogNorm(values[0], values[-1])
            if values[0]
            else SymLogNorm(positive[0], vmin=0, vmax=values[-1])
        )
    ax.figure.colorbar(ScalarMappable(norm, _SHADES), ax=ax, label=title(name))
    return Shading(name, norm)


def frame(ax: "Axes", curves: list[Curve], x: str) -> None:
    """Title the axes, and make one logarithmic if its values call for that."""
    from matplotlib.ticker import LogLocator, NullFormatter

    fields = list(dict.fromkeys(curve.names["y"] for curve in curves))
    ax.set_xlabel(title(x))
    errors = len(fields) > 1 and all(field.endswith("_error") for field in fields)
    ax.set_ylabel("error" if errors else ", ".join(map(title, fields)))

    grid = np.unique(max((curve.x for curve in curves), key=len))
    lowest = np.nanmin([np.inf, *(curve.x[0] for curve in curves)])
    if ax.get_xscale() == "linear" and lowest >= 0 and is_geometric(grid[grid > 0]):
        if lowest > 0:
            ax.set_xscale("log")
        else:  # a ridge of 0 gets a place of its own
            ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(grid[grid > 0][0])))

    values = np.concatenate([curve.y[np.isfinite(curve.y)] for curve in curves])
    if len(values) and ax.get_yscale() == "linear":
        middle = np.median(values)
        # A peak or a tail would flatten the rest. Values that vanish are better seen as 0.
        if values.max() > 10 * middle and values.min() > 1e-6 * abs(middle):
            ax.set_yscale("log")
    ax.autoscale_view()
    for axis in (ax.xaxis, ax.yaxis):
        low, high = sorted(axis.get_view_interval())
        if axis.get_scale() == "log" and 1e-3 < low < high < min(500 * low, 1e5):
            # Too few powers of ten to read the axis by.
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
