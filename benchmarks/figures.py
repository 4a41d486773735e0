"""Whole simulated figures, against a loop over scikit-learn, SciPy or Clarabel.

A peer gets the same draws, shared between widths as ours are. For each width it gets whichever of
its solvers and tolerances is fastest among those that reach, on the first trial, the gap that
we promise. It runs both as one process a core and as one threaded process, and its better
time counts. Times exclude our compilation and the peers' start-up.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed, parallel_config

import rfjax as rf
from benchmarks.peers import Solver, agreement, candidates, fastest, objectives
from benchmarks.timing import race, row
from rfjax.numerics.batching import cores

TEST_SAMPLES = 2000
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "sign": np.sign,
    "step": lambda x: 1.0 * (x >= 0),
    "tanh": np.tanh,
}


class Figure(NamedTuple):
    """A figure of the random-features paper. `noise` is on real labels, and `flip` on signs."""

    name: str
    loss: str
    activation: str
    dim: int
    samples_per_dim: int
    widths: np.ndarray
    ridges: np.ndarray
    peer: str
    target: float
    noise: float = 0.0
    flip: float = 0.0

    def problem(self) -> rf.Problem:
        teacher = (
            rf.Regression(noise=self.noise) if self.noise else rf.Classification(flip=self.flip)
        )
        features = rf.RandomFeatures(self.activation, self.widths[:, None] / self.dim)
        return rf.Problem(teacher, features, self.loss, self.samples_per_dim, self.ridges)

    def data(self, trial: int, test: bool) -> tuple[np.ndarray, np.ndarray]:
        """The features and labels that `simulate` draws with seed 0, in plain NumPy."""

        def stream(*key: int) -> np.random.Generator:
            seed = np.random.SeedSequence(0, spawn_key=(trial, *key))
            return np.random.Generator(np.random.SFC64(seed))

        rows, own = (TEST_SAMPLES, 3) if test else (self.samples_per_dim * self.dim, 2)
        mixing = stream(0, 0).standard_normal((self.widths[-1], self.dim)) / np.sqrt(self.dim)
        inputs = stream(own, 0).standard_normal((rows, self.dim))
        field = inputs.sum(1) / np.sqrt(self.dim)
        if self.noise:
            y = field + (not test) * self.noise * stream(own, 3).standard_normal(rows)
        else:
            chance = np.where(field > 0, 1 - self.flip, self.flip)
            y = np.where(stream(own, 2).random(rows) < chance, 1.0, -1.0)
        return ACTIVATIONS[self.activation](mixing @ inputs.T).T, y

    def peer_trial(self, solvers: list[Solver], trial: int) -> tuple[np.ndarray, np.ndarray]:
        """The objectives and test errors of one trial."""
        (X, y), (fresh, labels) = self.data(trial, False), self.data(trial, True)
        weights = np.zeros((len(self.widths), len(self.ridges), X.shape[1]))
        for own, width, solver in zip(weights, self.widths, solvers, strict=True):
            own[:, :width] = solver(X[:, :width], y, self.ridges)
        weights = weights.reshape(-1, X.shape[1])
        prediction = weights @ fresh.T
        errors = (prediction - labels) ** 2 if self.noise else prediction * labels < 0
        ridges = np.tile(self.ridges, len(self.widths))
        return objectives(self.loss, X, y, ridges, weights), errors.mean(-1)


def figures(quick: bool) -> list[Figure]:
    """The papers' sizes, or with `quick` half of them. Widths run from m/10 to 2m."""

    def sizes(dim: int, samples_per_dim: int, count: int) -> tuple[int, int, np.ndarray]:
        dim = dim // 2 if quick else dim
        widths = np.rint(np.linspace(0.1, 2, count) * samples_per_dim * dim).astype(int)
        return dim, samples_per_dim, widths

    ridge, path, exact = np.array([1e-4]), np.geomspace(1e-4, 10, 20), "Clarabel or liblinear"
    larger = np.array([1e-3])
    return [
        Figure(
            "Figure 1a, squared", "squared", "relu", *sizes(400, 2, 20), larger, "SciPy", 2, 0.1
        ),
        Figure(
            "Figure 1b, logistic", "logistic", "sign", *sizes(400, 3, 20), ridge, "scikit-learn", 2
        ),
        Figure("Figure 3a, hinge", "hinge", "step", *sizes(200, 3, 8), ridge, exact, 5, flip=0.05),
        Figure("Figure 3b, LAD", "lad", "step", *sizes(200, 3, 8), ridge, exact, 5, flip=0.05),
        Figure("Figure 4, 20 ridges", "squared", "tanh", *sizes(200, 4, 20), path, "SciPy", 5),
    ]


def figure_row(figure: Figure, trials: int) -> dict:
    problem = figure.problem()
    simulate = partial(rf.simulate, problem, figure.dim, trials)
    runs, (X, y), path = simulate(), figure.data(0, False), len(figure.ridges) > 1
    solvers = [
        fastest(
            candidates(figure.loss, (len(X), k), path),
            figure.loss,
            X[:, :k],
            y,
            figure.ridges,
            best,
        )
        for k, best in zip(figure.widths, runs.objective[..., 0], strict=True)
    ]
    jobs = [delayed(figure.peer_trial)(solvers, trial) for trial in range(trials)]
    with parallel_config("loky", n_jobs=cores(), inner_max_num_threads=1), Parallel() as pool:
        results = pool(jobs)  # which also starts the processes
        ours, peer = race(simulate, lambda: pool(jobs), laps=4)
    if figure.loss not in ("hinge", "lad"):  # whose solvers use one thread
        peer = min(peer, trials * race(lambda: figure.peer_trial(solvers, 0), laps=1)[0])

    objective, test_error = np.transpose(results, (1, 2, 0)).reshape(2, *runs.shape)
    return row(
        f"{figure.name}: {problem.size} points × {trials} trials, dim {figure.dim}",
        ours,
        peer,
        figure.peer,
        figure.target,
        agreement(runs.gap, objective, runs.objective)
        + f", test errors within {np.abs(test_error / runs.test_error - 1).max():.0e}",
    )


def scaling_row(figure: Figure, trials: int) -> dict:
    """Time should be linear in the trials."""
    simulate = partial(rf.simulate, figure.problem(), figure.dim)
    few, many = simulate(trials), simulate(10 * trials)
    short, long = race(lambda: simulate(trials), lambda: simulate(10 * trials), laps=2)
    change = np.abs(many.test_error[..., :trials] / few.test_error - 1).max()
    return row(
        f"{figure.name}: {10 * trials} trials",
        long,
        10 * short,
        f"ten times {trials} trials",
        0.8,
        f"the shared trials' test errors within {change:.0e}",
    )
