"""`simulate` against the theory, against closed forms, and against itself in other settings."""

import io
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import jax
import numpy as np
import pytest
from sklearn.linear_model import Ridge

import rfjax as rf
from benchmarks.figures import Figure
from benchmarks.peers import scipy_ridge
from rfjax.empirical import newton
from rfjax.empirical.attempts import Attempts, Objective
from rfjax.empirical.design import Design
from rfjax.empirical.devices import repeat
from rfjax.empirical.sweep import sweep

DIM = 128
SMALL = rf.Problem(rf.Regression(noise=0.3), rf.RandomFeatures("relu", 2.0), "squared", 2.0, 0.1)
FIELDS = ("test_error", "train_loss", "objective", "overlap", "orthogonal_norm", "weight_norm")


def assert_agrees(problem, trials=60, fields=FIELDS, **options):
    """Within three standard errors and 2%, a band too narrow for a theory that is 10% off."""
    runs, theory = rf.simulate(problem, DIM, trials, **options), rf.predict(problem)
    np.testing.assert_array_equal(runs.mean().status, theory.status)
    assert np.all(
        runs.gap
        <= (1e-8 if np.all(problem.loss.kernel(problem.teacher.task).is_smooth()) else 1e-6)
    )
    for name in fields:
        mean, sem, exact = (getattr(x, name) for x in (runs.mean(), runs.sem(), theory))
        band = 3 * sem + 0.02 * np.abs(exact)
        assert np.all(np.abs(mean - exact) <= band), name
        for wrong in (0.9 * exact, 1.1 * exact):
            assert np.all(np.abs(mean - wrong) > band), name
    return runs


@pytest.mark.parametrize(
    "loss", ["squared", "lad", "huber", "hinge", "squared_hinge", "logistic", "exponential"]
)
def test_each_loss_agrees_with_the_theory(loss):
    teacher, features = rf.Classification(flip=0.05), rf.RandomFeatures("tanh", 2.0)
    assert_agrees(rf.Problem(teacher, features, loss, 2.0, 0.1))


@pytest.mark.parametrize(
    ("features", "formulation"),
    [
        (rf.RandomFeatures("relu", 2.0), "features"),
        (rf.RandomFeatures("relu", 2.0), "gaussian"),
        (rf.RandomFeatures(rf.Moments(0.0, 0.6, 0.4), [0.5, 2.0], "orthogonal"), "gaussian"),
        (rf.RandomFeatures("identity", [0.5, 2.0], [1.0, 1.0, 10.0]), "features"),
        (rf.Covariance([4.0, 1.0, 0.1, 0.0], [0.4, 0.1, 0.2, 0.1]), "features"),
    ],
)
def test_each_kind_of_features_agrees_with_the_theory(features, formulation):
    problem = rf.Problem(rf.Regression(offset=2.0, noise=0.3), features, "squared", 2.0, 0.3, True)
    assert_agrees(problem, 200, (*FIELDS, "intercept", "train_error"), formulation=formulation)


def test_noisy_class_labels_agree_with_the_theory():
    problem = rf.Problem(rf.Classification(noise=0.7), rf.Isotropic(), "squared", 2.0, 0.3)
    assert_agrees(problem, 100)


def test_max_margin_limits_agree_with_the_theory():
    problem = rf.Problem(rf.Classification(), rf.Isotropic(), "logistic", 2.0, 0.0)
    runs = assert_agrees(problem, 40, ("test_error", "correlation"))
    assert np.all(runs.status == rf.Status.UNBOUNDED)
    assert np.all(np.array([runs.overlap, runs.orthogonal_norm, runs.weight_norm]) == np.inf)
    assert not np.any([runs.intercept, runs.train_error, runs.train_loss, runs.objective])


def test_least_squares_has_its_exact_finite_size_error():
    """The inverse Wishart mean gives noise²·n/(m − n − 1), which tells m = 26 from 25 or 27."""
    problem = rf.Problem(rf.Regression(noise=0.5), rf.Isotropic(), "squared", 2.57, 1e-9)
    runs = rf.simulate(problem, 10, 1600)
    assert runs.mean().test_error == pytest.approx(0.25 * 10 / 15, abs=3 * runs.sem().test_error)
    assert runs.sem().test_error == pytest.approx(runs.test_error.std(ddof=1) / np.sqrt(1600))
    assert 3 * runs.sem().test_error < 0.25 * 10 * (1 / 15 - 1 / 16)


def test_the_test_error_goes_through_the_real_activation():
    """Features without a linear part learn a quadratic target, which Gaussian ones cannot."""
    problem = rf.Problem(rf.Regression("abs"), rf.RandomFeatures("abs", 20), "squared", 60, 1e-4)
    assert rf.simulate(problem, 4, 2, test_samples=777).test_error.max() < 0.05
    assert rf.simulate(problem, 4, 2, formulation="gaussian").test_error.min() > 1 - 2 / np.pi


@pytest.mark.parametrize("formulation", ["features", "gaussian"])
def test_a_point_does_not_depend_on_the_rest_of_the_batch(formulation):
    grid = SMALL.replace(
        features_per_dim=[2.0, 0.3, 1.1],
        samples_per_dim=[[2.0], [1.3]],
        noise=[[[0.3]], [[0.0]]],
        ridge=[0.1, 0.2, 0.3],
    )
    runs = rf.simulate(grid, DIM, 5, seed=3, formulation=formulation)
    for index in [(0, 0, 0), (1, 1, 2)]:
        alone = rf.simulate(grid[index], DIM, 2, seed=3, formulation=formulation)
        for name, values in alone.measurements().items():
            np.testing.assert_allclose(getattr(runs[index], name)[:2], values, atol=1e-9)
    assert len(np.unique(runs.test_error)) == runs.test_error.size
    other = rf.simulate(grid[0, 0, 0], DIM, 2, seed=4, formulation=formulation)
    assert not np.isin(other.test_error, runs.test_error).any()


WIDTHS, RIDGES = np.arange(23, 700, 24), np.geomspace(1e3, 1e-5, 8)


@pytest.mark.parametrize("intercept", [False, True])
def test_a_sweep_solves_every_width_and_ridge_as_scikit_learn_does(intercept):
    """The widths span three blocks, the ridges two poles, and the labels weight their rows."""
    random = np.random.default_rng(0)
    X = np.maximum(random.standard_normal((300, 40)) @ random.normal(0, 0.15, (40, 695)), 0)
    y = np.sign(X[:, 0] - 0.2) * random.uniform(0.5, 2, 300)
    design = Design(X[None], 300, WIDTHS, intercept)
    kernel = repeat(rf.losses.Squared().kernel("classification"), 1)
    attempts = Attempts(design, Objective(kernel, y[None], True, 695), threading.Event())
    solved = 0
    for row, columns, ours in sweep(attempts, WIDTHS, np.tile(RIDGES, (len(WIDTHS), 1))):
        solved += len(columns)
        if row % 4 == 0:
            theirs = Ridge(300 * RIDGES[columns], fit_intercept=intercept, solver="svd")
            theirs.fit(X[:, : WIDTHS[row]], np.tile(1 / y[:, None], len(columns)), y**2)
            errors = ours.weights[:, 0] - np.pad(theirs.coef_, [(0, 0), (0, 695 - WIDTHS[row])])
            assert np.all(
                np.linalg.norm(errors, axis=1) < 1e-7 * np.linalg.norm(theirs.coef_, axis=1)
            )
            np.testing.assert_allclose(ours.intercept[:, 0], theirs.intercept_, atol=1e-7)
    assert solved == len(WIDTHS) * len(RIDGES)


def test_a_grid_of_widths_and_ridges_matches_plain_numpy(monkeypatch):
    """The ridges are out of order, and the least is left to a factorisation at each width."""
    monkeypatch.setattr("rfjax.empirical.sweep._LEAST_PENALTY", 2e-8)
    ridges = np.array([*RIDGES[::2], 3e-6, *RIDGES[1::2]])
    figure = Figure("", "squared", "relu", 100, 3, WIDTHS, ridges, "", 0, noise=0.3)
    solvers = [partial(scipy_ridge, spectral=False)] * len(WIDTHS)
    runs, (objective, test_error) = (
        rf.simulate(figure.problem(), 100, 1),
        figure.peer_trial(solvers, 0),
    )
    np.testing.assert_allclose(runs.objective.ravel(), objective, rtol=1e-8)
    np.testing.assert_allclose(runs.test_error.ravel(), test_error, rtol=1e-6)


def test_new_widths_and_values_compile_nothing():
    problem = SMALL.replace(teacher=rf.Classification(), loss="logistic")
    rf.simulate(problem.replace(features_per_dim=np.linspace(0.05, 2, 60)), DIM, 1)
    compiled = []

    def listener(event, *_, **__):
        compiled.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listener)
    rf.simulate(
        problem.replace(features_per_dim=np.linspace(0.1, 1.9, 50), ridge=1, flip=0.1), DIM, 2
    )
    assert not compiled
    jax.jit(lambda x: x + 1)(1.0)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert compiled


def test_results_index_print_and_tabulate():
    runs = rf.simulate(SMALL.replace(ridge=[0.1, 1.0]), DIM, 3)
    assert (runs.shape, runs[1].shape, runs.mean().shape) == ((2, 3), (3,), (2,))
    table = runs.to_pandas()
    assert list(table.columns[:2]) == ["ridge", "trial"]
    np.testing.assert_allclose(table.groupby("ridge").test_error.mean(), runs.mean().test_error)
    assert f"{runs.mean().test_error[1]:.5g}" in repr(runs)
    assert np.isnan(rf.simulate(SMALL, DIM, 1).sem().test_error)
    assert rf.simulate(SMALL.replace(ridge=[]), DIM, 3).shape == (0, 3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"problem": "logistic"}, TypeError, "problem must be a Problem"),
        ({"dim": None}, ValueError, "dim must be given"),
        ({"dim": 2.5}, ValueError, "dim must be a whole number"),
        ({"dim": 10**6}, ValueError, "2,000,000 features needs about .* GiB"),
        ({"trials": 0}, ValueError, "trials must be a whole number of at least 1"),
        ({"trials": 10**13}, ValueError, "needs about .* GiB"),
        ({"seed": -1}, ValueError, "seed must be"),
        ({"formulation": "gausian"}, ValueError, "Did you mean 'gaussian'"),
        ({"problem": SMALL.replace(samples_per_dim=0.01)}, ValueError, "samples_per_dim × dim"),
        ({"problem": SMALL.replace(activation=rf.Moments(0, 1, 1))}, ValueError, "'gaussian'"),
        ({"problem": SMALL.replace(features=rf.Covariance([1] * 11, [0] * 11))}, ValueError, "11"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        rf.simulate(**{"problem": SMALL, "dim": 10} | changes)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.modules[rf.simulate.__module__], "_BAR_DELAY", 0)
    rf.simulate(SMALL, DIM, 3)
    assert ("simulating" in stream.getvalue()) if terminal else not stream.getvalue()


def test_an_interrupt_stops_every_thread(monkeypatch):
    iterate, steps = newton.iterate, []

    def interrupt_once(*arguments):
        steps.append(threading.current_thread())
        if len(steps) == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return iterate(*arguments)

    monkeypatch.setattr(newton, "iterate", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        rf.simulate(SMALL.replace(teacher=rf.Classification(), loss="logistic"), DIM, 2000)
    assert len(steps) < 250
    assert not any(thread.is_alive() for thread in set(steps) - {threading.main_thread()})


HOST = """
import sys, jax, numpy
jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]),
    cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1],
)
import rfjax as rf
from rfjax.empirical.devices import put, stack_size
assert jax.device_count() == 4 and len(put(jax.numpy.zeros(stack_size(3, 1e6))).devices()) == 2
problem = rf.Problem(rf.Classification(), rf.RandomFeatures("relu", 2.0), "logistic", 2.0, 0.1)
numpy.save(sys.argv[3], rf.simulate(problem, 128, 5).test_error)
"""


def test_two_hosts_of_two_devices_give_the_same_answers(tmp_path, unused_port):
    address = f"127.0.0.1:{unused_port}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    paths = [tmp_path / f"{rank}.npy" for rank in range(2)]
    hosts = [
        subprocess.Popen([sys.executable, "-c", HOST, address, str(rank), path], env=environment)
        for rank, path in enumerate(paths)
    ]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    alone = rf.simulate(SMALL.replace(teacher=rf.Classification(), loss="logistic"), DIM, 5)
    for path in paths:
        np.testing.assert_allclose(np.load(path), alone.test_error, rtol=1e-9)


def test_a_simulation_remembers_how_it_was_run():
    problem = rf.Problem(rf.Regression(), rf.RandomFeatures("tanh", [1, 2]), "squared", 2, 0.1)
    runs = [rf.simulate(problem, 12, 2, formulation=name) for name in ("features", "Gaussian")]
    assert [(run.formulation, run.mean().dim) for run in runs] == [
        ("features", 12),
        ("gaussian", 12),
    ]


def test_a_simulation_indexes_like_an_array():
    problem = rf.Problem(rf.Regression(), rf.RandomFeatures("tanh", [1, 2]), "squared", 2, 0.1)
    runs = rf.simulate(problem, 12, 3)
    for index in (1, (..., 0), (1, 2), (slice(None), slice(2)), np.array([True, False]), (0, ...)):
        assert np.array_equal(runs[index].test_error, runs.test_error[index])
    assert runs[1, 2].problem.features.features_per_dim == 2 and len(runs[..., 0].to_pandas()) == 2
