"""`fit` against scikit-learn, CVXPY and NumPy. Few shapes are used, since each compiles."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVC

import rfjax as rf
from rfjax.empirical import attempts, solver, wedge

ROWS = 60
NARROW, WIDE = 12, 120


def data(width, task="classification", seed=0, rows=ROWS):
    random = np.random.default_rng(seed)
    X = random.normal(0.3, 1.0, (rows, width))
    y = X[:, 0] + 0.2 + random.standard_normal(rows)
    return X, np.sign(y) if task == "classification" else y


# Each loss of the residual r, or of the margin r + 1, for CVXPY.
CVXPY_LOSSES = {
    "squared": lambda r: cp.square(r) / 2,
    "lad": cp.abs,
    "huber": lambda r: cp.huber(r) / 2,
    "hinge": cp.neg,
    "squared_hinge": lambda r: cp.square(cp.neg(r)) / 2,
    "logistic": lambda r: cp.logistic(-1 - r),
    "exponential": lambda r: cp.exp(-1 - r),
}


def cvxpy_fit(X, y, loss, ridge, task, intercept):
    w, b = cp.Variable(X.shape[1]), cp.Variable()
    z = X @ w + intercept * b
    r = cp.multiply(y, z) - 1 if task == "classification" else z - y
    objective = cp.sum(loss(r)) / len(y) + ridge * cp.sum_squares(w) / 2
    value = cp.Problem(cp.Minimize(objective)).solve("CLARABEL", tol_gap_abs=1e-9, tol_gap_rel=1e-9)
    return value, w.value


def assert_optimal(fit, X, y, loss, ridge, task, intercept, gap):
    best, weights = cvxpy_fit(X, y, loss, ridge, task, intercept)
    z = X @ fit.weights + fit.intercept
    attained = loss(y * z - 1 if task == "classification" else z - y).value.mean()
    assert fit.status == rf.Status.OK
    assert 0 <= fit.gap <= gap
    assert fit.objective == pytest.approx(attained + ridge * fit.weights @ fit.weights / 2)
    assert fit.objective == pytest.approx(best, rel=1e-6, abs=2e-9)
    np.testing.assert_allclose(fit.weights, weights, atol=2e-3 * np.abs(weights).max() + 1e-7)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(("width", "ridges"), [(NARROW, [1, 1e-3, 0]), (WIDE, [10, 1e-2])])
@pytest.mark.parametrize("loss", CVXPY_LOSSES)
def test_every_named_loss_matches_cvxpy(loss, width, ridges, intercept):
    X, y = data(width)
    fits = rf.fit(X, y, loss, ridges, "classification", intercept)
    gap = 1e-6 if loss in ("hinge", "lad") else 1e-8
    for i, ridge in enumerate(ridges):
        assert_optimal(fits[i], X, y, CVXPY_LOSSES[loss], ridge, "classification", intercept, gap)


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        ("lad", cp.abs),
        (rf.losses.Quantile(0.8), lambda r: cp.maximum(-0.8 * r, 0.2 * r)),
        (rf.losses.Huber(0.3), lambda r: cp.huber(r, 0.3) / 2),
        (lambda r: jnp.abs(r) + r**4, lambda r: cp.abs(r) + cp.power(r, 4)),
    ],
)
def test_regression_losses_match_cvxpy(loss, reference):
    X, y = data(NARROW, "regression")
    for ridge in (0.1, 0):
        fit = rf.fit(X, y + 5, loss, ridge, "regression", True)
        assert_optimal(fit, X, y + 5, reference, ridge, "regression", True, 1e-6)


@pytest.mark.parametrize("loss", ["squared", "hinge", "logistic"])
def test_noisy_class_labels_scale_the_margin(loss):
    X, y = data(WIDE)
    y = y + 0.5 * np.random.default_rng(1).standard_normal(ROWS)
    fit = rf.fit(X, y, loss, 0.5, "classification", True)
    assert_optimal(fit, X, y, CVXPY_LOSSES[loss], 0.5, "classification", True, 1e-6)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("loss", ["hinge", "lad"])
@pytest.mark.parametrize(
    ("width", "rank", "others"),
    [(NARROW, NARROW, []), (WIDE, 20, []), (WIDE, WIDE, ["interior_point"])],
)
def test_a_wedge_needs_no_multipliers(width, rank, others, loss, intercept, monkeypatch):
    """A later attempt would hide a fault in these. Dependent rows defeat the active sets."""
    for method in ["minimise", *others]:
        monkeypatch.delattr(attempts, method)
    X, y = data(rank)
    X = np.tile(X, width // rank)
    fits = rf.fit(X, y, loss, [1, 1e-2], "classification", intercept)
    for fit, ridge in zip((fits[0], fits[1]), (1, 1e-2), strict=True):
        assert_optimal(fit, X, y, CVXPY_LOSSES[loss], ridge, "classification", intercept, 1e-9)


@pytest.mark.parametrize(("loss", "task"), [("hinge", "classification"), ("lad", "regression")])
@pytest.mark.parametrize(("width", "ridge"), [(NARROW, 0.5), (WIDE, 5)])
def test_a_large_ridge_needs_only_coordinate_ascent(width, ridge, loss, task, monkeypatch):
    monkeypatch.delattr(attempts.Attempts, "descend")
    X, y = data(width, task)
    X[3] = 0
    assert_optimal(
        rf.fit(X, y, loss, ridge, task), X, y, CVXPY_LOSSES[loss], ridge, task, False, 1e-9
    )


def test_a_finished_fit_waits_for_the_rest_of_its_stack(monkeypatch):
    monkeypatch.delattr(solver, "_solve_surely")
    X, y = map(np.stack, zip(*(data(WIDE, "regression", seed) for seed in range(32)), strict=True))
    X[::2] *= np.geomspace(1, 1e-3, WIDE)  # which takes more steps
    fits = rf.fit(X, y, "squared", 0, "regression")
    np.testing.assert_allclose(fits.weights, np.vecdot(np.linalg.pinv(X), y[:, None]), atol=1e-5)


@pytest.mark.parametrize("width", [100, 400])
def test_large_fits_match_scikit_learn(width):
    """At this size, steps are iterative, in single precision, or on the active rows only."""
    X, y = data(width, rows=300)
    for ridge in (1e-1, 1e-5):
        theirs = LogisticRegression(C=1 / (300 * ridge), solver="newton-cholesky", tol=1e-13)
        theirs.fit(X, y)
        ours = rf.fit(X, y, "logistic", ridge, "classification", True)
        np.testing.assert_allclose(ours.weights, theirs.coef_[0], atol=1e-5)
        assert ours.intercept == pytest.approx(theirs.intercept_[0], abs=1e-4)
    theirs = SVC(C=1 / (300 * 0.1), kernel="linear", tol=1e-8).fit(X, y)
    ours = rf.fit(X, y, "hinge", 0.1, "classification", True)
    np.testing.assert_allclose(ours.weights, theirs.coef_[0], atol=1e-5)


@pytest.mark.parametrize("width", [NARROW, WIDE])
def test_a_ridge_path_matches_scikit_learn(width, monkeypatch):
    monkeypatch.delattr(attempts.Attempts, "descend")  # which would hide a fault in the path
    X, y = data(width, "regression")
    ridges = np.random.default_rng(0).permutation(np.geomspace(1e-6, 100, 8))
    ours = rf.fit(X, y, "squared", ridges, "regression", True)
    theirs = Ridge(ROWS * ridges).fit(X, np.tile(y[:, None], 8))
    np.testing.assert_allclose(ours.weights, theirs.coef_, atol=1e-8)
    np.testing.assert_allclose(ours.intercept, theirs.intercept_, atol=1e-8)


def test_a_tall_fit_is_solved_in_one_step(monkeypatch):
    """Its Gram matrix is built in parts, and a later attempt must not hide a fault in them."""
    monkeypatch.delattr(attempts.Attempts, "descend")
    X, y = data(410, "regression", rows=2101)
    ours, theirs = rf.fit(X, y, "squared", 1e-3, "regression", True), Ridge(2.101).fit(X, y)
    np.testing.assert_allclose(ours.weights, theirs.coef_, atol=1e-10)


@pytest.mark.parametrize("loss", ["squared", "lad", "huber"])
def test_no_ridge_gives_the_least_norm_interpolator(loss):
    X, y = data(WIDE, "regression")
    fit = rf.fit(X, y, loss, 0, "regression")
    np.testing.assert_allclose(fit.weights, np.linalg.pinv(X) @ y, atol=1e-8)
    assert (fit.status, fit.objective) == (rf.Status.OK, 0)


def test_dependent_columns_get_the_least_norm_solution():
    X, y = data(NARROW, "regression")
    X[:, 3], X[:, 4] = 2 * X[:, 0], 7.0
    for labels in (y, X[:, 0] - X[:, 1]):  # which cannot, and can, be fitted exactly
        fit = rf.fit(X, labels, "squared", 0, "regression", True)
        np.testing.assert_allclose(fit.weights, np.linalg.pinv(X - X.mean(0)) @ labels, atol=1e-8)


@pytest.mark.parametrize("width", [NARROW, WIDE])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "logistic", "exponential"])
def test_separable_data_give_the_max_margin_classifier(loss, width):
    X, _ = data(width)
    y = np.sign(X[:, 0] - X[:, 1] + 0.5)
    w, b = cp.Variable(width), cp.Variable()
    cp.Problem(cp.Minimize(cp.sum_squares(w)), [cp.multiply(y, X @ w + b) >= 1]).solve("CLARABEL")
    fit = rf.fit(X, y, loss, 0, "classification", True)
    assert fit.status == (rf.Status.OK if "hinge" in loss else rf.Status.UNBOUNDED)
    assert fit.objective == 0
    assert fit.gap <= 1e-6
    np.testing.assert_allclose(fit.weights, w.value, atol=1e-5)
    assert fit.intercept == pytest.approx(b.value, abs=1e-5)


def test_a_column_that_separates_some_rows_is_unbounded():
    X, y = data(NARROW)
    X[:, 5] = (y > 0) & (np.arange(ROWS) < 8)
    fit = rf.fit(X, y, "logistic", 0, "classification")
    assert fit.status == rf.Status.UNBOUNDED
    np.testing.assert_allclose(fit.weights, np.arange(NARROW) == 5, atol=1e-4)


def test_ties_at_no_ridge_go_to_the_least_norm():
    """Each column marks a group of six rows, whose median is anywhere between the middle two."""
    X, y = np.repeat(np.eye(10), 6, 0), data(NARROW, "regression")[1]
    middle = np.sort(y.reshape(10, 6))[:, 2:4]
    fits = rf.fit(X, y, "lad", [0, 1e-10], "regression")
    np.testing.assert_allclose(fits.weights[0], np.clip(0, *middle.T), atol=1e-6)
    np.testing.assert_allclose(fits.weights[1], np.clip(0, *middle.T), atol=1e-2)


def test_a_tied_intercept_is_the_middle_of_its_interval():
    X, y = data(NARROW, "regression")
    fit = rf.fit(X, y, "lad", 10, "regression", True)
    assert fit.intercept == pytest.approx(np.median(y - X @ fit.weights), abs=1e-6)


def test_weak_features_give_exactly_the_constant_classifier():
    X, _ = data(NARROW)
    fit = rf.fit(X[:, :2], np.arange(ROWS) % 5 > 0, "hinge", 0.01, "classification", True)
    assert not fit.weights.any()
    assert fit.intercept == pytest.approx(1, abs=1e-7)


def test_one_class_is_fitted_by_the_intercept():
    X, _ = data(NARROW)
    for loss, status in (("logistic", rf.Status.UNBOUNDED), ("squared", rf.Status.OK)):
        fit = rf.fit(X, np.zeros(ROWS), loss, 0.1, "classification", True)
        assert (fit.status, fit.intercept, fit.objective) == (status, -1, 0)
        assert not fit.weights.any()


@pytest.mark.parametrize("loss", ["squared", "lad", "hinge", "squared_hinge"])
@pytest.mark.parametrize("width", [NARROW, WIDE])
def test_a_tiny_ridge_is_near_its_limit(loss, width):
    X, y = data(width)
    fits = rf.fit(X, y, loss, [1e-12, 0], "classification", True)
    np.testing.assert_allclose(fits.weights[0], fits.weights[1], atol=1e-6)


@pytest.mark.parametrize(("loss", "slope"), [("logistic", 0.5), ("hinge", 1), ("lad", 1)])
@pytest.mark.parametrize("width", [NARROW, WIDE])
def test_a_huge_ridge_keeps_the_direction_of_the_weights(loss, slope, width):
    X, y = data(width)
    fit = rf.fit(X, y, loss, 1e14, "classification")
    np.testing.assert_allclose(1e14 * fit.weights, slope * y @ X / ROWS, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize("loss", ["squared", "hinge", "logistic"])
def test_scaling_the_features_trades_against_the_ridge(loss, scale):
    X, y = data(WIDE)
    plain = rf.fit(X, y, loss, 0.01, "classification", True)
    scaled = rf.fit(scale * X, y, loss, 0.01 * scale**2, "classification", True)
    np.testing.assert_allclose(scale * scaled.weights, plain.weights, atol=1e-6)


def test_a_batch_equals_its_fits_one_by_one():
    X = np.stack([data(NARROW, seed=seed)[0] for seed in range(2)])[:, None, None]
    y = np.stack([data(NARROW, "regression", seed)[1] for seed in range(3)])[:, None]
    ridge, threshold = np.array([[0.0, 1.0], [0.1, 0.0]])[:, None], np.array([0.5, 2.0])
    fits = rf.fit(X, y, rf.losses.Huber(threshold), ridge, "regression")
    assert fits.weights.shape == (2, 3, 2, NARROW)
    for i, j, k in np.ndindex(fits.shape):
        one = rf.fit(
            X[i, 0, 0], y[j, 0], rf.losses.Huber(threshold[k]), ridge[i, 0, k], "regression"
        )
        np.testing.assert_allclose(fits[i, j, k].weights, one.weights, atol=1e-7)
    assert rf.fit(X[0, 0, 0], y[0, 0], "huber", [], "regression").weights.shape == (0, NARROW)


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: (y > 0).astype(int),
        lambda y: y > 0,
        lambda y: (1.5 + y / 2).tolist(),
        lambda y: np.where(y > 0, "yes", "no"),
        lambda y: pd.Series(np.where(y > 0, "spam", "ham"), dtype="category"),
        lambda y: pd.DataFrame({"label": y > 0}),
        lambda y: jnp.asarray(y, jnp.float32),
    ],
)
def test_labels_and_tables_as_users_write_them(convert):
    X, y = data(NARROW)
    X = np.rint(5 * X)
    fit = rf.fit(pd.DataFrame(X.astype(int)), convert(y), "Logistic", 0.1, "Classification")
    np.testing.assert_array_equal(
        fit.weights, rf.fit(X, y, "logistic", 0.1, "classification").weights
    )
    np.testing.assert_array_equal(fit.classes[1 * (y > 0)], np.ravel(convert(y)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ridge": -1}, ValueError, "ridge must be finite and at least 0, got -1"),
        ({"task": "regresion"}, ValueError, "task must be one of .* Did you mean"),
        ({"task": "regression"}, ValueError, "'logistic' is for classification only"),
        ({"X": np.ones(4)}, ValueError, r"X must have shape .* got \(4,\)"),
        ({"X": np.ones((0, 2))}, ValueError, "X must have shape"),
        (
            {"X": [[1, 2], [3, np.nan]] * 2},
            ValueError,
            r"X must be finite, got nan at index \(1, 1",
        ),
        ({"X": pd.DataFrame({"age": 1, "town": list("abcd")})}, TypeError, "column 'town'"),
        ({"X": np.broadcast_to(1.0, (10**6, 10**6))}, ValueError, "needs about .* GiB"),
        ({"X": 1e200 * np.eye(4)}, ValueError, "X must have its largest magnitude between"),
        ({"y": [0, 1, 1]}, ValueError, "one label for each of the 4 rows"),
        ({"y": [0, 1, 2, 1]}, ValueError, "two classes .* got 3"),
        ({"y": [-1, 0, 1, 1]}, ValueError, "two classes .* got 3"),
        ({"y": ["a", None, "b", "a"]}, ValueError, "missing labels"),
        ({"y": [[0, 1, 0, 1]] * 2, "ridge": [1, 2, 3]}, ValueError, "shapes must broadcast"),
        ({"fit_intercept": "yes"}, TypeError, "fit_intercept must be True or False"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"X": np.eye(4), "y": [0, 1, 0, 1], "loss": "logistic", "ridge": 1}
    with pytest.raises(error, match=message):
        rf.fit(**arguments | {"task": "classification"} | changes)


def test_tracing_is_refused():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda ridge: rf.fit(np.eye(2), [0, 1], "squared", ridge, "regression").gap)(1.0)


def test_a_fit_without_a_certificate_is_nan_and_warns(monkeypatch):
    for module in (attempts, wedge):
        monkeypatch.setattr(module, "_MOST_STEPS", 1)
    X, y = data(NARROW)
    with pytest.warns(RuntimeWarning, match=r"1 of 2 fits .* index \(1,\)"):
        fits = rf.fit(X, [np.ones(ROWS), y], "hinge", 0.1, "classification", True)
    assert fits.status.tolist() == [rf.Status.OK, rf.Status.NOT_CONVERGED]
    assert np.isnan([*fits.weights[1], fits.intercept[1], fits.objective[1]]).all()
    assert np.isfinite(fits.weights[0]).all()


@pytest.mark.parametrize("loss", ["lad", "huber"])
def test_an_outliers_size_does_not_matter_to_a_robust_loss(loss):
    random = np.random.default_rng(0)
    X = random.standard_normal((40, 8))
    y = np.tile(X[:, 0] + random.standard_normal(40), (3, 1))
    y[:, 0] = 100, 1e9, 1e12
    fits = rf.fit(X, y, loss, 0.01, "regression", fit_intercept=True)
    assert np.abs(fits.weights - fits.weights[0]).max() < 1e-3


def test_a_huge_column_never_silently_drops_the_others():
    random = np.random.default_rng(0)
    X = np.column_stack([random.standard_normal((40, 8)), 3e16 * np.linspace(50, 51, 40)])
    with pytest.warns(RuntimeWarning, match="standardise"):
        fit = rf.fit(X, X[:, 0] + random.standard_normal(40), "squared", 0.1, "regression", True)
    assert fit.status == rf.Status.NOT_CONVERGED
