"""Solve random points of the wide box, and count the failures.

python -m benchmarks.wide_box [points]
"""

import itertools
import sys
import time
from collections.abc import Iterator

import numpy as np

import rfjax as rf
from rfjax.model.activations import ACTIVATIONS, as_activation, hermite_split
from rfjax.model.links import LINKS
from rfjax.model.losses import LOSSES

TEACHERS = [("classification", link) for link in LINKS]
TEACHERS += [("regression", link) for link in ACTIVATIONS]
FEATURES = ("gaussian", "orthogonal", "isotropic", "covariance")


def draw(random, task, link, loss, features, count) -> rf.Problem:
    """`count` random points of one structure, without `fit_intercept`."""

    def log_uniform(low, high, *axes):
        return np.exp(random.uniform(np.log(low), np.log(high), (count, *axes)))

    def sometimes(values):
        return np.where(random.random(count) < 0.5, values, 0.0)

    signal, offset = log_uniform(0.3, 5), sometimes(random.uniform(-1, 1, count))
    if task == "classification":
        teacher = rf.Classification(link, signal, offset, sometimes(random.uniform(0, 0.5, count)))
    else:
        teacher = rf.Regression(link, signal, offset, sometimes(log_uniform(0.01, 1)))
    samples_per_dim = log_uniform(0.1, 100)
    if features == "isotropic":
        kind = rf.Isotropic()
    elif features == "covariance":
        kind = rf.Covariance(log_uniform(0.01, 10, 6), random.dirichlet(np.ones(7), count)[:, :6])
    else:
        named = np.array([hermite_split(as_activation("name", name)) for name in ACTIVATIONS])
        mu0, mu1, rest = named[random.integers(len(named), size=count)].T
        width = samples_per_dim * log_uniform(0.01, 100)
        kind = rf.RandomFeatures(rf.Moments(mu0, mu1, np.sqrt(rest)), width, features)
    return rf.Problem(teacher, kind, loss, samples_per_dim, log_uniform(1e-8, 100))


def problems(points: int, seed: int = 0) -> Iterator[rf.Problem]:
    """Batches that cover every named loss, link and activation. A fifth are regressions."""
    random = np.random.default_rng(seed)
    for task, share in (("classification", 0.8), ("regression", 0.2)):
        links = [link for kind, link in TEACHERS if kind == task]
        losses = [name for name, loss in LOSSES.items() if task in loss.tasks]
        cells = list(itertools.product(links, losses, FEATURES, (False, True)))
        for link, loss, features, intercept in cells:
            count = int(np.ceil(share * points / len(cells)))
            yield draw(random, task, link, loss, features, count).replace(fit_intercept=intercept)


def main(points: int = 100_000) -> int:
    start, solved, failed, largest = time.perf_counter(), 0, 0, 0.0
    for problem in problems(points):
        result = rf.predict(problem)
        solved += problem.size
        failed += int(np.sum(np.asarray(result.status) != rf.Status.OK))
        largest = max(largest, np.nanmax(result.residual))
    print(f"{solved} points, {failed} failures, largest residual {largest:.1e}")
    print(f"{time.perf_counter() - start:.0f} s, compilation included")
    return failed


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])) > 0)
