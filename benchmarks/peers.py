"""Other libraries' solvers for one fit, and the choice of the fastest that is accurate enough."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import clarabel
import numpy as np
from scipy import linalg, sparse, special
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC, LinearSVR
from threadpoolctl import threadpool_limits

from benchmarks.timing import race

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
    tolerances = 1e-3, 1e-4, 1e-5, 1e-6, 1e-9
    liblinear = [partial(linear, tol=tol, max_iter=3000, random_state=0) for tol in tolerances]
    return [[partial(clarabel_fit, loss=loss, dual=dual)] for dual in (False, True)] + [liblinear]


def error(loss: str, X: np.ndarray, y: np.ndarray, ridges: Any, weights: Any, best: Any) -> float:
    """The relative duality gap, or for a kinked loss only the excess over the `best` objective."""
    objective = objectives(loss, X, y, ridges, weights)
    if loss not in SLOPES:
        return np.max(objective / best - 1)
    gradient = SLOPES[loss](y, weights @ X.T) @ X / len(X) + ridges[:, None] * weights
    return np.max((gradient**2).sum(-1) / (2 * ridges * objective))


def fastest(
    solvers: list[list[Solver]],
    loss: str,
    X: np.ndarray,
    y: np.ndarray,
    ridges: Any,
    best: Any,
    threads: int = 1,
) -> Solver:
    """The fastest solver, on so many threads, that reaches the gap that we promise."""
    timed: list[tuple[float, Solver]] = []
    results: list[np.ndarray] = []

    def run(solver: Solver, laps: int) -> float:
        return race(lambda: results.append(solver(X, y, ridges)), laps=laps)[0]

    with threadpool_limits(threads):
        for tolerances in solvers:
            for solver in tolerances:
                took = run(solver, 1)
                if error(loss, X, y, ridges, results.pop(), best) <= GAPS[loss]:
                    timed.append((min(took, run(solver, 3)) if took < 0.02 else took, solver))
                    break
                if any(took > other for other, _ in timed):
                    break
    return min(timed, key=lambda pair: pair[0])[1]


def agreement(gap: np.ndarray, theirs: np.ndarray, ours: np.ndarray) -> str:
    return f"our gap {np.max(gap):.0e}, objectives within {np.abs(theirs / ours - 1).max():.0e}"
