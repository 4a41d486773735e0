"""The limits of learning, against reference values, closed forms and plain SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import rfjax as rf
from tests.cases import features_of, load, problem_of, teacher_of

LIMITS = load("limits")


def bayes(teacher, features=rf.Isotropic(), samples_per_dim=3.0):  # noqa: B008
    return rf.bayes_error(rf.Problem(teacher, features, "squared", samples_per_dim, 1.0))


def each(function, values):
    """Point by point, so that these tests share one compiled chunk size."""
    return np.array([function(value) for value in values])


@pytest.mark.parametrize("entry", LIMITS["separability_threshold"])
def test_reference_thresholds(entry):
    case = entry["case"]
    value = rf.separability_threshold(
        teacher_of(case), features_of(case), case.get("fit_intercept", False)
    )
    assert_allclose(value, entry["value"], atol=1e-6, rtol=0)


@pytest.mark.parametrize("entry", LIMITS["correlation"])
@pytest.mark.parametrize("kind", ["tight", "fisher"])
def test_reference_bounds(entry, kind):
    teacher = rf.Classification(entry["link"], flip=entry["flip"])
    value = rf.correlation_bound(teacher, entry["samples_per_dim"], kind)
    assert_allclose(value, entry[f"{kind}_bound"], atol=1e-7, rtol=0)


@pytest.mark.parametrize("entry", LIMITS["bayes_error"])
def test_reference_bayes_errors(entry):
    problem = problem_of({"loss": "squared", "ridge": 1.0} | entry["case"])
    assert_allclose(rf.bayes_error(problem), entry["value"], atol=1e-7, rtol=0)


def test_threshold_is_infinite_only_if_a_hyperplane_gives_every_label():
    shifted = rf.Classification(offset=0.7)
    assert rf.separability_threshold(rf.Classification()) == np.inf
    assert rf.separability_threshold(shifted, fit_intercept=True) == np.inf
    assert 2 < rf.separability_threshold(shifted) < 10
    linear = each(
        lambda k: rf.separability_threshold(rf.Classification(), rf.RandomFeatures("identity", k)),
        [0.99, 1.0, 2.0],
    )
    assert np.isinf(linear).tolist() == [False, True, True]


def test_threshold_of_random_labels_is_covers():
    blind = rf.RandomFeatures("abs", 1.5)
    assert_allclose(rf.separability_threshold(rf.Classification(), blind), 3.0, rtol=1e-9)
    half_null = rf.Covariance([1.0, 0.0], [0.0, 1.0])
    assert_allclose(rf.separability_threshold(rf.Classification(), half_null), 1.0, rtol=1e-9)


def test_threshold_for_rare_flips():
    # For the sign link the mean has a closed form in the angle θ = arctan(1/c).
    def shortfall(log_c, flip):
        c = np.exp(log_c)
        angle = np.arctan(1 / c)
        if c > 100:
            right = 2 / (3 * c) - 2 / (15 * c**3) + 2 / (35 * c**5)
        else:
            right = (1 + c**2) * angle - c
        return (1 - 2 * flip) * right / np.pi + flip * (1 + c**2)

    for flip in [0.3, 1e-3, 1e-8, 1e-15]:
        least = optimize.minimize_scalar(shortfall, bounds=(-3, 15), args=(flip,)).fun
        value = rf.separability_threshold(rf.Classification(flip=flip))
        assert_allclose(value, 1 / least, rtol=1e-8)


def test_label_noise_separates_like_flips():
    noisy = rf.separability_threshold(rf.Classification(noise=0.8))
    flipped = rf.separability_threshold(rf.Classification(flip=stats.norm.cdf(-1 / 0.8)))
    assert_allclose(noisy, flipped, rtol=1e-9)


def test_fisher_information_and_bounds_at_the_extremes():
    def information(sigma, flip):
        def term(w):
            size = np.hypot(1, sigma)
            chance = flip + (1 - 2 * flip) * stats.norm.cdf(w / sigma / size)
            rise = (1 - 2 * flip) * stats.norm.pdf(w / sigma / size) / sigma / size
            score = rise / (chance + 1e-300) - w / size**2
            return 2 * stats.norm.pdf(w, scale=size) * chance * score**2

        w = np.sinh(np.linspace(-1, 1, 20001) * np.arcsinh(12 * np.hypot(1, sigma) / sigma)) * sigma
        return integrate.simpson(term(w), x=w)

    for flip, alpha in [(0.0, 1.01), (0.0, 1e3), (1e-4, 30.0), (0.2, 1.1), (0.2, 1e3)]:
        teacher = rf.Classification(flip=flip)
        sigma = np.sqrt(float(rf.correlation_bound(teacher, alpha, "fisher")) ** -2 - 1)
        assert_allclose(rf.fisher_information(teacher, sigma), information(sigma, flip), rtol=1e-7)
        assert_allclose(sigma**2 * information(sigma, flip), 1 / alpha, rtol=1e-7)
        v = float(rf.correlation_bound(teacher, alpha)) ** -2 - 1
        i = information(np.sqrt(v), flip)
        assert_allclose(v * (v * i + i - 1) / (1 + v * (v * i - 1)), 1 / alpha, rtol=1e-7)


def test_random_labels_and_blind_features_teach_nothing():
    random = rf.Classification(flip=0.5)
    assert rf.correlation_bound(random, 4.0) == 0
    assert_allclose(rf.correlation_bound(random, 4.0, "fisher"), np.sqrt(3 / 4), rtol=1e-12)
    assert_allclose(bayes(random), 0.5, rtol=1e-12)
    blind = rf.RandomFeatures("abs", 2.0)
    assert_allclose(bayes(rf.Classification(), blind), 0.5, rtol=1e-12)
    assert_allclose(bayes(rf.Regression(signal=2.0), blind), 4.0, rtol=1e-12)


def test_bayes_error_of_noiseless_regression():
    errors = each(lambda a: bayes(rf.Regression(offset=3.0), samples_per_dim=a), [0.25, 1.0, 2.0])
    assert_allclose(errors, [0.75, 0.0, 0.0], atol=1e-12)


def test_bayes_error_falls_like_one_over_the_samples():
    # Opper and Haussler (1991): 0.442/α for the perceptron.
    assert_allclose(1e4 * bayes(rf.Classification(), samples_per_dim=1e4), 0.442, atol=5e-4)


def test_bayes_error_under_a_covariance_is_the_posterior_variance():
    alignment, noise, n, m = np.array([0.7, 0.1]), 0.3, 600, 450
    prior = np.repeat(2 * alignment / n, n // 2)
    whitened = np.random.default_rng(0).standard_normal((m, n))
    unseen = 1 - alignment.sum()
    # The unseen part of the field acts as more noise.
    posterior = np.linalg.inv(np.diag(1 / prior) + whitened.T @ whitened / (noise**2 + unseen))
    value = bayes(rf.Regression(noise=noise), rf.Covariance([0.01, 5.0], alignment), m / n)
    assert_allclose(value, unseen + np.trace(posterior), rtol=5e-3)


def test_bayes_error_with_noisy_class_labels():
    noise, alpha = 0.9, 3.0
    t, y = np.linspace(-8, 8, 401)[:, None], np.linspace(-9, 9, 401)
    plus, minus = stats.norm.pdf(y, 1, noise), stats.norm.pdf(y, -1, noise)

    def excess(q):
        z = np.sqrt(q / (1 - q)) * t
        density = special.ndtr(z) * plus + special.ndtr(-z) * minus
        terms = stats.norm.pdf(t) * (stats.norm.pdf(z) * (plus - minus)) ** 2 / density
        return alpha * terms.sum() * (16 / 400) * (18 / 400) - q

    expected = np.arccos(np.sqrt(optimize.brentq(excess, 0.01, 0.95))) / np.pi
    assert_allclose(bayes(rf.Classification(noise=noise)), expected, rtol=1e-8)


def test_a_custom_link_matches_the_named_one():
    def falling(x):
        return jnp.where(x > 0, 0.1, 0.9)

    custom, named = rf.Classification(falling), rf.Classification(flip=0.1)
    assert_allclose(bayes(custom), bayes(named), rtol=1e-7)
    assert_allclose(rf.separability_threshold(custom), rf.separability_threshold(named), rtol=1e-7)


def _threshold(x):
    teacher = rf.Classification(offset=x[0], flip=x[1])
    return rf.separability_threshold(teacher, fit_intercept=True)


def _bound(x):
    return rf.correlation_bound(rf.Classification(flip=x[1]), 10 * x[0])


def _bayes(x):
    return bayes(rf.Regression(noise=x[1]), rf.RandomFeatures("tanh", 4 * x[0]))


@pytest.mark.parametrize(
    ("function", "mode", "edge"),
    [(_threshold, jax.jacfwd, 0.0), (_bound, jax.grad, 0.5), (_bayes, jax.grad, 0.0)],
)
def test_derivatives_under_jit(function, mode, edge):
    derivative, x, h = jax.jit(mode(function)), np.array([0.4, 0.1]), 1e-5
    expected = [(function(x + h * e) - function(x - h * e)) / (2 * h) for e in np.eye(2)]
    assert_allclose(derivative(x), expected, rtol=1e-6)
    assert np.isfinite(derivative(np.array([0.4, edge]))).all()
    # A traced value out of range adds nothing.
    assert not derivative(np.array([0.4, -1.0])).any()


def test_second_derivative_of_the_threshold():
    def threshold(flip):
        return _threshold([0.4, flip])

    h = 1e-4
    expected = (threshold(0.1 + h) - 2 * threshold(0.1) + threshold(0.1 - h)) / h**2
    assert_allclose(jax.jit(jax.jacfwd(jax.grad(threshold)))(0.1), expected, rtol=1e-5)


def test_a_batch_has_the_problems_shape():
    noise, ridge = np.linspace(0.1, 1, 3), np.array([[0.1], [1.0]])
    problem = rf.Problem(rf.Regression(noise=noise), rf.Isotropic(), "lad", 1.5, ridge)
    # The posterior variance e solves e² + (α − 1 + noise²)e = noise².
    half = (0.5 + noise**2) / 2
    assert_allclose(rf.bayes_error(problem), [np.sqrt(half**2 + noise**2) - half] * 2, rtol=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rf.separability_threshold(rf.Regression()), "teacher must be Classification"),
        (lambda: rf.separability_threshold(rf.Classification(), "relu"), "features must be"),
        (lambda: rf.correlation_bound(rf.Classification(), 1.0), "samples_per_dim .* above 1"),
        (lambda: rf.correlation_bound(rf.Classification(), 2, "best"), "kind must be one of"),
        (lambda: rf.correlation_bound(rf.Classification(offset=1), 2), "offset must be 0"),
        (lambda: rf.correlation_bound(rf.Classification(noise=1), 2), "noise must be 0"),
        (lambda: rf.correlation_bound(rf.Classification(flip=[0, 0.1]), [2, 3, 4]), "broadcast"),
        (lambda: rf.fisher_information(rf.Classification(), 0), "spread .* above 0"),
        (lambda: bayes(rf.Classification(offset=[0, 0.5])), "offset must be 0.*0.5"),
        (lambda: bayes(rf.Classification(lambda x: 0.9 * (x > 0))), "link must have"),
        (lambda: bayes(rf.Regression("relu")), "link must be 'identity'"),
        (lambda: rf.bayes_error(rf.Classification()), "problem must be a Problem"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
