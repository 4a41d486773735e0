"""The speed of `predict`: against the JAXopt solver, across kinds of problem, and at scale."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import rfjax as rf
from benchmarks import equation16
from benchmarks.timing import race, row, seconds

SAMPLES = np.linspace(0.5, 8, 256)
RIDGES = (1e-1, 1e-2, 1e-4)
LOGISTIC = rf.Problem(rf.Classification(), rf.Isotropic(), "logistic", SAMPLES, 0.1)


def curves(problem: rf.Problem):
    """The three standard curves of `problem`, as work to time."""
    problems = [problem.replace(ridge=ridge) for ridge in RIDGES]
    return lambda: [rf.predict(each).test_error for each in problems]


def checked(problem: rf.Problem) -> str:
    result = rf.predict(problem.replace(ridge=np.array(RIDGES)[:, None]))
    assert np.all(result.status == rf.Status.OK)
    return f"all OK, residual {np.max(result.residual):.0e}"


def against_jaxopt() -> list[dict]:
    @jax.jit
    def baseline(alpha):
        # Isotropic features are a linear activation on an orthogonal square matrix.
        features = (0.0, 1.0, 1e-6), jnp.ones(1), jnp.ones(1)
        return equation16.solve(lambda z: jnp.logaddexp(0.0, -z), *features, alpha, 1.0, 0.1)[1]

    points = [LOGISTIC[i] for i in range(0, 256, 64)]
    error = max(abs(baseline(p.samples_per_dim) / rf.predict(p).overlap - 1) for p in points)
    batch, loop, peer = race(
        lambda: rf.predict(LOGISTIC).test_error,
        lambda: [rf.predict(p).test_error for p in points],
        lambda: [baseline(p.samples_per_dim) for p in points],
        laps=3,
    )
    name, accuracy = "JAXopt, equation 16", f"overlaps agree to {error:.0e}"
    return [
        row("logistic curve at ridge 0.1, a point", batch / 256, peer / 4, name, 1000, accuracy),
        row("one point from a Python loop", loop / 4, peer / 4, name, 20, accuracy),
    ]


def other_problems(quick: bool) -> list[dict]:
    features = rf.RandomFeatures("relu", 2.0)
    one = {
        "hinge": LOGISTIC.replace(loss="hinge"),
        "a user's logistic": LOGISTIC.replace(loss=lambda z: jnp.logaddexp(0.0, -z)),
        "exponential": LOGISTIC.replace(loss="exponential"),
        "a user's hinge": LOGISTIC.replace(loss=lambda z: jnp.maximum(1 - z, 0)),
        "ReLU features, flips, offset": LOGISTIC.replace(features=features, flip=0.1, offset=0.4),
        "logistic link": LOGISTIC.replace(link="logistic", signal=2.0),
        "linear regression, Huber": LOGISTIC.replace(
            teacher=rf.Regression(noise=0.3), loss="huber"
        ),
    }
    two = {
        "ReLU regression, LAD": LOGISTIC.replace(teacher=rf.Regression("relu"), loss="lad"),
        "noisy class labels": LOGISTIC.replace(noise=0.3),
        "a user's link": LOGISTIC.replace(link=jax.nn.sigmoid, signal=2.0),
    }
    rows = []
    for problems, allowed in ((one, 5), (two, 50)):
        for name, problem in list(problems.items())[: 1 if quick else None]:
            accuracy = checked(problem)
            times = race(curves(problem), curves(LOGISTIC), laps=5 if allowed == 5 else 2)
            rows.append(row(name, *times, "our logistic curves", 1 / allowed, accuracy))
    return rows


def gradients() -> list[dict]:
    def total(samples_per_dim):
        return rf.predict(
            LOGISTIC.replace(samples_per_dim=samples_per_dim, ridge=0.01)
        ).test_error.sum()

    step, rows = 1e-5, []
    for name, wrap, count in (
        ("grad", lambda f: f, 256),
        ("grad", lambda f: f, 2560),
        ("jit of grad", jax.jit, 256),
    ):
        value, gradient, x = wrap(total), wrap(jax.grad(total)), np.linspace(0.5, 8, count)
        slope = (total(x + step) - total(x - step)) / (2 * step)
        accuracy = f"finite differences to {abs(gradient(x).sum() / slope - 1):.0e}"
        times = race(partial(gradient, x), partial(value, x), laps=20)
        rows.append(row(f"{name} of {count:,} points", *times, "the curve", 1 / 2, accuracy))
    return rows


def start_up() -> list[dict]:
    script = (
        "import numpy, rfjax as rf; print(rf.predict(rf.Problem(rf.Classification(), "
        "rf.Isotropic(), 'logistic', numpy.linspace(0.5, 8, 256), 0.1)).test_error[0])"
    )
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
        outputs = []

        def run():
            outputs.append(subprocess.check_output([sys.executable, "-c", script], env=environment))

        cold, warm = seconds(run), seconds(run)
    assert outputs[0] == outputs[1]
    return [row("a fresh process, with JAX's cache", warm, cold, "no cache", 1, "same output")]


def scale(quick: bool) -> list[dict]:
    on_gpu = jax.default_backend() == "gpu"
    count = 1_000_000 if on_gpu else 20_000 if quick else 200_000
    large, small = (
        LOGISTIC.replace(samples_per_dim=np.linspace(0.5, 8, n), ridge=0.01)
        for n in (count, count // 10)
    )
    accuracy = f"{np.mean(rf.predict(large).status == rf.Status.OK):.0%} OK"
    ours, tenth = race(lambda: rf.predict(large).status, lambda: rf.predict(small).status, laps=2)
    rows = [row(f"{count:,} points", ours, 10 * tenth, "ten times a tenth", 0.8, accuracy)]
    if on_gpu:
        rows.append(
            row(f"{count:,} points on a GPU", ours, 0.1, "10 million a second", 1, accuracy)
        )
    return rows


def rows(quick: bool) -> list[dict]:
    return against_jaxopt() + other_problems(quick) + gradients() + start_up() + scale(quick)
