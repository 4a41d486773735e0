"""Batches, results, and the parts that a user supplies as functions."""

import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import integrate, stats

import rfjax as rf
from benchmarks import wide_box
from rfjax.numerics.batching import map_points
from rfjax.numerics.chunks import Job, Layout

CURVE = rf.Problem(
    rf.Classification(flip=0.1), rf.Isotropic(), "hinge", np.linspace(0.5, 8, 70), 0.01
)
FIELDS = ["test_error", "train_error", "objective", "overlap", "orthogonal_norm", "intercept"]


def assert_same(first, second, tolerance=1e-6):
    first, second = rf.predict(first), rf.predict(second)
    assert np.array_equal(first.status, second.status)
    for field in FIELDS:
        a, b = getattr(first, field), getattr(second, field)
        assert_allclose(a, b, rtol=tolerance, atol=1e-3 * tolerance, err_msg=field)


def box(task, link, loss, count=48):
    return wide_box.draw(np.random.default_rng(3), task, link, loss, "gaussian", count)


def test_a_batch_equals_its_points():
    grid = CURVE.replace(ridge=[[1e-4], [1.0]])
    result = rf.predict(grid)
    assert result.shape == result.test_error.shape == (2, 70)
    for index in [(0, 0), (1, 33), (1, 69)]:
        assert_allclose(rf.predict(grid[index]).test_error, result[index].test_error, rtol=1e-10)
    assert rf.predict(grid[:, :0]).test_error.shape == (2, 0)


def test_a_point_does_not_depend_on_its_neighbours():
    # In order, each point starts from the one before. The thresholds mislead it.
    problem = box("regression", "identity", "huber", 6)[:, None, None]
    samples = problem.samples_per_dim * np.geomspace(0.3, 3, 12)[:, None]
    sweep = problem.replace(samples_per_dim=samples, threshold=[1e-3, 1.1e-3, 10]).ravel()
    order = np.random.default_rng(0).permutation(sweep.size)
    ordered, shuffled = rf.predict(sweep)[order], rf.predict(sweep[order])
    assert np.all(ordered.status == rf.Status.OK)
    for field in FIELDS:
        assert_allclose(getattr(ordered, field), getattr(shuffled, field), rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.sort(x)[:2],
        lambda x: jnp.zeros(2).at[(x > 1).astype(int)].add(x),
        lambda x: jnp.linalg.solve(jnp.diag(x) + 1, x)[:2],
        lambda x: (jnp.outer(x, np.arange(40.0)).T @ jnp.outer(x, np.ones(40)) ** 2)[1, :2],
        lambda x: jnp.cos(x[:2, None] * np.arange(5000)).sum(1),
        lambda x: jax.pure_callback(np.sin, x, x)[:2],
    ],
)
def test_a_point_may_need_what_one_kernel_cannot_hold(function):
    # Such steps can come from a user's function or a long spectrum.
    points = np.array([[3.0, 0.5, 2.0], [0.2, 4.0, 1.5]])
    layout = Layout(jax.tree.structure(points), ((3,),))
    found = map_points(Job(function, 2), layout, (2,), [points])
    assert_allclose(np.transpose(found), [function(jnp.asarray(x)) for x in points])


def test_an_accelerators_way_of_batching(monkeypatch):
    grid = CURVE.replace(ridge=np.geomspace(1e-4, 1, 5)[:, None])
    expected = rf.predict(grid)
    for module in ("batching", "chunks", "fusion"):
        monkeypatch.setattr(f"rfjax.numerics.{module}.on_cpu", lambda: False)
    assert_allclose(rf.predict(grid).test_error, expected.test_error, rtol=1e-9)


def test_new_values_and_sizes_do_not_recompile():
    rf.predict(CURVE)
    events = []

    def listen(name, _, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        rf.predict(CURVE.replace(ridge=0.3, flip=0.2, loss="lad", fit_intercept=True))
        rf.predict(CURVE.replace(samples_per_dim=np.linspace(1, 2, 333)))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [name for name in events if "compile" in name]


def test_the_objective_grows_with_the_ridge():
    for loss in ("hinge", "logistic", "huber"):
        problem = box("classification", "sign", loss, 16)
        result = rf.predict(problem.replace(ridge=np.geomspace(1e-6, 10, 8)[:, None]))
        assert np.all(np.diff(result.objective, axis=0) > -1e-9)
        assert np.all(np.diff(result.weight_norm, axis=0) < 1e-7)


def test_tables():
    result = rf.predict(CURVE.replace(flip=[[0.0], [0.2]]))
    table = result.to_pandas()
    assert list(table.columns[:3]) == ["flip", "samples_per_dim", "test_error"]
    assert len(table) == 140 and set(table["status"]) == {"OK"}
    assert tuple(table.iloc[71, :3]) == (0.2, CURVE.samples_per_dim[1], result.test_error[1, 1])
    assert f"{result.test_error[0, 0]:.5g}" in repr(result)


def test_a_failure_is_nan_with_one_warning():
    bad = jax.tree.map(lambda x: np.where(x == 8, -1.0, x), CURVE)
    with pytest.warns(RuntimeWarning, match=r"1 of 70 points failed.*\(69,\), is INVALID") as seen:
        result = rf.predict(bad)
    assert len(seen) == 1
    assert np.isnan(result.test_error[-1]) and np.isfinite(result.test_error[:-1]).all()


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("hinge", lambda z: jnp.maximum(1 - z, 0)),
        ("logistic", lambda z: jnp.log(1 + jnp.exp(-z))),
    ],
)
def test_a_function_gives_the_named_loss(name, function):
    problem = box("classification", "sign", name)
    problem = problem.replace(ridge=np.where(np.arange(48) < 8, 0, problem.ridge))
    assert_same(problem, problem.replace(loss=function))


def test_parameters_bound_to_a_loss_batch():
    def huber(r, threshold):
        return jnp.where(jnp.abs(r) < threshold, r**2 / 2, threshold * (jnp.abs(r) - threshold / 2))

    problem, thresholds = box("regression", "identity", "huber", 16), [[0.1], [1.0], [7.0]]
    assert_same(
        problem.replace(loss=Partial(huber, threshold=thresholds)),
        problem.replace(loss=rf.losses.Huber(thresholds)),
    )


def test_a_loss_with_infinite_curvature():
    # At isotropic features, ridge 0 and a Gaussian residual, check the equations by brute force.
    problem = rf.Problem(rf.Regression(noise=1), rf.Isotropic(), lambda r: jnp.abs(r) ** 1.5, 3, 0)
    result = rf.predict(problem)
    v, beta = float(result.prox_step), float(result.orthogonal_norm)
    spread = np.hypot(beta, 1)

    def slope(x):  # z + 1.5·v·√z = x is a quadratic in √z
        return 0.75 * (np.sqrt(2.25 * v**2 + 4 * x) - 1.5 * v)

    square, product = (
        2 * integrate.quad(lambda x, f=f: f(x) * stats.norm.pdf(x, scale=spread), 0, 20)[0]
        for f in (lambda x: slope(x) ** 2, lambda x: x * slope(x))
    )
    assert_allclose([3 * v**2 * square, 3 * v * product], [beta**2, spread**2], rtol=1e-7)


def test_a_function_gives_the_named_link():
    problem = box("classification", "logistic", "hinge", 12)
    assert_same(problem, problem.replace(link=jax.nn.sigmoid))


def test_a_function_gives_the_named_regression_link_and_a_readout():
    problem = box("regression", "relu", "lad", 4).replace(ridge=0.1)
    custom = problem.replace(link=lambda x: jnp.maximum(x, 0), readout="relu")
    result, plain = rf.predict(custom), rf.predict(problem)
    assert_allclose(result.objective, plain.objective)
    teacher, point = problem.teacher[0], plain[0]

    def error(h, s):
        prediction = (
            float(point.overlap) * s + float(point.orthogonal_norm) * h + float(point.intercept)
        )
        miss = np.maximum(teacher.signal * s + teacher.offset, 0) - np.maximum(prediction, 0)
        return miss**2 * stats.norm.pdf(s) * stats.norm.pdf(h)

    grid = np.linspace(-8, 8, 2001)
    assert_allclose(result.test_error[0], error(grid, grid[:, None]).sum() * 0.008**2, rtol=1e-4)


def test_a_function_gives_the_named_activation_and_a_spectrum_the_ensemble():
    def features(*arguments):
        return CURVE.replace(features=rf.RandomFeatures(*arguments), offset=0.3)

    assert_same(features("step", 2), features(lambda x: x > 0, 2), 1e-9)
    slopes = Partial(lambda x, slope: jnp.maximum(x, slope * x), slope=[[0.0], [-1.0]])
    assert_same(features("relu", 2), features(slopes, 2)[0], 1e-9)
    assert_same(features("abs", 2), features(slopes, 2)[1], 1e-9)
    for width in (0.5, 2):
        assert_same(features("erf", width, "orthogonal"), features("erf", width, [7, 7, 7]), 1e-9)


def test_a_changed_global_is_noticed():
    settings = {"shift": 0.0}

    def activation(x):
        return jnp.tanh(x) + settings["shift"]

    before = rf.RandomFeatures(activation, 1)
    settings["shift"] = 1.0
    assert rf.RandomFeatures(activation, 1).has_mean() and not before.has_mean()


def test_noise_on_class_labels():
    noisy = CURVE[[5, 40]].replace(noise=[[0.0], [0.5]], offset=0.3, fit_intercept=True)
    assert_same(noisy[0], noisy[0].replace(noise=0))
    # With the squared loss of the margin, (y·x − 1)², the envelope is explicit. Its mean is
    # stationary in the intercept, and gives the objective.
    point = rf.predict(noisy.replace(loss="squared"))[1, 1]
    m, beta, b, v = map(
        float, (point.overlap, point.orthogonal_norm, point.intercept, point.prox_step)
    )
    noise, weights = np.polynomial.hermite_e.hermegauss(150)

    def mean(f):
        def at(s):
            y = np.array([[1.0], [-1.0]]) * np.sign(s + 0.3) + 0.5 * noise
            return (
                [0.9, 0.1] @ f(y, y * (m * s + b) - 1) @ weights * stats.norm.pdf(s) / weights.sum()
            )

        return integrate.quad(at, -9, 9, points=[-0.3])[0]

    assert abs(mean(lambda y, r: y * r / (1 + v * y**2))) < 1e-8
    loss = mean(lambda y, r: (r**2 + (y * beta) ** 2) / (2 * (1 + v * y**2) ** 2))
    assert_allclose(point.train_loss, loss)


def test_noisy_labels_near_zero_are_the_last_to_be_fitted():
    result = rf.predict(CURVE.replace(loss="squared", noise=1.5, samples_per_dim=0.3, ridge=1e-7))
    # The margin stays negative for labels between 0 and −prediction/prox_step.
    mean_size = np.hypot(result.overlap, result.orthogonal_norm) * np.sqrt(2 / np.pi)
    expected = stats.norm.pdf(1, scale=1.5) * mean_size / result.prox_step
    assert_allclose(result.train_error, expected, rtol=1e-5)


def test_noisy_labels_converge_where_the_prediction_is_nearly_constant():
    ridges = np.geomspace(1, 30, 12)
    problem = CURVE.replace(flip=0, offset=0.5, noise=0.6, samples_per_dim=20, fit_intercept=True)
    result = rf.predict(problem.replace(ridge=ridges[:, None] * [1 - 1e-4, 1, 1 + 1e-4]))
    # The objective grows with the ridge at the rate ‖w‖²/2.
    rate = (result.objective[:, 2] - result.objective[:, 0]) / (2e-4 * ridges)
    assert np.all(result.status == rf.Status.OK)
    assert_allclose(rate, result.weight_norm[:, 1] ** 2 / 2, rtol=1e-3)


def test_devices_and_hosts_give_the_same_answers(tmp_path, unused_port):
    script = textwrap.dedent("""
        import sys, jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        address = "127.0.0.1:" + sys.argv[2]
        jax.distributed.initialize(address, 2, int(sys.argv[1]), coordinator_bind_address=address,
                                   cluster_detection_method="deactivate")
        import rfjax as rf
        assert jax.device_count() == 4
        problem = rf.Problem(rf.Classification(flip=0.1), rf.Isotropic(), "hinge",
                             np.linspace(0.5, 8, 70), 0.01)
        np.save(sys.argv[3], rf.predict(problem).test_error)
    """)
    paths = [tmp_path / f"{rank}.npy" for rank in range(2)]
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", script, str(rank), str(unused_port), path], env=environment
        )
        for rank, path in enumerate(paths)
    ]
    assert [host.wait(200) for host in hosts] == [0, 0]
    for path in paths:
        assert_allclose(np.load(path), rf.predict(CURVE).test_error, rtol=1e-10)


def test_no_learner_beats_the_bayes_error():
    for task, link, losses in (
        ("classification", "sign", ("squared", "hinge", "logistic")),
        ("regression", "identity", ("squared", "lad")),
    ):
        for loss in losses:
            problem = box(task, link, loss).replace(offset=0)
            assert np.all(rf.predict(problem).test_error >= rf.bayes_error(problem) - 1e-9)
