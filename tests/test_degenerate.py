"""Cases that break a careless solver, against closed forms and CVXPY."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import rfjax as rf

UNBALANCED = rf.Classification(offset=0.6, flip=0.05)
MINORITY = 0.05 + 0.9 * norm.cdf(-0.6)


def predict(teacher, features, loss, samples_per_dim=3.0, ridge=0.01, **options):
    return rf.predict(rf.Problem(teacher, features, loss, samples_per_dim, ridge, **options))


@pytest.mark.parametrize("activation", ["tanh", "erf", "sign", "identity", lambda x: x**3])
def test_an_odd_activation_gives_no_intercept(activation):
    assert predict(UNBALANCED, rf.RandomFeatures(activation, 2), "hinge").intercept == 0


def test_a_mean_gives_an_intercept():
    free = predict(UNBALANCED, rf.RandomFeatures(rf.Moments(0.01, 1, 0.3), 2), "hinge")
    fitted = predict(
        UNBALANCED, rf.RandomFeatures(rf.Moments(0, 1, 0.3), 2), "hinge", fit_intercept=True
    )
    assert free.intercept > 0.1
    assert_allclose(free.test_error, fitted.test_error)


@pytest.mark.parametrize("ensemble", ["gaussian", "orthogonal"])
def test_an_even_activation_learns_nothing(ensemble):
    result = predict(
        rf.Regression(noise=0.5), rf.RandomFeatures("abs", 1.5, ensemble), "squared", ridge=0
    )
    assert result.overlap == 0
    # Least squares on pure noise, with k/(m − k) = 1.
    assert_allclose(result.test_error, 1 + 1.25)


def test_rounding_in_mu_star_counts_as_zero():
    exact = predict(rf.Regression(noise=0.5), rf.Isotropic(), "squared", ridge=0).test_error
    for activation in ("identity", lambda x: (x + 0.1) - 0.1, rf.Moments(0, 1, 1e-8)):
        result = predict(
            rf.Regression(noise=0.5), rf.RandomFeatures(activation, 5), "squared", ridge=0
        )
        assert_allclose([result.test_error, exact], 0.25 / 2)


def test_gradients_at_a_linear_activation_and_at_equal_widths():
    def error(x):
        features = rf.RandomFeatures(rf.Moments(0, x[0], x[1]), x[2])
        return predict(rf.Regression(noise=0.5), features, "squared").test_error

    x, step = np.array([1.0, 0.0, 1.0]), 1e-5 * np.eye(3)
    differences = [(error(x + h) - error(abs(x - h))) / 2e-5 for h in step]
    assert_allclose(jax.grad(error)(x), differences, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize("loss", ["hinge", "lad"])
def test_a_large_ridge_takes_the_middle_intercept(loss):
    # Every margin is on the linear part, so w is the mean of y·x over the ridge.
    for teacher in rf.Classification(), rf.Classification(offset=0.3, flip=0.5):
        result = predict(teacher, rf.Isotropic(), loss, ridge=100, fit_intercept=True)
        mean = (1 - 2 * teacher.flip) * np.sqrt(2 / np.pi)
        assert_allclose(result.overlap, mean / 100, atol=1e-12)
        assert_allclose(result.orthogonal_norm, np.sqrt(1 / 3) / 100)
        assert_allclose([result.intercept, result.mean_curvature], 0, atol=1e-10)


def test_a_tied_median_takes_the_middle_intercept():
    result = predict(rf.Regression("step"), rf.Isotropic(), "lad", ridge=100, fit_intercept=True)
    assert_allclose(result.intercept, 0.5)


@pytest.mark.parametrize("loss", ["hinge", "lad"])
@pytest.mark.parametrize("ridge", [0, 1e-3, 10])
def test_weak_features_give_the_constant_classifier(loss, ridge):
    result = predict(UNBALANCED, rf.Covariance([1], [0.02]), loss, 40, ridge, fit_intercept=True)
    assert result.status == rf.Status.OK
    assert result.weight_norm == result.correlation == result.overlap == result.orthogonal_norm == 0
    assert_allclose(result.intercept, 1)
    assert_allclose([result.test_error, result.train_error, result.objective / 2], MINORITY)


def test_cvxpy_finds_the_constant_classifier_too():
    random = np.random.default_rng(0)
    x = random.standard_normal((2000, 50))
    field = np.sqrt(0.02) * x[:, 0] + np.sqrt(0.98) * random.standard_normal(2000)
    y = np.sign(field + 0.6) * np.where(random.random(2000) < 0.05, -1, 1)
    w, b = cp.Variable(50), cp.Variable()
    cost = cp.mean(cp.pos(1 - cp.multiply(y, x @ w + b))) + 5e-4 * cp.sum_squares(w)
    value = cp.Problem(cp.Minimize(cost)).solve(cp.CLARABEL)
    theory = predict(UNBALANCED, rf.Covariance([1], [0.02]), "hinge", 40, 1e-3, fit_intercept=True)
    assert_allclose(
        [np.linalg.norm(w.value), b.value], [theory.weight_norm, theory.intercept], atol=1e-5
    )
    assert_allclose(value, theory.objective, rtol=0.06)


@pytest.mark.parametrize("loss", ["squared", "lad", "huber"])
def test_least_norm_interpolation(loss):
    alpha = np.array([0.1, 0.5, 0.999])
    result = predict(rf.Regression(noise=0.3), rf.Isotropic(), loss, alpha, 0)
    assert_allclose(result.test_error, 1 - alpha + 0.09 * alpha / (1 - alpha))
    assert np.all(result.objective == 0) and np.all(result.prox_step == np.inf)


@pytest.mark.parametrize("loss", ["squared", "lad", "huber"])
def test_the_interpolation_threshold_is_unbounded(loss):
    result = predict(rf.Regression(noise=0.3), rf.Isotropic(), loss, 1, 0)
    assert result.status == rf.Status.UNBOUNDED
    assert result.test_error == result.weight_norm == np.inf
    assert_allclose([result.overlap, result.correlation, result.objective], [1, 0, 0], atol=1e-8)
    labels = predict(rf.Classification(), rf.RandomFeatures("tanh", 0.1 * 3), loss, 0.3, 0)
    assert labels.status == rf.Status.UNBOUNDED
    assert_allclose(labels.test_error, 0.5)


@pytest.mark.parametrize("loss", ["logistic", "exponential"])
def test_separable_data_tend_to_the_max_margin(loss):
    # With these flips the data are separable below 2.992286 samples per dimension.
    teacher, alpha = rf.Classification(flip=0.1), np.array([0.5, 2.99, 2.995])
    result, margin = (predict(teacher, rf.Isotropic(), name, alpha, 0) for name in (loss, "hinge"))
    assert list(result.status) == [rf.Status.UNBOUNDED, rf.Status.UNBOUNDED, rf.Status.OK]
    assert_allclose(result.test_error[:2], margin.test_error[:2])
    assert np.all(result.overlap[:2] == np.inf) and np.all(result.intercept == 0)
    assert np.all(result.objective[:2] == 0) and result.objective[2] > 0


@pytest.mark.parametrize("loss", ["squared", "lad"])
def test_a_noiseless_line_is_learned_exactly(loss):
    result = predict(rf.Regression(signal=2), rf.Isotropic(), loss, [1.0, 1.2, 50], 0)
    assert np.all(result.status == rf.Status.OK)
    assert_allclose(result.overlap, 2)
    assert_allclose([result.orthogonal_norm, result.test_error, result.train_loss], 0, atol=1e-9)


def test_lad_is_exact_at_a_small_ridge_too():
    result = predict(rf.Regression(), rf.Isotropic(), "lad", 4, 0.01)
    assert result.orthogonal_norm == 0
    assert_allclose([result.overlap, result.objective], [1, 0.005])


def test_scaling_the_activation_trades_against_the_ridge():
    scale = np.array([1.0, 1e-3, 30.0])
    features = rf.RandomFeatures(rf.Moments(0.4 * scale, 0.5 * scale, 0.3 * scale), 2)
    result = predict(UNBALANCED, features, "logistic", ridge=1e-3 * scale**2)
    for values in result.test_error, result.objective, result.intercept, result.weight_norm * scale:
        assert_allclose(values, values[0], rtol=1e-8)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_labels_may_have_any_unit(unit):
    teacher = rf.Regression(signal=unit, noise=0.3 * unit, offset=5 * unit)
    result = predict(teacher, rf.Isotropic(), "lad", ridge=0.1 / unit, fit_intercept=True)
    usual = predict(rf.Regression(noise=0.3), rf.Isotropic(), "lad", ridge=0.1)
    assert_allclose(result.test_error / unit**2, usual.test_error)


@pytest.mark.parametrize("loss", ["hinge", "lad"])
def test_the_constant_classifier_far_outside_the_box(loss):
    features = rf.RandomFeatures("abs", [0.2, 0.004, 0.04])
    result = predict(UNBALANCED, features, loss, [100, 7e4, 4e5], [1e6, 1e-8, 5e9])
    assert_allclose(result.test_error, MINORITY)


def test_a_curved_loss_interpolates_like_any_other():
    result = predict(
        rf.Regression(noise=0.3), rf.Isotropic(), lambda r: jnp.logaddexp(r, -r), 0.5, 0
    )
    assert_allclose([result.test_error, result.objective], [0.59, np.log(2)])


def test_an_intercept_absorbs_a_huge_offset():
    teacher = rf.Regression(noise=0.5, offset=[0, 1e4, 1e6, 1e8, 1e9])
    for loss in ("squared", "lad"):
        result = predict(teacher, rf.Isotropic(), loss, 2, 0.1, fit_intercept=True)
        assert_allclose(result.test_error, result.test_error[0], rtol=1e-6)


def test_scaling_the_loss_trades_against_the_ridge():
    factor = np.array([1.0, 1e-9, 1e-3, 1e6, 1e9])
    loss = rf.losses.Piecewise([1, 1], [0, 0], np.outer(factor, [1, 0]))
    result = predict(rf.Classification("probit"), rf.Isotropic(), loss, 100, 1e-7 * factor)
    assert_allclose(result.test_error, result.test_error[0])
