"""From options as typed on a command line to problems, with one axis for each swept number."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rfjax.model.checks import as_name
from rfjax.model.features import Covariance, Features, Isotropic, RandomFeatures
from rfjax.model.links import LINKS
from rfjax.model.losses import LOSSES, Huber, Quantile
from rfjax.model.problem import Problem
from rfjax.model.teachers import Classification, Regression
from rfjax.report.curves import is_geometric

MOST_POINTS = 10_000_000
NAMES = ("loss", "activation")
NUMBERS = (
    *("features_per_dim", "samples_per_dim", "ridge", "signal", "offset", "flip", "noise"),
    *("threshold", "level"),
)
WIDTHS, SAMPLES = "0.3:3:19", "0.5:8:16"
_RANGE_POINTS = 20
_SMOOTH_POINTS = 256


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_numbers(name: str, text: str) -> np.ndarray:
    """Numbers and ranges `start:stop[:count][:log]`, separated by commas."""
    values = []
    for item in text.strip(" ,[]").split(","):
        parts = [part.strip().lower() for part in item.split(":")]
        log = parts[-1] == "log"
        try:
            start, *rest = map(float, parts[:-1] if log else parts)
            stop, count = (*rest, _RANGE_POINTS)[:2] if rest or log else (start, 1)
            if len(rest) > 2:
                raise ValueError
        except ValueError:
            raise ValueError(
                f"{flag(name)} must be a number, a list such as 1,2,4, or a range such as "
                f"0.5:8:16 or 1e-4:1:9:log (start:stop:count); got {text!r}"
            ) from None
        if not (math.isfinite(start) and math.isfinite(stop)):
            raise ValueError(f"{flag(name)} must be finite, got {item!r}")
        if rest and not (2 <= count <= MOST_POINTS and count == int(count)):
            raise ValueError(
                f"{flag(name)} has the range start:stop:count, whose count must be a whole number "
                f"from 2 to {MOST_POINTS:,}; got {item!r}"
            )
        if log and min(start, stop) <= 0:
            raise ValueError(f"{flag(name)} needs both ends of a log range above 0, got {item!r}")
        spaced = (np.geomspace if log else np.linspace)(start, stop, int(count))
        values.append(spaced if not rest else _tidy(spaced))
    return np.concatenate(values)


def _tidy(values: np.ndarray) -> np.ndarray:
    """Round to 13 digits, so that a range meets 0.3, or an interpolation threshold, exactly."""
    if len(values) > 10_000:
        return values
    return np.array([float(f"{value:.13g}") for value in values])


class Sweep(NamedTuple):
    """A grid of numbers, whose last axis is `x`, for each choice of loss and activation."""

    problems: list[tuple[dict[str, str], Problem]]  # each with the names that set it apart
    x: str
    values: np.ndarray  # of `x`

    def smooth(self, problem: Problem) -> Problem:
        """`problem` with more values of `x` between the given ones, for drawing a line."""
        knots = np.unique(self.values)
        steps = _SMOOTH_POINTS // len(knots)
        if len(knots) < 2 or steps < 2 or self.x not in problem.inputs():
            return problem
        places = np.linspace(0, len(knots) - 1, (len(knots) - 1) * steps + 1)
        dense = np.interp(places, np.arange(len(knots)), knots)
        if knots[0] >= 0 and is_geometric(positive := knots[knots > 0]):
            dense = np.append(knots[knots == 0], _between(positive, steps))
        return problem.replace(**{self.x: dense})


def _between(knots: np.ndarray, steps: int) -> np.ndarray:
    inner = np.geomspace(knots[:-1], knots[1:], steps, endpoint=False, axis=1)
    return np.append(inner, knots[-1])


def build(options: Mapping[str, Any]) -> Sweep:
    """The problems that `options` describe. An option that is None has its default."""
    given = {name: value for name, value in options.items() if value is not None}
    kind = given.get("features", "covariance" if "eigenvalues" in given else "random")
    given["features"] = as_name("--features", kind, ("random", "isotropic", "covariance"))
    regresses = "readout" in given or given.get("link", "sign").strip().lower() not in LINKS
    task = given.get("task", "regression" if regresses else "classification")
    given["task"] = as_name("--task", task, ("classification", "regression"))

    numbers = {name: parse_numbers(name, given[name]) for name in NUMBERS if name in given}
    ranged = any(":" in given[name] for name in numbers)
    if given["features"] == "random" and "features_per_dim" not in numbers:
        numbers["features_per_dim"] = parse_numbers("features_per_dim", "2" if ranged else WIDTHS)
        ranged = True
    elif given["features"] == "random":
        ranged = any(len(values) > 1 for values in numbers.values())
    numbers.setdefault("samples_per_dim", parse_numbers("samples", "3" if ranged else SAMPLES))

    x = max((name for name in NUMBERS if name in numbers), key=lambda name: len(numbers[name]))
    asked = str(given.get("x")).strip().lower().replace("-", "_")
    x = asked if asked in numbers else x
    axes = [name for name, values in numbers.items() if len(values) > 1 and name != x] + [x]
    if (size := math.prod(len(numbers[name]) for name in axes)) > MOST_POINTS:
        raise ValueError(
            f"a sweep may have at most {MOST_POINTS:,} points, but "
            f"{' × '.join(map(flag, axes))} gives {size:,}"
        )
    grid = {name: values[0] for name, values in numbers.items()}
    swept = [name for name in axes if len(numbers[name]) > 1]
    grid |= dict(zip(swept, np.ix_(*(numbers[name] for name in swept)), strict=True))
    problems = [(names, _problem(given | grid | names)) for names in _choices(given)]
    _refuse_unused(given, [problem for _, problem in problems])
    return Sweep(problems, x, numbers[x])


def _choices(given: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """Every combination of the names that were given as lists."""
    lists = {
        name: given[name].strip(" ,").split(",") for name in NAMES if "," in given.get(name, "")
    }
    for choice in itertools.product(*lists.values()):
        yield {name: value.strip().lower() for name, value in zip(lists, choice, strict=True)}


def _pick(given: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def _problem(given: Mapping[str, Any]) -> Problem:
    shared = _pick(given, "link", "signal", "offset", "noise")
    if given["task"] == "regression":
        teacher: Any = Regression(**shared, **_pick(given, "readout"))
    else:
        teacher = Classification(**shared, **_pick(given, "flip"))
    usual = "squared" if given["task"] == "regression" else "logistic"
    loss: Any = as_name("--loss", given.get("loss", usual), [*LOSSES, "quantile"])
    if loss in ("huber", "quantile"):
        loss = (
            Huber(**_pick(given, "threshold"))
            if loss == "huber"
            else Quantile(**_pick(given, "level"))
        )
    sizes = _pick(given, "samples_per_dim", "ridge", "fit_intercept")
    return Problem(teacher, _features(given), loss, **sizes)


def _features(given: Mapping[str, Any]) -> Features:
    if given["features"] == "isotropic":
        return Isotropic()
    if given["features"] == "covariance":
        if "eigenvalues" not in given:
            raise ValueError("--features covariance needs --eigenvalues, such as 4,1,0.25")
        eigenvalues = parse_numbers("eigenvalues", given["eigenvalues"])
        if "alignment" in given:
            return Covariance(eigenvalues, parse_numbers("alignment", given["alignment"]))
        return Covariance(eigenvalues, np.full(len(eigenvalues), 1 / len(eigenvalues)))
    ensemble = given.get("ensemble", "gaussian")
    if any(character.isdigit() for character in ensemble):
        ensemble = parse_numbers("ensemble", ensemble)
    return RandomFeatures(given.get("activation", "relu"), given["features_per_dim"], ensemble)


_NEEDS = {
    "flip": "--task classification",
    "readout": "--task regression",
    "activation": "--features random",
    "features_per_dim": "--features random",
    "ensemble": "--features random",
    "eigenvalues": "--features covariance",
    "alignment": "--features covariance",
    "threshold": "--loss huber",
    "level": "--loss quantile",
}


def _refuse_unused(given: Mapping[str, Any], problems: list[Problem]) -> None:
    """An option that no problem takes is a mistake, not something to ignore."""
    parts = [part for p in problems for part in (p.teacher, p.features, p.loss)]
    for name, needs in _NEEDS.items():
        if name in given and not any(hasattr(part, name) for part in parts):
            raise ValueError(f"{flag(name)} applies only with {needs}")
