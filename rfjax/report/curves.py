"""Cut results into curves, and find which simulated curve checks which predicted one."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from rfjax.empirical.simulation import Simulation
from rfjax.model.checks import as_name
from rfjax.model.functions import Function
from rfjax.model.losses import Custom, loss_name
from rfjax.model.problem import Problem
from rfjax.model.results import Result

RATIO = "features_per_sample"
# A tuned ridge changes along a curve too, so the axis goes to a size first.
_SIZES = ("samples", "features_per_dim", "samples_per_dim")


@dataclasses.dataclass(eq=False)
class Curve:
    """One line, or one row of error bars, sorted by `x`."""

    x: np.ndarray  # NaN for a baseline, whose problem has no such input
    y: np.ndarray
    error: np.ndarray | None  # standard errors, for a simulation
    names: dict[str, str]  # the loss, the activation and so on
    numbers: dict[str, np.ndarray]  # the other inputs, along the curve
    digests: dict[str, int]  # what is too long to print, such as a spectrum
    settings: dict[str, object]  # how a simulation was run
    label: str | None
    tuned: bool

    @property
    def simulated(self) -> bool:
        return self.error is not None

    def fixed(self, name: str) -> float | None:
        """The value of an input that stays the same along the curve."""
        values = self.numbers.get(name)
        return None if values is None or _moves(values, 0) else float(values[0])


def _moves(values: np.ndarray, axis: int) -> bool:
    return not np.allclose(values, values.take([0], axis), rtol=1e-9, atol=0, equal_nan=True)


def _axes_of(values: np.ndarray) -> list[int]:
    return [axis for axis in range(values.ndim) if _moves(values, axis)]


def is_geometric(values: np.ndarray) -> bool:
    """Whether sorted positive values span a decade, and are spaced more like powers than sums."""
    if len(values) < 2 or values[-1] < 10 * values[0]:
        return False
    if len(values) == 2:
        return bool(values[-1] >= 100 * values[0])
    even = np.linspace(0, 1, len(values))

    def unevenness(x: np.ndarray) -> float:
        return np.abs((x - x[0]) / (x[-1] - x[0]) - even).mean()

    return unevenness(np.log(values)) < 0.5 * unevenness(values)


def axis_values(problem: Problem) -> dict[str, np.ndarray]:
    """Whatever may go on the horizontal axis, at every point."""
    inputs = problem.inputs() | problem.varying()
    inputs[RATIO] = inputs.get("features_per_dim", 1.0) / np.asarray(problem.samples_per_dim)
    return {name: np.broadcast_to(x, problem.shape or (1,)) for name, x in inputs.items()}


def choose_x(problems: Sequence[Problem], x: str | None) -> str:
    """Check the name of the horizontal axis, or find the input that varies along the last axis."""
    varying = list(dict.fromkeys(name for problem in problems for name in problem.varying()))
    inputs = [axis_values(problem) for problem in problems]
    if x is not None:
        x = str(as_name("x", x, dict.fromkeys(name for given in inputs for name in given)))
        if varying and not any(_axes_of(given[x]) for given in inputs if x in given):
            raise ValueError(f"x must be an input that varies ({', '.join(varying)}), got {x!r}")
        return x
    if not varying:
        raise ValueError(
            "nothing varies in these results, so there is no curve to plot; give the problem an "
            "array, such as samples_per_dim=np.linspace(0.5, 8, 50)"
        )

    def merit(name: str) -> tuple[int, int]:
        points = 0
        for problem, given in zip(problems, inputs, strict=True):
            moving = {key: _axes_of(given[key]) for key in problem.varying()}
            last = max((axis for axes in moving.values() for axis in axes), default=None)
            if last is not None and last in moving.get(name, ()):
                points += given[name].shape[last]
        return points, -_SIZES.index(name) if name in _SIZES else -len(_SIZES)

    return max(varying, key=merit)


def _identity(problem: Problem) -> tuple[dict[str, str], dict[str, int]]:
    """The names of a problem's static parts, and digests of the functions among them."""
    names = {
        "teacher": type(problem.teacher).__name__.lower(),
        "features": type(problem.features).__name__.lower().removesuffix("features"),
        "loss": loss_name(problem.loss),
        "fit_intercept": "with" if problem.fit_intercept else "no",
    }
    parts = {"loss": problem.loss.function} if isinstance(problem.loss, Custom) else {}
    for name in ("link", "readout", "activation", "ensemble"):
        parts[name] = getattr(problem.teacher, name, getattr(problem.features, name, None))
    digests = {}
    for name, part in parts.items():
        if isinstance(part, Function):
            digests[name] = hash(part.program.text)
        if part is not None:
            named = isinstance(part, str | Function) and "<" not in str(part)
            names[name] = str(part).strip("_") if named else "custom"
    return names, digests


def _array_digests(problem: Problem) -> Iterator[tuple[str, np.ndarray]]:
    """A number for each point's spectrum, data set or other input with axes of its own."""
    for slot, leaf in problem.numbers():
        if slot.axes:
            batch, array = slot.split(leaf)[0], np.asarray(leaf)
            digests = [hash(array[index].tobytes()) for index in np.ndindex(batch)]
            yield slot.name, np.broadcast_to(np.reshape(digests, batch), problem.shape or (1,))


def count_curves(problem: Problem, x: str) -> int:
    """How many curves `cut` makes of each field."""
    axes = _axes_of(axis_values(problem).get(x, np.zeros(())))
    return problem.size // (problem.shape[axes[-1]] if axes else 1)


def cut(result: Result, x: str, y: str, label: str | None, tuned: bool) -> Iterator[Curve]:
    """The curves of the field `y` against the input `x`, one for each index of the other axes."""
    problem, shape = result.problem, result.problem.shape or (1,)
    values, error = np.asarray(getattr(result, y), float), None
    if isinstance(result, Simulation) and result.shape != problem.shape:
        values, error = getattr(result.mean(), y), getattr(result.sem(), y)
    elif isinstance(result, Simulation):
        error = np.full(shape, np.nan)

    inputs = axis_values(problem)
    position = inputs.pop(x, np.full(shape, np.nan))
    inputs.pop(RATIO, None)
    axes = _axes_of(position)

    def rows(array: np.ndarray) -> np.ndarray:
        array = np.reshape(array, shape)
        if not axes:
            return array.reshape(-1, 1)
        return np.moveaxis(array, axes[-1], -1).reshape(-1, shape[axes[-1]])

    names, functions = _identity(problem)
    static = [field.name for field in dataclasses.fields(result) if field.metadata.get("static")]
    numbers = {name: rows(array) for name, array in inputs.items()}
    arrays = [(name, rows(array)) for name, array in _array_digests(problem)]
    position, values, error = rows(position), rows(values), None if error is None else rows(error)
    for row, order in enumerate(np.argsort(position, kind="stable")):
        digests = dict(functions)
        for name, digest in arrays:
            if np.all(digest[row] == digest[row, 0]):
                digests[name] = hash((digests.get(name), int(digest[row, 0])))
        yield Curve(
            position[row, order],
            values[row, order],
            None if error is None else error[row, order],
            {"y": y} | names,
            {name: array[row, order] for name, array in numbers.items()},
            digests,
            {name: getattr(result, name) for name in static},
            label,
            tuned,
        )


def _distance(curve: Curve, leader: Curve) -> float:
    """How far a simulation's inputs are from those of `leader`, where 1 is too far to pair them."""
    if curve.names != leader.names or curve.numbers.keys() != leader.numbers.keys():
        return np.inf
    if any(digest != leader.digests.get(name, digest) for name, digest in curve.digests.items()):
        return np.inf
    within = (curve.x >= leader.x[0]) & (curve.x <= leader.x[-1])
    distance = 0.0
    for name, own in curve.numbers.items():
        if (fixed := leader.fixed(name)) is not None:
            if not np.allclose(own, fixed, rtol=1e-6, atol=0):
                return np.inf
        elif within.any():
            # An input that follows the curve, such as a tuned ridge, is known only on its grid.
            own, other = own[within], np.interp(curve.x[within], leader.x, leader.numbers[name])
            apart = np.abs(own - other) / (np.abs(own) + np.abs(other) + 1e-300)
            distance = max(distance, 10 * float(np.median(apart)))
    return distance


def group(curves: Sequence[Curve]) -> list[list[Curve]]:
    """The curves of each problem: its prediction first, and then its simulations."""
    groups = [[curve] for curve in curves if not curve.simulated]
    for curve in (curve for curve in curves if curve.simulated):
        distances = [_distance(curve, members[0]) for members in groups]
        if min(distances, default=np.inf) < 1:
            groups[int(np.argmin(distances))].append(curve)
        else:
            groups.append([curve])
    return groups
