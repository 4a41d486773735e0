"""Single fits against scikit-learn's best solver, and a batch against plain Newton's method."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

import rfjax as rf
from benchmarks.peers import agreement, candidates, fastest, objectives, scikit_learn
from benchmarks.timing import race, row
from rfjax.numerics.batching import cores

# The loss, the samples, the features and the ridge.
FITS = [
    ("logistic", 200, 20, 1e-2),
    ("logistic", 700, 70, 1e-3),
    ("logistic", 1200, 120, 1e-4),
    ("logistic", 1200, 480, 1e-4),
    ("logistic", 1200, 2400, 1e-4),
    ("logistic", 5000, 900, 1e-2),
    ("logistic", 20_000, 500, 1e-3),
    ("squared", 200, 20, 1e-2),
    ("squared", 330, 770, 1e-1),
    ("squared", 3000, 150, 1e-3),
    ("squared", 1200, 2400, 1e-4),
    ("squared", 20_000, 500, 1e-3),
    ("hinge", 200, 20, 1e-2),
    ("hinge", 1200, 120, 1.0),
    ("hinge", 1500, 1500, 1e-2),
    ("hinge", 10_000, 300, 1.0),
    ("hinge", 10_000, 300, 1e-2),
]


def fit_row(loss: str, rows: int, width: int, ridge: float) -> dict:
    """One fit to ReLU features of inputs with a quarter as many dimensions, and noisy labels."""
    random, dim = np.random.default_rng(0), max(4, min(rows, width) // 4)
    inputs = random.standard_normal((rows, dim))
    X = np.maximum(inputs @ random.standard_normal((dim, width)) / np.sqrt(dim), 0)
    y = inputs[:, 0] + 0.5 * random.standard_normal(rows)
    task, y = ("regression", y) if loss == "squared" else ("classification", np.sign(y))
    ours, ridges = partial(rf.fit, X, y, loss, ridge, task), np.array([ridge])
    fit = ours()

    solvers = candidates(loss, X.shape, False)
    if loss == "squared":
        ridge_fit = partial(scikit_learn, Ridge)
        iterative = [partial(ridge_fit, solver="lsqr", tol=10.0**-e) for e in (6, 8, 10)]
        solvers = [[partial(ridge_fit, solver="cholesky")], iterative]
    if loss == "hinge":
        solvers = solvers[-1:]  # scikit-learn's only one
    laps = int(np.clip(1e7 / X.size, 2, 100))
    # Runs of laps alternate, so caches are warm. Threaded BLAS goes last: its idle threads spin.
    solver = fastest(solvers, loss, X, y, ridges, fit.objective)
    with threadpool_limits(1):
        works = ours, partial(solver, X, y, ridges)
        our_time, peer = np.min([[race(work, laps=laps)[0] for work in works] for _ in range(3)], 0)
    threaded = fastest(solvers, loss, X, y, ridges, fit.objective, cores())
    if (took := race(partial(threaded, X, y, ridges), laps=3 * laps)[0]) < peer:
        solver, peer = threaded, took
    return row(
        f"fit: {loss}, {rows} × {width}, ridge {ridge:g}",
        our_time,
        peer,
        f"scikit-learn ({solver.keywords.get('solver', 'liblinear')})",
        1,
        agreement(fit.gap, objectives(loss, X, y, ridge, solver(X, y, ridges)), fit.objective),
    )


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
    ours = partial(rf.fit, X, y, "logistic", 1e-4, "classification")
    theirs = partial(plain_newton, X, y, 1e-4, 1e-8)
    fit, objective = ours(), np.asarray(theirs())
    return row(
        f"{fits} logistic fits, {size} × {size}, on {jax.devices()[0].device_kind}",
        *race(ours, theirs, laps=3),
        "plain batched Newton, float64",
        2,
        agreement(fit.gap, objective, fit.objective),
    )
