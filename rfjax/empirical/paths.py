"""Sort a batch's points by the work that they share, and solve them in that order."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from threading import Event
from typing import NamedTuple

import numpy as np

from rfjax.empirical.attempts import Attempts, Objective, Solution
from rfjax.empirical.design import Design
from rfjax.empirical.devices import repeat
from rfjax.empirical.solver import solve
from rfjax.empirical.sources import Draw, Source, fingerprint
from rfjax.empirical.sweep import sweep
from rfjax.model.kernels import Kernel
from rfjax.model.problem import Problem
from rfjax.numerics.arrays import positions

_LONGEST_PATH = 256  # which bounds the memory of a path's fits


class Path(NamedTuple):
    """Points that differ only in their ridges, which fall so that the easiest fit comes first."""

    rows: int
    width: int
    teacher: Hashable
    loss: int
    problem: Problem  # its ridge means nothing
    kernel: Kernel
    ridges: np.ndarray
    places: np.ndarray  # in the flattened batch

    def part(self, chosen: slice | np.ndarray) -> "Path":
        return self._replace(ridges=self.ridges[chosen], places=self.places[chosen])


class Fits(NamedTuple):
    """What is kept of fits until they are tested. Arrays start with the axes (points, trials)."""

    weights: np.ndarray
    intercept: np.ndarray
    train_error: np.ndarray
    train_loss: np.ndarray
    gap: np.ndarray
    status: np.ndarray


def families(problem: Problem, source: Source) -> list[list[Path]]:
    """The paths, grouped by the draw that they share."""
    ridges = np.broadcast_to(problem.ridge, problem.shape).ravel()
    bare = problem.unchecked(teacher=problem.teacher.prepared(), ridge=np.zeros(()))
    places = np.argsort(positions(bare.shape, problem.shape), kind="stable").reshape(bare.size, -1)
    kernels = problem.loss.kernel(problem.teacher.task)
    own_kernels = [kernels[index] for index in np.ndindex(kernels.shape)]
    alike: dict[Hashable, dict[tuple, list]] = defaultdict(lambda: defaultdict(list))
    for index, loss, own in zip(
        np.ndindex(bare.shape), positions(kernels.shape, bare.shape), places, strict=True
    ):
        point = bare[index]
        rows, width = source.size(point)
        key = rows, width, fingerprint(point.teacher), loss
        alike[source.family(point)][key].append((point, own))

    def paths(family: dict[tuple, list]) -> Iterator[Path]:
        for key, members in sorted(family.items()):
            own = np.concatenate([own for _, own in members])
            own = own[np.argsort(-ridges[own], kind="stable")]
            whole = Path(*key, members[0][0], own_kernels[key[-1]], ridges[own], own)  # type: ignore[call-arg]
            for first in range(0, len(own), _LONGEST_PATH):
                yield whole.part(slice(first, first + _LONGEST_PATH))

    return [list(paths(family)) for family in alike.values()]


def solve_paths(
    design: Design, draw: Draw, paths: Sequence[Path], stop: Event
) -> Iterator[tuple[Path, Fits]]:
    """Parts of the paths with their fits: first all that sweeps solve, and then the rest."""

    @lru_cache(maxsize=1)
    def labels(rows: int, teacher: Hashable) -> np.ndarray:
        return draw.labels(problems[teacher], rows)

    def objective(path: Path) -> Objective:
        classifies = path.problem.teacher.task == "classification"
        own = labels(path.rows, path.teacher)
        return Objective(repeat(path.kernel, design.stack), own, classifies, path.width)

    def fits(path: Path, solved: Solution) -> tuple[Path, Fits]:
        own, prediction = labels(path.rows, path.teacher), solved.prediction[..., : path.rows]
        error = path.problem.teacher.error(own, prediction).mean(-1)
        return path, Fits(*solved[:2], error, solved.loss, solved.gap, solved.status)

    problems = {path.teacher: path.problem for path in paths}
    left = [np.ones(len(path.ridges), bool) for path in paths]
    for curve in _quadratic_curves(paths):
        widths = np.array([paths[i].width for i in curve])
        ridges = np.array([paths[i].ridges for i in curve])
        attempts = Attempts(design, objective(paths[curve[-1]]), stop)
        for row, columns, solved in sweep(attempts, widths, ridges):
            left[curve[row]][columns] = False
            yield fits(paths[curve[row]].part(columns), solved)

    guess, data = None, None
    for path in (path.part(own) for path, own in zip(paths, left, strict=True) if own.any()):
        if data != (data := (path.rows, path.teacher)):
            guess = None
        solutions = solve(design, objective(path), design.each(path.ridges).T, guess, stop)
        guess = solutions[0]
        yield fits(path, Solution(*map(np.array, zip(*solutions, strict=True))))


def _quadratic_curves(paths: Sequence[Path]) -> Iterator[list[int]]:
    """The places of paths that have a quadratic loss, the same labels and several widths."""
    curves = defaultdict(list)
    for i, path in enumerate(paths):
        curves[path.rows, path.teacher, path.loss, len(path.ridges)].append(i)
    return (own for own in curves.values() if len(own) > 1 and paths[own[0]].kernel.is_quadratic())
