"""Predictions against other people's numbers and other solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import load, problem_of
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import rfjax as rf
from benchmarks import equation16, wide_box


@pytest.mark.parametrize("group", ["usual", "wide", "ridgeless"])
def test_independent_solver(group):
    for entry in load("predictions")[group]:
        result, expected = rf.predict(problem_of(entry["case"])), dict(entry["expected"])
        assert result.status == rf.Status[expected.pop("status", "OK")], entry["case"]
        for field, value in expected.items():
            error = abs(getattr(result, field) - value)
            assert error <= 1e-6 * max(abs(value), 1e-3), (field, entry["case"])


@pytest.mark.parametrize("entry", load("external")["cases"], ids=lambda entry: entry["source"])
def test_published_values(entry):
    result = rf.predict(problem_of(entry["case"]))
    for field, value in entry["expected"].items():
        assert abs(getattr(result, field) - value) <= entry["tolerance"]


def test_equation_16_by_jaxopt():
    relu = (1 / np.sqrt(2 * np.pi), 0.5, np.sqrt(0.25 - 1 / (2 * np.pi)))

    @jax.jit
    def paper(delta, alpha, ridge, flip, offset):
        spectrum = equation16.gaussian_spectrum(delta)
        loss = lambda z: jnp.logaddexp(0.0, -z)  # noqa: E731
        return equation16.solve(loss, relu, *spectrum, alpha, delta, ridge, flip, offset)

    for delta, alpha, ridge, flip, offset in [
        (0.5, 3.0, 0.02, 0.1, 0.4),
        (2.5, 2.0, 0.1, 0.0, 0.0),
    ]:
        teacher = rf.Classification(flip=flip, offset=offset)
        ours = rf.predict(
            rf.Problem(teacher, rf.RandomFeatures("relu", delta), "logistic", alpha, ridge)
        )
        value, *optimum = paper(delta, alpha, ridge, flip, offset)
        assert_allclose(ours.objective, value, rtol=1e-9)
        assert_allclose([ours.overlap, ours.orthogonal_norm, ours.intercept], optimum, atol=1e-6)


def test_equation_22_for_relu_regression():
    alpha, delta, ridge, noise = 3.0, 2.0, 1e-2, 0.05
    mu1, rest, chi0 = 0.5, 0.25 - 1 / (2 * np.pi), 1 / np.sqrt(2 * np.pi)
    kappa, weights = map(np.asarray, equation16.gaussian_spectrum(delta))
    omega = rest + mu1**2 * kappa

    def cost(t, q, beta):
        t4 = (weights @ (omega / (1 + t * omega)) + (delta - 1) * rest / (1 + t * rest)) / alpha
        misfit = 0.5 + noise**2 + beta**2 + (mu1 * q) ** 2 - mu1 * q - chi0**2
        penalty = q**2 * (1 / (weights @ (kappa / (1 + t * omega))) - t * mu1**2) - t * beta**2
        return ridge * penalty / 2 + ridge * misfit / (2 * t4 + 2 * ridge)

    def sup(outer):
        inner = optimize.minimize_scalar(
            lambda log_t: -cost(np.exp(log_t), *outer), bounds=(-5, 15), options={"xatol": 1e-10}
        )
        return -inner.fun

    best = optimize.minimize(sup, [0.8, 0.5], method="Nelder-Mead", tol=1e-12)
    q, beta = best.x
    teacher, features = rf.Regression("relu", noise=noise), rf.RandomFeatures("relu", delta)
    result = rf.predict(rf.Problem(teacher, features, "squared", alpha, ridge))
    assert_allclose(result.objective, best.fun, rtol=1e-8)
    assert_allclose(
        result.test_error, 0.5 - mu1 * q + (mu1 * q) ** 2 + beta**2 - chi0**2, rtol=1e-6
    )
    assert_allclose(result.intercept, chi0, rtol=1e-8)


def test_equation_26_for_the_test_error():
    flip = np.array([0.0, 0.05, 0.3, 0.5])
    features = rf.RandomFeatures("tanh", 1.5)
    result = rf.predict(rf.Problem(rf.Classification(flip=flip), features, "hinge", 3, 1e-4))
    assert_allclose(
        result.test_error, flip + (1 - 2 * flip) / np.pi * np.arccos(result.correlation)
    )


def test_one_bit_remarks_7_and_8():
    # Least squares sees a non-linear label as a linear one with noise.
    delta, flip = np.array([1.5, 4.0]), np.array([[0.0], [0.25]])
    signs = rf.predict(
        rf.Problem(rf.Classification(flip=flip), rf.Isotropic(), "squared", delta, 0)
    )
    mu = (1 - 2 * flip) * np.sqrt(2 / np.pi) + 0 * delta
    linear = rf.Regression(signal=mu, noise=np.sqrt(1 - mu**2))
    for result in signs, rf.predict(signs.problem.replace(teacher=linear)):
        assert_allclose(result.overlap, mu, rtol=1e-9)
        assert_allclose(result.orthogonal_norm**2, (1 - mu**2) / (delta - 1), rtol=1e-9)

    mu, power = (
        integrate.quad(lambda s, f=f: f(s) * stats.norm.pdf(s), -10, 10)[0]
        for f in (lambda s: s * np.tanh(s), lambda s: np.tanh(s) ** 2)
    )
    result = rf.predict(rf.Problem(rf.Regression("tanh"), rf.Isotropic(), "squared", 4, 0))
    assert_allclose([result.overlap, result.orthogonal_norm**2], [mu, (power - mu**2) / 3], 1e-8)


@pytest.mark.parametrize(
    ("task", "link"),
    [("classification", "sign"), ("classification", "probit"), ("regression", "identity")],
)
def test_wide_box_converges(task, link):
    random = np.random.default_rng(7)
    for name, loss in wide_box.LOSSES.items():
        if task in loss.tasks:
            for features in ("gaussian", "covariance"):
                problem = wide_box.draw(random, task, link, name, features, 128)
                result = rf.predict(problem.replace(fit_intercept=features == "covariance"))
                assert np.all(result.status == rf.Status.OK), (name, features)
