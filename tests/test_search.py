"""The searches, against closed forms, brute force and real fits. Structures are few, on purpose."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.integrate import quad
from scipy.optimize import minimize_scalar
from scipy.stats import norm

import rfjax as rf
from rfjax.model.piecewise import Piecewise
from rfjax.search.interval import advise
from tests.cases import load

# The kernels of these share one compiled program.
NAMED = ["squared", "lad", "hinge", "squared_hinge"]


def error(problem):
    return np.asarray(rf.predict(problem).test_error)


def linear(noise=0.5, samples=2.0, ridge=1.0, signal=1.0):
    teacher = rf.Regression(signal=signal, noise=noise)
    return rf.Problem(teacher, rf.Isotropic(), "squared", samples, ridge)


def tuned_linear_error(noise, samples):
    """The Bayes error e of linear regression, the root of e = (e + noise²)/(e + noise² + m/n)."""
    half = (samples + noise**2 - 1) / 2
    return jnp.sqrt(half**2 + noise**2) - half


def random_problems(seed, count, loss):
    random = np.random.default_rng(seed)

    def spread(low, high):
        return np.exp(random.uniform(np.log(low), np.log(high), count))

    def often(values):
        return values * (random.random(count) < 0.7)

    teacher = rf.Classification(
        offset=often(0.7 * random.normal(size=count)), flip=often(random.uniform(0, 0.3, count))
    )
    moments = rf.Moments(random.integers(2, size=count), spread(0.3, 1), often(spread(0.05, 1)))
    samples = spread(0.1, 30)
    features = rf.RandomFeatures(moments, samples * spread(0.1, 10))
    return rf.Problem(teacher, features, loss, samples, often(spread(1e-4, 3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 2 + np.abs(x - 3.3),
        lambda x: 2 - np.exp(-((x - 2) ** 2)) - 1.001 * np.exp(-((x - 7.5) ** 2)),
        lambda x: np.where(x < 5.5, 1 + 0.1 * (x - 5.2) ** 2, 1.009),
        lambda x: np.where(np.abs(x - 8) < 0.5, np.nan, 1 + np.cosh(x - 3.1)),
    ],
    ids=["kink", "rival minima", "dip beside a plateau", "failed stretch"],
)
def test_sampling_finds_the_global_minimum(function):
    places = np.arange(11.0)
    for _ in range(60):
        with np.errstate(all="ignore"):
            (sample,), (best,) = advise(places[None], function(places)[None])
        if np.isnan(sample):
            break
        places = np.sort(np.append(places, sample))
    assert np.isnan(sample)
    assert function(best) <= np.nanmin(function(np.linspace(0, 10, 10**6 + 1))) + 1e-7


def test_linear_regression_gets_its_known_ridge():
    noise, samples = np.array([0.2, 0.5, 1, 3, 30])[:, None], np.array([0.3, 1, 2, 10, 100])
    best = rf.optimal_ridge(linear(2 * noise, samples, ridge=0.0, signal=2.0))
    np.testing.assert_allclose(best.problem.ridge, noise**2 / samples, rtol=1e-3)
    np.testing.assert_allclose(
        best.prediction.test_error, 4 * tuned_linear_error(noise, samples), rtol=1e-8
    )
    assert best.shape == (5, 5) and (best.status == rf.Status.OK).all()
    assert best[1, 2].problem.ridge == best.problem.ridge[1, 2]
    assert len(best.to_pandas()) == 25 and "test_error" in repr(best)


def test_the_ridge_reaches_both_ends_of_its_range():
    samples = np.array([0.3, 0.9, 1.5, 4, 20])
    assert (rf.optimal_ridge(linear(0.0, samples)).problem.ridge == 0).all()
    assert (rf.optimal_ridge(linear(1.0, samples, signal=0.0)).problem.ridge == 1e8).all()


def test_the_ridge_follows_the_units_of_the_features():
    scale = 10.0 ** np.array([-12, -6, 0, 6, 12])
    problem = linear().replace(features=rf.Covariance(scale[:, None], [1.0]))
    np.testing.assert_allclose(rf.optimal_ridge(problem).problem.ridge, scale / 8, rtol=1e-3)


@pytest.mark.parametrize("loss", NAMED)
def test_no_grid_has_a_better_ridge(loss):
    problem = random_problems(NAMED.index(loss), 16, loss)
    best = rf.optimal_ridge(problem)
    grid = error(problem.replace(ridge=np.append(0, np.geomspace(1e-7, 1e5, 119))[:, None]))
    assert np.all(best.prediction.test_error <= grid.min(0) + 1e-7)
    # A point's answer does not depend on its neighbours.
    alone = rf.optimal_ridge(problem[8:]).problem.ridge
    np.testing.assert_allclose(alone, best.problem.ridge[8:], rtol=1e-9)


def test_the_tuned_ridge_and_its_error_differentiate():
    def tuned(noise):
        best = rf.optimal_ridge(linear(noise))
        return jnp.stack([best.problem.ridge, best.prediction.test_error])

    expected = [0.5, jax.grad(tuned_linear_error)(0.5, 2.0)]
    np.testing.assert_allclose(jax.jvp(tuned, (0.5,), (1.0,))[1], expected, rtol=1e-4)


def test_the_ridge_search_runs_under_jit_and_isolates_a_bad_point():
    best = jax.jit(lambda noise: rf.optimal_ridge(linear(noise)))(np.array([0.5, 0, -1, 2]))
    assert list(best.status) == [0, 0, rf.Status.INVALID, 0]
    np.testing.assert_allclose(best.problem.ridge[np.array([0, 1, 3])], [0.125, 0, 2], rtol=1e-3)


def test_no_moments_give_a_better_activation():
    problem = random_problems(7, 24, "hinge")
    best = rf.optimal_activation(problem)
    angles, mu0 = np.linspace(0, np.pi / 2, 100)[:, None], problem.features.activation.mu0
    grid = error(problem.replace(activation=rf.Moments(mu0, np.cos(angles), np.sin(angles))))
    assert np.all(best.prediction.test_error <= grid.min(0) + 1e-7)
    assert (best.problem.ridge == problem.ridge).all()

    mu_star = best.problem.inputs()["activation_mu_star"]
    assert (mu_star == 0).any() and (mu_star > 0.1).any()
    index = int(np.argmax(np.where(mu_star < 0.9, mu_star, 0)))
    z = np.linspace(-12, 12, 4801)
    values = np.asarray(best[index].problem.features.activation(z))
    mean, slope, power = (np.trapezoid(values * f * norm.pdf(z), z) for f in (1, z, values))
    expected = [mu0[index], np.sqrt(1 - mu_star[index] ** 2), 1]
    np.testing.assert_allclose([mean, slope, power - mean**2], expected, atol=1e-9)


def test_real_features_confirm_the_best_activation():
    # Near the interpolation peak of a linear model, the non-linear part is a welcome ridge.
    features = rf.RandomFeatures("identity", features_per_dim=[5.0] * 5)
    problem = rf.Problem(rf.Classification(flip=0.05), features, "squared", 1.1, 1e-3)
    best = rf.optimal_activation(problem)[0]
    runs = rf.simulate(best.problem, dim=200, trials=12)
    mean, margin = runs.mean().test_error, 3 * runs.sem().test_error
    assert abs(mean - best.prediction.test_error) < margin < error(problem)[0] - mean


def one_bit(flip, samples, ridge):
    return rf.Problem(rf.Classification(flip=flip), rf.Isotropic(), "squared", samples, ridge)


EXACT = [case for case in load("limits")["correlation"] if "best_convex_correlation" in case]


@pytest.mark.parametrize(
    "case", EXACT, ids=lambda case: f"{case['flip']}-{case['samples_per_dim']}"
)
def test_the_best_loss_reaches_the_exact_optimum(case):
    best = rf.optimal_loss(one_bit(case["flip"], case["samples_per_dim"], 0.0))
    assert best.status == rf.Status.OK
    assert abs(best.prediction.correlation - case["best_convex_correlation"]) < 5e-4


def test_the_best_loss_is_the_max_margin_where_that_is_best():
    problem = one_bit(0.0, 2.0, 0.0)
    best = rf.optimal_loss(problem).prediction
    assert best.test_error <= error(problem.replace(loss="hinge")) + 1e-9
    assert best.correlation > 0.81676585  # the tight bound, which assumes one minimiser


def test_the_loss_scales_to_the_ridge_and_beats_named_losses_at_their_best():
    problem = one_bit(0.1, 4.0, np.array([1e-6, 30.0]))
    best = rf.optimal_loss(problem)
    assert (best.problem.ridge == problem.ridge).all() and best.problem.loss.shape == (2,)
    first, second = np.asarray(best.prediction.test_error)
    assert first == pytest.approx(second, abs=1e-7)
    for loss in NAMED:
        assert first < rf.optimal_ridge(problem.replace(loss=loss)).prediction.test_error[0] - 1e-3


def test_real_fits_with_the_best_loss_beat_named_ones():
    problem = one_bit(0.0, 4.0, 0.0)
    ours, *named = (
        rf.simulate(problem.replace(loss=loss), dim=60, trials=40).correlation
        for loss in (rf.optimal_loss(problem).problem.loss, "squared", "hinge")
    )
    assert np.all(np.mean(ours - np.array(named), 1) > 0.002)


@pytest.mark.parametrize("shift", [-3.0, -0.3, 0.0, 0.4, 3.0])
def test_a_piecewise_loss_integrates_its_slope_from_its_minimum(shift):
    points, slopes = np.array([-1.0, 0.5, 0.6, 2]), np.array([-1.0, -0.2, 0.3, 1]) + shift
    loss = Piecewise(points, slopes, [0.5, 2.0])

    def slope(z):
        return np.interp(z, points, slopes) + 0.5 * min(z + 1, 0) + 2 * max(z - 2, 0)

    def area(z):
        return quad(slope, 0, z, points=points[np.abs(points - z / 2) < abs(z) / 2])[0]

    z = np.array([-9.0, -0.4, 0.55, 1, 5])
    np.testing.assert_allclose(loss(z), [area(x) - minimize_scalar(area).fun for x in z], atol=1e-7)


def budget(params):
    """The samples peak at `place` = 2, where the best ridge is 0.5²/0.8."""
    return linear(0.5, 0.8 - (params["place"] - 2) ** 2 / 10, params["ridge"])


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.7)], ids=["default", "adam"])
def test_minimize_backs_off_from_invalid_points(optimizer):
    start = {"place": 1, "ridge": 0.6, "note": "kept"}  # Adam's first step makes the ridge negative
    best = rf.minimize(budget, start, optimizer)
    assert best.status == rf.Status.OK and best.params["note"] == "kept"
    assert best.params["place"] == pytest.approx(2, abs=1e-3)
    assert best.problem.ridge == pytest.approx(0.3125, abs=1e-3)
    assert np.isfinite(best.history).all() and best.history[0] > best.history[-1]
    np.testing.assert_allclose(best.prediction.test_error, tuned_linear_error(0.5, 0.8), rtol=1e-7)


@pytest.mark.parametrize("start", [-15.0, 12.0])
def test_minimize_leaves_flat_stretches(start):
    best = rf.minimize(lambda x: linear(0.5, 2 - x[0] ** 2, jnp.exp(x[1])), np.array([0, start]))
    assert best.problem.ridge == pytest.approx(0.125, rel=1e-4)


@pytest.mark.parametrize(("place", "ridge"), [(0.0, 0.01), (3.5, 1.0), (1.3, 1e-16), (1.3, 0.0)])
def test_minimize_slides_along_the_edge_of_the_allowed_values(place, ridge):
    # Without noise the best ridge is 0, and the error is then the share of unseen directions.
    best = rf.minimize(lambda p: budget(p).replace(noise=0.0), {"place": place, "ridge": ridge})
    assert best.prediction.test_error == pytest.approx(0.2, abs=1e-6)


def test_new_values_do_not_recompile(caplog):
    def search(noise, count):
        rf.optimal_ridge(linear(noise, np.linspace(0.5, 4, count)))
        rf.minimize(lambda p: budget(p).replace(noise=noise), {"place": 1.0, "ridge": 1.0})

    search(0.5, 40)
    with jax.log_compiles():
        search(0.8, 70)
    assert "Compiling" not in caplog.text


def test_minimize_says_when_it_runs_out_of_steps():
    with pytest.warns(RuntimeWarning, match="ran out of steps"):
        best = rf.minimize(budget, {"place": 0.0, "ridge": 5.0}, steps=2)
    assert best.status == rf.Status.NOT_CONVERGED and np.isfinite(best.prediction.test_error)


@pytest.mark.parametrize("search", [rf.optimal_ridge, rf.optimal_activation, rf.optimal_loss])
def test_an_empty_batch_gives_an_empty_optimum(search):
    best = search(random_problems(0, 0, "hinge"))
    assert best.shape == best.problem.shape == best.prediction.test_error.shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rf.optimal_ridge("hinge"), "problem must be a Problem"),
        (lambda: rf.optimal_activation(linear()), "must be RandomFeatures"),
        (lambda: jax.jit(rf.optimal_loss)(linear()), "must be concrete"),
        (lambda: rf.minimize(linear(), 1.0), "build must be a function"),
        (lambda: rf.minimize(lambda x: x, 1.0), r"build\(params\) must be a Problem"),
        (lambda: rf.minimize(linear, 1.0, optax.adam), "optimizer must be"),
        (lambda: rf.minimize(linear, np.nan), "params must be finite"),
        (lambda: rf.minimize(linear, {}), "at least one number"),
        (lambda: rf.minimize(linear, -1.0), "noise must be"),
        (lambda: Piecewise([0, 1], [1, 0], [0, 0]), "must not decrease"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_an_exactly_learnable_teacher_wants_no_ridge():
    teacher = rf.Regression(signal=np.geomspace(0.3, 3, 16), offset=0.2)
    features = rf.RandomFeatures(rf.Moments(0, 0.67, 0), 5.3)
    best = rf.optimal_ridge(rf.Problem(teacher, features, "huber", 1.3, 1.0, fit_intercept=True))
    assert np.all(best.status == rf.Status.OK) and np.all(best.problem.ridge == 0)
