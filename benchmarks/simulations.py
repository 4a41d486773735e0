"""Simulated figures and single fits, against scikit-learn, SciPy and Clarabel.

A peer gets the same draws, shared between widths as ours are. For each width it gets whichever of
its solvers and tolerances is fastest among those that reach, on the first trial, the gap that
we promise. It runs both as one process a core and as one threaded process, and its better
time counts. Times exclude our compilation and the peers' start-up.
"""

import os
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import clarabel
import jax
import jax.numpy as jnp
import numpy as np
from joblib import Parallel, delayed, parallel_config
from scipy import linalg, sparse, special
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC, LinearSVR
from threadpoolctl import threadpool_limits

import rfjax as rf

CORES = os.cpu_count() or 1
TEST_SAMPLES = 2000
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "sign": np.sign,
    "step": lambda x: 1.0 * (x >= 0),
    "tanh": np.tanh,
}
LOSSES = {
    "squared": lambda y, z: (z - y) ** 2 / 2,
    "logistic": lambda y, z: np.logaddexp(0, -y * z),
    "hinge": lambda y, z: np.maximum(1 - y * z, 0),
    "lad": lambda y, z: np.abs(z - y),
}
SLOPES = {"squared": lambda y, z: z - y, "logistic": lambda y, z: -y * special.expit(-y * z)}
GAPS = {"squared": 1e-8, "logistic": 1e-8, "hinge": 1e-6, "lad": 1e-6}

# Maps the features, the labels and the ridges to one row of weights a ridge.
Solver = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def seconds(work: Callable[[], Any], repeats: int = 2) -> tuple[float, Any]:
    """The least time that `work` takes, and its result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def objectives(loss: str, X: np.ndarray, y: np.ndarray, ridges: Any, weights: np.ndarray) -> Any:
    return LOSSES[loss](y, weights @ X.T).mean(-1) + ridges * (weights**2).sum(-1) / 2


def scikit_learn(model: type, X: np.ndarray, y: np.ndarray, ridges: Any, **options: Any) -> Any:
    (penalty,) = len(y) * ridges
    strength = {"alpha": penalty} if model is Ridge else {"C": 1 / penalty}
    with warnings.catch_warnings(action="ignore"):  # accuracy is checked by the caller
        return model(fit_intercept=False, **strength, **options).fit(X, y).coef_.reshape(1, -1)


def scipy_ridge(X: np.ndarray, y: np.ndarray, ridges: Any, spectral: bool) -> np.ndarray:
    """One Gram matrix on the smaller side, then a Cholesky factor a ridge, or one `eigh`."""
    wide = X.shape[1] > len(X)
    gram, right = (X @ X.T, y) if wide else (X.T @ X, y @ X)
    if spectral:
        values, vectors = linalg.eigh(gram, driver="evd", check_finite=False)
        solved = (right @ vectors / (values + len(X) * ridges[:, None])) @ vectors.T
    else:
        solved = np.empty((len(ridges), len(gram)))
        for row, ridge in zip(solved, ridges, strict=True):
            shifted = gram.copy()
            shifted.flat[:: len(gram) + 1] += len(X) * ridge
            factor = linalg.cho_factor(shifted.T, lower=True, overwrite_a=True, check_finite=False)
            row[:] = linalg.cho_solve(factor, right, check_finite=False)
    return solved @ X if wide else solved


def clarabel_fit(X: np.ndarray, y: np.ndarray, ridges: Any, loss: str, dual: bool) -> np.ndarray:
    """Hinge or LAD as a quadratic programme, in the weights or in the multipliers."""
    (m, k), (penalty,) = X.shape, len(X) * ridges
    signed, eye, low = X * y[:, None], sparse.identity(m), 1.0 * (loss == "lad")
    if dual:
        P, q = sparse.csc_matrix(np.triu(signed @ signed.T)) / penalty, -np.ones(m)
        A, b = sparse.vstack([eye, -eye]), np.repeat([1.0, low], m)
    else:  # |r| = 2·max(−r, 0) + r
        P = sparse.diags(np.repeat([penalty, 0.0], [k, m]))
        q = np.append(low * signed.sum(0), np.full(m, 1 + low))
        A, b = sparse.bmat([[-signed, -eye], [None, -eye]]), np.repeat([-1.0, 0.0], m)
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, 1
    cones = [clarabel.NonnegativeConeT(2 * m)]
    x = np.array(clarabel.DefaultSolver(P.tocsc(), q, A.tocsc(), b, cones, settings).solve().x)
    return (x @ signed / penalty if dual else x[:k])[None]


def candidates(loss: str, shape: tuple[int, int], path: bool) -> list[list[Solver]]:
    """The peer's solvers, each as a list from its loosest tolerance to its tightest."""
    if loss == "squared":
        return [[partial(scipy_ridge, spectral=spectral)] for spectral in {False, path}]
    if loss == "logistic":
        names = ["newton-cg", "lbfgs"] + ["newton-cholesky"] * int(shape[1] <= min(800, shape[0]))
        fit = partial(scikit_learn, LogisticRegression, max_iter=2000)
        return [[partial(fit, solver=s, tol=10.0**-e) for e in range(5, 11)] for s in names]
    linear = (
        partial(scikit_learn, LinearSVC, loss="hinge")
        if loss == "hinge"
        else partial(scikit_learn, LinearSVR)
    )
    liblinear = [partial(linear, tol=tol, max_iter=3000, random_state=0) for tol in (1e-6, 1e-9)]
    return [[partial(clarabel_fit, loss=loss, dual=dual)] for dual in (False, True)] + [liblinear]


def error(loss: str, X: np.ndarray, y: np.ndarray, ridges: Any, weights: Any, best: Any) -> float:
    """The relative duality gap, or for a kinked loss only the excess over the `best` objective."""
    objective = objectives(loss, X, y, ridges, weights)
    if loss not in SLOPES:
        return np.max(objective / best - 1)
    gradient = SLOPES[loss](y, weights @ X.T) @ X / len(X) + ridges[:, None] * weights
    return np.max((gradient**2).sum(-1) / (2 * ridges * objective))


def fastest(
    solvers: list[list[Solver]], loss: str, X: np.ndarray, y: np.ndarray, ridges: Any, best: Any
) -> Solver:
    """The fastest solver, on one thread, that reaches the gap that we promise."""
    timed: list[tuple[float, Solver]] = []
    with threadpool_limits(1):
        for tolerances in solvers:
            for solver in tolerances:
                took, weights = seconds(partial(solver, X, y, ridges), 1)
                if error(loss, X, y, ridges, weights, best) <= GAPS[loss]:
                    again = seconds(partial(solver, X, y, ridges), 3)[0] if took < 0.02 else took
                    timed.append((min(took, again), solver))
                    break
                if any(took > other for other, _ in timed):
                    break
    return min(timed, key=lambda pair: pair[0])[1]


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
        for row, width, solver in zip(weights, self.widths, solvers, strict=True):
            row[:, :width] = solver(X[:, :width], y, self.ridges)
        weights = weights.reshape(-1, X.shape[1])
        prediction = weights @ fresh.T
        errors = (prediction - labels) ** 2 if self.noise else prediction * labels < 0
        ridges = np.tile(self.ridges, len(self.widths))
        return objectives(self.loss, X, y, ridges, weights), errors.mean(-1)


def figure_row(figure: Figure, trials: int) -> dict:
    problem = figure.problem()
    rf.simulate(problem, figure.dim, 1)  # compile
    ours, runs = seconds(lambda: rf.simulate(problem, figure.dim, trials))

    X, y = figure.data(0, False)
    path = len(figure.ridges) > 1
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
    with parallel_config("loky", n_jobs=CORES, inner_max_num_threads=1), Parallel() as pool:
        pool(delayed(figure.data)(0, False) for _ in range(2 * CORES))  # start the processes
        peer, results = seconds(lambda: pool(jobs), 1 if figure.loss in ("hinge", "lad") else 2)
    if figure.loss not in ("hinge", "lad"):  # whose solvers use one thread
        peer = min(peer, trials * seconds(lambda: figure.peer_trial(solvers, 0), 1)[0])

    objective, test_error = np.transpose(results, (1, 2, 0)).reshape(2, *runs.shape)
    return {
        "work": f"{figure.name}: {problem.size} points × {trials} trials, dim {figure.dim}",
        "ours": ours,
        "peer": peer,
        "peer_name": figure.peer,
        "target": figure.target,
        "accuracy": _accuracy(runs.gap, objective, runs.objective)
        + f", test errors within {np.abs(test_error / runs.test_error - 1).max():.0e}",
    }


def _accuracy(gap: np.ndarray, theirs: np.ndarray, ours: np.ndarray) -> str:
    return f"our gap {np.max(gap):.0e}, objectives within {np.abs(theirs / ours - 1).max():.0e}"


def fit_row(loss: str, rows: int, width: int, ridge: float) -> dict:
    """One fit to ReLU features of inputs with a quarter as many dimensions, and noisy labels."""
    random, dim = np.random.default_rng(0), max(4, min(rows, width) // 4)
    inputs = random.standard_normal((rows, dim))
    X = np.maximum(inputs @ random.standard_normal((dim, width)) / np.sqrt(dim), 0)
    y = inputs[:, 0] + 0.5 * random.standard_normal(rows)
    task, y = ("regression", y) if loss == "squared" else ("classification", np.sign(y))
    repeats, ridges = 30 if X.size < 1e5 else 3, np.array([ridge])
    ours, fit = seconds(lambda: rf.fit(X, y, loss, ridge, task), 1 + repeats)

    solvers = candidates(loss, X.shape, False)
    if loss == "squared":
        ridge_fit = partial(scikit_learn, Ridge)
        iterative = [partial(ridge_fit, solver="lsqr", tol=10.0**-e) for e in (6, 8, 10)]
        solvers = [[partial(ridge_fit, solver="cholesky")], iterative]
    solver = fastest(solvers, loss, X, y, ridges, fit.objective)
    peer, weights = seconds(lambda: solver(X, y, ridges), repeats)
    with threadpool_limits(1):
        peer = min(peer, seconds(lambda: solver(X, y, ridges), repeats)[0])
    return {
        "work": f"fit: {loss}, {rows} × {width}, ridge {ridge:g}",
        "ours": ours,
        "peer": peer,
        "peer_name": f"scikit-learn ({solver.keywords['solver']})",
        "target": 1,
        "accuracy": _accuracy(fit.gap, objectives(loss, X, y, ridge, weights), fit.objective),
    }


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None, None))
def plain_newton(X: jax.Array, y: jax.Array, ridge: float, gap: float) -> jax.Array:
    """Undamped Newton steps on the logistic loss in float64, until the duality gap is `gap`."""

    def objective(w: jax.Array) -> jax.Array:
        return jax.nn.softplus(-y * (X @ w)).mean() + ridge * w @ w / 2

    def unsolved(w: jax.Array) -> jax.Array:
        value, gradient = jax.value_and_grad(objective)(w)
        return gradient @ gradient / (2 * ridge) > gap * value

    def step(w: jax.Array) -> jax.Array:
        p = jax.nn.sigmoid(X @ w)
        hessian = (X.T * (p * (1 - p) / len(X))) @ X + ridge * jnp.eye(len(w))
        factor = jax.scipy.linalg.cho_factor(hessian)
        return w - jax.scipy.linalg.cho_solve(factor, jax.grad(objective)(w))

    return objective(jax.lax.while_loop(unsolved, step, jnp.zeros(X.shape[1])))


def batched_row(fits: int = 50, size: int = 1200) -> dict:
    random, dim = np.random.default_rng(0), size // 3
    inputs = random.standard_normal((fits, size, dim))
    X = jnp.sign(inputs @ random.standard_normal((fits, dim, size)))
    y = np.sign(inputs[..., 0])
    ours, fit = seconds(lambda: rf.fit(X, y, "logistic", 1e-4, "classification"), 3)
    peer, objective = seconds(lambda: np.asarray(plain_newton(X, y, 1e-4, 1e-8)), 3)
    return {
        "work": f"{fits} logistic fits, {size} × {size}, on {jax.devices()[0].device_kind}",
        "ours": ours,
        "peer": peer,
        "peer_name": "plain batched Newton, float64",
        "target": 2,
        "accuracy": _accuracy(fit.gap, objective, fit.objective),
    }


def figures(quick: bool) -> list[Figure]:
    """The papers' sizes, or with `quick` half of them. Widths run from m/10 to 2m."""

    def figure(
        name: str,
        loss: str,
        activation: str,
        dim: int,
        alpha: int,
        count: int,
        *rest: Any,
        **teacher: float,
    ) -> Figure:
        dim = dim // 2 if quick else dim
        widths = np.rint(np.linspace(0.1, 2, count) * alpha * dim).astype(int)
        return Figure(
            name, loss, activation, dim, alpha, widths, np.atleast_1d(rest[0]), *rest[1:], **teacher
        )

    exact = "Clarabel or liblinear"
    return [
        figure("Figure 1a, squared", "squared", "relu", 400, 2, 20, 1e-3, "SciPy", 2, noise=0.1),
        figure("Figure 1b, logistic", "logistic", "sign", 400, 3, 20, 1e-4, "scikit-learn", 2),
        figure("Figure 3a, hinge", "hinge", "step", 200, 3, 8, 1e-4, exact, 5, flip=0.05),
        figure("Figure 3b, LAD", "lad", "step", 200, 3, 8, 1e-4, exact, 5, flip=0.05),
        figure(
            "Figure 4, 20 ridges",
            "squared",
            "tanh",
            200,
            4,
            20,
            np.geomspace(1e-4, 10, 20),
            "SciPy",
            5,
        ),
    ]


FITS = [
    ("logistic", 200, 20, 1e-2),
    ("logistic", 1200, 120, 1e-4),
    ("logistic", 1200, 480, 1e-4),
    ("logistic", 1200, 2400, 1e-4),
    ("logistic", 20_000, 500, 1e-3),
    ("squared", 200, 20, 1e-2),
    ("squared", 1200, 2400, 1e-4),
    ("squared", 20_000, 500, 1e-3),
]


def rows(quick: bool) -> list[dict]:
    """Our time and the best peer's, for each simulated figure and each single fit."""
    table = [figure_row(figure, trials=2 * CORES) for figure in figures(quick)]
    table += [fit_row(*case) for case in FITS if not (quick and case[1] * case[2] > 1e6)]
    if jax.default_backend() == "gpu":
        table.append(batched_row())
    return table
