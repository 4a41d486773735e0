"""Transformations of `predict`, against finite differences and plain calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import rfjax as rf


def fields(problem):
    values = rf.predict(problem).measurements()
    return jnp.stack([x for name, x in values.items() if name not in ("status", "residual")])


def differences(function, x, step=1e-4):
    """A fourth-order central difference in each coordinate, on a last axis."""

    def central(h):
        return np.asarray(function(x + h) - function(x - h))

    return np.stack(
        [(8 * central(h) - central(2 * h)) / (12 * step) for h in step * np.eye(len(x))], -1
    )


def classification(x):
    teacher = rf.Classification("probit", signal=x[0], offset=x[1], flip=x[2])
    features = rf.RandomFeatures(rf.Moments(0.3, x[3], x[4]), x[5])
    return rf.Problem(teacher, features, "logistic", x[6], x[7])


def regression(x):
    teacher = rf.Regression("relu", signal=x[0], offset=x[1], noise=x[2])
    features = rf.Covariance([x[3], 2.0], [x[4], 0.3])
    return rf.Problem(teacher, features, rf.losses.Quantile(x[5]), x[6], x[7], fit_intercept=True)


POINT = np.array([1.5, 0.0, 0.1, 0.8, 0.4, 0.7, 2.5, 0.05])


@pytest.mark.parametrize(
    ("build", "mode"), [(classification, jax.jacrev), (regression, jax.jacfwd)]
)
def test_every_field_in_every_number(build, mode):
    def function(x):
        return fields(build(x))

    assert_allclose(mode(function)(POINT), differences(function, POINT), rtol=2e-6, atol=1e-7)


def test_hessian_through_moving_kinks():
    def error(x):
        teacher = rf.Regression(noise=0.5, offset=x[2])
        problem = rf.Problem(teacher, rf.Isotropic(), rf.losses.Huber(x[0]), 2.0, x[1])
        return jnp.log(rf.predict(problem).test_error)

    x = np.array([0.4, 0.1, 0.3])
    expected = differences(lambda y: differences(error, y, 2e-3), x, 2e-3)
    assert_allclose(jax.jit(jax.hessian(error))(x), expected, rtol=2e-5)


def test_parameters_bound_to_a_loss_differentiate():
    def tube(z, width):
        return jnp.maximum(jnp.abs(z) - width, 0)

    def error(x):
        problem = rf.Problem(
            rf.Regression(noise=0.5), rf.Isotropic(), Partial(tube, width=x[0]), 2, 0.1
        )
        return rf.predict(problem).test_error

    x = np.array([0.3])
    assert_allclose(jax.grad(error)(x), differences(error, x), rtol=1e-6)


def test_derivatives_at_ridge_zero_and_of_a_whole_problem():
    problem = rf.Problem(rf.Regression(noise=0.5), rf.Isotropic(), "squared", [0.5, 3.0], 0)
    gradient = jax.grad(lambda p: rf.predict(p).test_error.sum())(problem)
    # The error is 1 − α + noise²·α/(1 − α) below the threshold, and noise²/(α − 1) above.
    assert_allclose(gradient.samples_per_dim, [-1 + 0.25 / 0.25, -0.25 / 4], atol=1e-8)
    assert_allclose(gradient.teacher.noise, 1 + 0.5)
    # A ridge lowers it, at the rate 2·noise²·α²/|1 − α|³.
    assert_allclose(gradient.ridge, -0.5 * (0.25 / 0.5**3 + 9 / 2**3), rtol=1e-6)


def test_a_small_ridge_leaves_the_max_margin_fit_alone():
    problem = rf.Problem(rf.Classification(flip=0.1), rf.Isotropic(), "hinge", [2.5, 8.0], 0)
    slopes = jax.jvp(lambda ridge: rf.predict(problem.replace(ridge=ridge)), (0.0,), (1.0,))[1]
    at_zero, above = (rf.predict(problem.replace(ridge=ridge)) for ridge in (0, 1e-6))
    assert_allclose(slopes.objective, at_zero.weight_norm**2 / 2, rtol=1e-5)
    assert_allclose(
        slopes.test_error, [0, (above.test_error - at_zero.test_error)[1] / 1e-6], 1e-4, 1e-5
    )


def test_the_derivative_in_an_eigenvalue_of_zero():
    def error(eigenvalue):
        features = rf.Covariance([eigenvalue, 1.0], [0.4, 0.5])
        return rf.predict(
            rf.Problem(rf.Regression(noise=0.5), features, "squared", 2, 0.1)
        ).test_error

    step = 1e-5
    expected = (4 * error(step) - error(2 * step) - 3 * error(0.0)) / (2 * step)
    assert_allclose(jax.grad(error)(0.0), expected, rtol=1e-6)


def test_a_bad_traced_point_is_invalid_and_spoils_nothing():
    def total(noise, ridge):
        result = rf.predict(rf.Problem(rf.Regression(noise=noise), rf.Isotropic(), "lad", 2, ridge))
        return jnp.nansum(result.test_error), result

    ridge = np.array([0.1, -1.0, np.nan, 1e-300])
    (by_noise, by_ridge), result = jax.jit(jax.grad(total, (0, 1), has_aux=True))(0.5, ridge)
    assert list(result.status[:3]) == [rf.Status.OK, rf.Status.INVALID, rf.Status.INVALID]
    assert np.isnan(result.weight_norm[1:3]).all() and np.all(by_ridge[1:3] == 0)
    good = ridge[np.asarray(result.status) == rf.Status.OK]
    assert_allclose(by_noise, differences(lambda x: total(x[0], good)[0], np.array([0.5]))[0], 1e-6)


def test_jit_and_vmap_agree_with_a_plain_call():
    ridge = np.array([0.0, 1e-3, 1.0])

    def at(ridge):
        return fields(rf.Problem(rf.Classification(), rf.Isotropic(), "exponential", 3, ridge))

    assert_allclose(jax.jit(jax.vmap(at, out_axes=1))(ridge), at(ridge), rtol=1e-9, atol=1e-12)


def test_a_result_from_vmap_knows_its_problem():
    problem = rf.Problem(rf.Regression(noise=0.5), rf.Isotropic(), "squared", [0.5, 2, 3], 0.1)
    ridges = np.array([0.1, 1.0, 10.0])
    mapped = jax.vmap(lambda ridge: rf.predict(problem.replace(ridge=ridge)))(ridges).to_pandas()
    plain = rf.predict(problem.replace(ridge=ridges[:, None])).to_pandas()
    for column in ("ridge", "samples_per_dim", "test_error"):
        assert_allclose(mapped[column], plain[column])
