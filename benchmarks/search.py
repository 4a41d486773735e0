"""The searches: their time, and their results against dense grids, exact optima and real fits.

Run them with `python -m benchmarks --only search`.
"""

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rfjax as rf
from benchmarks.timing import race, row
from rfjax.model.activations import ACTIVATIONS, hermite_split
from rfjax.model.checks import Name
from rfjax.model.losses import LOSSES

REFERENCE = Path(__file__).parent.parent / "tests" / "reference" / "limits.json"


def error(problem: rf.Problem) -> np.ndarray:
    return np.asarray(rf.predict(problem).test_error)


def random_problems(count: int, quick: bool, random_features: bool = False) -> Iterator[rf.Problem]:
    """Batches of `count` problems, one for each kind of teacher, loss, features and intercept."""
    random = np.random.default_rng(4)

    def spread(low: float, high: float, *own: int) -> np.ndarray:
        return np.exp(random.uniform(np.log(low), np.log(high), (count, *own)))

    def often(values: np.ndarray) -> np.ndarray:
        return values * (random.random(count) < 0.7)

    losses = [("classification", name) for name in ("hinge", "squared", "logistic", "lad")]
    losses = losses[:2] if quick else [*losses, ("regression", "squared"), ("regression", "huber")]
    kinds = ["random"] if quick or random_features else ["random", "covariance"]
    for (task, loss), kind, intercept in itertools.product(losses, kinds, (False, True)):
        offset, samples = often(0.7 * random.normal(size=count)), spread(0.1, 50)
        if task == "regression":
            teacher = rf.Regression("identity", spread(0.3, 3), offset, often(spread(0.02, 3)))
        else:
            teacher = rf.Classification("sign", 1, offset, often(random.uniform(0, 0.3, count)))
        if kind == "random":
            moments = rf.Moments(0, spread(0.3, 1), often(spread(0.05, 1)))
            features = rf.RandomFeatures(moments, samples * spread(0.05, 20))
        else:
            shares = random.dirichlet([0.5] * 4, count)[:, :3]
            features = rf.Covariance(spread(1e-3, 10, 3), shares)
        yield rf.Problem(teacher, features, loss, samples, spread(1e-5, 3), intercept)


def ridge_accuracy(quick: bool) -> str:
    ridges, excess = np.append(0, np.geomspace(1e-8, 1e6, 281))[:, None], []
    for problem in random_problems(50 if quick else 10, quick):
        best = np.asarray(rf.optimal_ridge(problem).prediction.test_error)
        excess.extend(best - np.nanmin(error(problem.replace(ridge=ridges)), 0))
    return f"at most {max(np.max(excess), 0):.0e} above a 282-ridge grid on {len(excess)} problems"


def ridge_rows(quick: bool) -> Iterator[dict]:
    relu = rf.RandomFeatures("relu", np.linspace(0.1, 6, 256))
    samples, sign = np.linspace(0.5, 8, 256), rf.Classification()
    curves = {
        "logistic, ReLU features": rf.Problem(sign.replace(flip=0.05), relu, "logistic", 3, 0.01),
        "logistic, isotropic": rf.Problem(sign, rf.Isotropic(), "logistic", samples, 0.01),
        "hinge, isotropic": rf.Problem(sign, rf.Isotropic(), "hinge", samples, 0.01),
    }
    for index, (name, curve) in enumerate(curves.items()):
        ours, plain = race(lambda c=curve: rf.optimal_ridge(c), lambda c=curve: error(c))
        if index:
            best = rf.optimal_ridge(curve)
            beside = error(best.problem.replace(ridge=best.problem.ridge * [[0.99], [1.01]]))
            accuracy = (
                f"a ridge 1% off is worse at {np.mean(beside > best.prediction.test_error):.0%}"
            )
        else:
            accuracy = ridge_accuracy(quick)
        yield row(
            f"optimal_ridge, 256 points: {name}", ours, 15 * plain, "15 plain curves", 1, accuracy
        )


def activation_rows(quick: bool) -> Iterator[dict]:
    _, mu1, rest = np.array([hermite_split(Name(name)) for name in ACTIVATIONS]).T
    angles = np.append(np.linspace(0, np.pi / 2, 200), np.arctan2(np.sqrt(rest), mu1))[:, None]
    grid = rf.Moments(0, np.cos(angles), np.sin(angles))
    excess = []
    for problem in random_problems(20, quick, random_features=True):
        best = np.asarray(rf.optimal_activation(problem).prediction.test_error)
        excess.extend(best - np.nanmin(error(problem.replace(activation=grid)), 0))
    curve = rf.Problem(
        rf.Classification(flip=0.1),
        rf.RandomFeatures("tanh", np.linspace(0.5, 12, 64)),
        "hinge",
        1.5,
        1e-3,
    )
    times = race(
        lambda: rf.optimal_activation(curve), lambda: error(curve.replace(activation=grid)), laps=2
    )
    accuracy = f"at most {max(np.max(excess), 0):.0e} above that grid on {len(excess)} problems"
    peer = "200 moments and the named activations"
    yield row("optimal_activation, 64 points", *times, peer, 2, accuracy)


def loss_rows(quick: bool) -> Iterator[dict]:
    cases = json.loads(REFERENCE.read_text())["correlation"]
    cases = [case for case in cases if "best_convex_correlation" in case]
    times, misses, leads = [], [], []
    for case in cases:
        teacher = rf.Classification(flip=case["flip"])
        problem = rf.Problem(teacher, rf.Isotropic(), "squared", case["samples_per_dim"], 0)
        start = time.perf_counter()
        best = rf.optimal_loss(problem)
        times.append(time.perf_counter() - start)
        misses.append(abs(float(best.prediction.correlation) - case["best_convex_correlation"]))
        if quick and case is not cases[0]:
            continue
        ours, *named = (
            rf.simulate(problem.replace(loss=loss), dim=128, trials=20 if quick else 60).correlation
            for loss in (best.problem.loss, *LOSSES)
        )
        gains = ours - np.array(named)
        leads.append(np.min(gains.mean(1) / gains.std(1, ddof=1)) * np.sqrt(gains.shape[1]))
    reached = f"within {max(misses):.0e} of the exact optimum in {len(cases)} cases"
    beaten = f"real fits lead every named loss by {min(leads):.1f} standard errors or more"
    yield row("optimal_loss, first call", times[0], 60.0, "a minute", 2, reached)
    yield row("optimal_loss, slowest later call", max(times[1:]), 60.0, "a minute", 10, beaten)


def rows(quick: bool) -> list[dict]:
    """One row for each search and kind of curve."""
    return [*ridge_rows(quick), *activation_rows(quick), *loss_rows(quick)]
