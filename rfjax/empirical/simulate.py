"""`simulate`: draw data for every point and trial, solve each fit, and measure it."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Event
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from rfjax.empirical.design import Design, padded, working_bytes
from rfjax.empirical.devices import require_memory, run_jobs, stack_size
from rfjax.empirical.paths import Fits, Path, families, solve_paths
from rfjax.empirical.rows import RealRows
from rfjax.empirical.simulation import Simulation
from rfjax.empirical.sources import Draw, Source
from rfjax.empirical.synthetic import Synthetic
from rfjax.model.checks import as_count, as_name
from rfjax.model.data import DataTeacher
from rfjax.model.features import Covariance
from rfjax.model.problem import Problem, require_problem
from rfjax.model.results import Status, warn_of_failures
from rfjax.numerics.arrays import is_traced, power_of_two

FORMULATIONS = ("features", "gaussian")
FIELDS = (
    *("test_error", "train_error", "train_loss", "objective", "overlap", "orthogonal_norm"),
    *("intercept", "correlation", "weight_norm", "gap", "status"),
)
# This many fits of a trial keep their weights until they are tested together.
_TESTED_TOGETHER = 512
_BAR_DELAY = 2  # seconds


def simulate(
    problem: Problem,
    dim: int | None = None,
    trials: int = 20,
    seed: int = 0,
    formulation: str = "features",
    test_samples: int = 2000,
) -> Simulation:
    """Draw data for a problem, solve each fit with a certificate, and measure it.

    Trials are spread over every JAX device and host. Long runs show a progress bar in a terminal
    or a notebook.

    Parameters
    ----------
    problem : Problem
    dim : int
        The input dimension n. The numbers of samples and features are rounded to integers.
        Leave it out for a problem from `from_data`, which trains on real rows and tests on all
        the others.
    trials : int
    seed : int
        A point's data depend only on the seed, the trial and its own values. Points share their
        draws, so a curve is smoother than its error bars suggest.
    formulation : "features" or "gaussian"
        Whether to train on the real features or on their Gaussian equivalent.
    test_samples : int
        How many fresh inputs measure the test error. For Gaussian features it is exact instead.

    Returns
    -------
    Simulation
        Its fields have the shape `problem.shape + (trials,)`.
    """
    require_problem(problem)
    if is_traced(problem):
        raise TypeError("simulate cannot run under jit, grad or vmap; give the problem a batch")
    trials, seed = as_count("trials", trials), as_count("seed", seed, least=0)
    test_samples = as_count("test_samples", test_samples, least=2, most=10**8)
    formulation = str(as_name("formulation", formulation, FORMULATIONS))
    gaussian, dim = formulation == "gaussian", None if dim is None else as_count("dim", dim)
    source = _source(problem, dim, seed, gaussian, test_samples)
    require_memory(
        problem.size * (2000 + 24.0 * len(FIELDS) * trials),
        f"a result of {problem.size:,} points × {trials:,} trials",
        "Use fewer points or trials.",
    )

    hosts = jax.process_count()
    share = math.ceil(trials / hosts)
    own = range(share * jax.process_index(), min(trials, share * (jax.process_index() + 1)))
    values = np.zeros((share, problem.size, len(FIELDS)))
    if problem.size:
        _run(source, families(problem, source), own, values)
    if hosts > 1:
        values = multihost_utils.process_allgather(values, tiled=True)[:trials]

    columns = np.ascontiguousarray(values.T).reshape(len(FIELDS), *problem.shape, trials)
    fields = dict(zip(FIELDS, columns, strict=True))
    fields["status"] = fields["status"].astype(np.int32)
    warn_of_failures(problem, fields["status"])
    return Simulation(problem=problem, formulation=formulation, dim=dim, **fields)


def _source(problem: Problem, dim: Any, seed: int, gaussian: bool, test_samples: int) -> Source:
    if isinstance(problem.teacher, DataTeacher) and problem.teacher.rows is not None:
        if not (isinstance(problem.features, Covariance) and problem.fit_intercept):
            raise ValueError(
                "features and fit_intercept must be as from_data made them, since the fits are to "
                "the data's own columns. For other features, pass them to from_data."
            )
        return RealRows.of(problem.teacher.rows, dim, seed, gaussian)
    if dim is None:
        raise ValueError("dim must be given: the input dimension to simulate at, such as dim=200")
    return Synthetic(dim, seed, gaussian, test_samples)


def _run(source: Source, families: list[list[Path]], trials: range, values: np.ndarray) -> None:
    """Fill `values[trial, point, field]` for this host's trials."""
    paths = [path for family in families for path in family]
    rows, width = max(p.rows for p in paths), max(p.width for p in paths)
    largest = padded(rows, width)
    trial_bytes = working_bytes(*largest) + source.extra_bytes(largest)
    what = f"one fit of {rows:,.12g} samples and {width:,.12g} features"
    require_memory(trial_bytes, what, "Use a smaller dim.")
    stack = stack_size(max(len(trials), 1), trial_bytes)
    jobs = [(family, first) for first in range(0, len(trials), stack) for family in families]

    with _progress(values.shape[1] * len(trials)) as advance:

        def work(job: tuple[list[Path], int], stop: Event) -> None:
            family, first = job
            real = trials[first : first + stack]
            widest = max(family, key=lambda path: path.width)
            # Families of many widths get few shapes between them.
            shape = largest[0], min(largest[1], power_of_two(widest.width, 256))
            draw = source.draw(widest.problem, [*real, *[real[-1]] * (stack - len(real))], shape)
            design = Design(
                draw.features,
                family[-1].rows,
                [p.width for p in family],
                widest.problem.fit_intercept,
            )
            solved = solve_paths(design, draw, family, stop)
            for some in _batches(solved, lambda points: advance(points * len(real))):
                places = np.concatenate([path.places for path, _ in some])
                values[first : first + len(real), places] = _measure(draw, some)[: len(real)]

        run_jobs(work, jobs, stack * trial_bytes)


def _batches(
    solved: Iterator[tuple[Path, Fits]], advance: Callable[[int], Any]
) -> Iterator[list[tuple[Path, Fits]]]:
    """Gather the fits that are tested together, and count them as they come."""
    batch: list[tuple[Path, Fits]] = []
    points = 0
    for path, fits in solved:
        advance(count := len(path.places))
        if (points := points + count) > _TESTED_TOGETHER:
            yield batch
            batch, points = [], count
        batch.append((path, fits))
    yield batch


def _measure(draw: Draw, solved: Sequence[tuple[Path, Fits]]) -> np.ndarray:
    """An array of shape (trials, points, fields)."""
    paths, fits = zip(*solved, strict=True)
    weights, intercept, train_error, train_loss, gap, status = (
        np.concatenate(column).swapaxes(0, 1) for column in zip(*fits, strict=True)
    )
    ridges = np.concatenate([path.ridges for path in paths])
    points = [path.problem for path in paths for _ in path.ridges]
    fields = draw.test(points, weights, intercept)._asdict()
    size = np.hypot(fields["overlap"], fields["orthogonal_norm"])
    squared_norm = np.vecdot(weights, weights)
    fields |= {
        "train_error": train_error,
        "train_loss": train_loss,
        "objective": train_loss + ridges * squared_norm / 2,
        "correlation": fields["overlap"] / np.where(size > 0, size, 1.0),
        "weight_norm": np.sqrt(squared_norm),
        "gap": gap,
    }
    for name in ("overlap", "orthogonal_norm", "intercept", "weight_norm"):
        diverges = (status == Status.UNBOUNDED) & (fields[name] != 0)
        fields[name] = np.where(diverges, np.copysign(np.inf, fields[name]), fields[name])
    measured = np.stack([fields[name] for name in FIELDS[:-1]], -1)
    measured[status == Status.NOT_CONVERGED] = np.nan
    return np.concatenate([measured, status[..., None]], -1)


@contextmanager
def _progress(fits: int) -> Iterator[Callable[[int], Any]]:
    """Count solved fits on a bar, which appears in a long run where someone is watching."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not watched or jax.process_index():
        yield lambda count: None
        return
    with warnings.catch_warnings(action="ignore"):  # that a notebook has no widgets
        from tqdm.auto import tqdm
    with tqdm(total=fits, desc="simulating", unit="fit", delay=_BAR_DELAY, leave=False) as bar:
        yield bar.update
