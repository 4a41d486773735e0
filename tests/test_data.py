"""`from_data` and its simulation, against scikit-learn and against Gaussian data of known law."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import special
from sklearn.datasets import load_diabetes, load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits

import rfjax as rf

PIXELS, DIGIT = load_digits(return_X_y=True)
ODD = DIGIT % 2
SIZES = np.array([50, 100, 200, 400, 800])


def wide(X):
    """Constant columns change no answer, and at one width few programs compile."""
    return np.pad(X, [(0, 0), (0, 200 - X.shape[1])], constant_values=3)


def digits(X=PIXELS, y=ODD, loss="squared", samples=SIZES):
    return rf.from_data(X, y, loss, samples, 0.01, "classification")


def curve(problem):
    return np.asarray(rf.predict(problem).test_error)


def scikit_learn(X, y, loss, train, ridge=0.01):
    """The predictions on every row."""
    penalty = len(train) * ridge
    if loss == "squared":
        return Ridge(penalty).fit(X[train], y[train]).predict(X)
    model = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-6)
    return model.fit(X[train], y[train]).decision_function(X)


def held_out(X, y, loss, samples, error, splits=30):
    random, errors = np.random.default_rng(0), []
    with threadpool_limits(1):
        for _ in range(splits):
            train, test = np.split(random.permutation(len(y)), [samples])
            errors.append(error(scikit_learn(X, y, loss, train)[test], y[test]).mean())
    return np.mean(errors)


def wrong(prediction, y):
    return prediction * y < 0


def squared(prediction, y):
    return (prediction - y) ** 2


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize(("relu", "tolerance"), [(False, 0.10), (True, 0.15)])
def test_digits_against_scikit_learn(loss, relu, tolerance):
    X = PIXELS / 16
    if relu:
        X = np.maximum(X @ np.random.default_rng(7).standard_normal((64, 200)) / 8, 0)
    measured = [held_out(X, 2.0 * ODD - 1, loss, m, wrong) for m in SIZES]
    assert_allclose(curve(digits(wide(X), loss=loss)), measured, rtol=tolerance)


def test_regression_is_in_the_labels_units():
    X, y = load_diabetes(return_X_y=True)
    X, sizes = X / X.std(0), [60, 90, 120, 180, 240]
    measured = [held_out(X, y, "squared", m, squared, 60) for m in sizes]
    problem = rf.from_data(wide(X), y, "squared", sizes, 0.01, "regression")
    assert_allclose(curve(problem), measured, rtol=0.05)
    assert_allclose(rf.predict(problem).intercept, y.mean(), rtol=1e-9)


def test_the_fit_to_all_rows_is_not_optimistic():
    # With four rows a column, a fit's own residuals understate the noise's variance by a quarter.
    random, sizes, errors = np.random.default_rng(0), np.array([400, 800, 2e3, 1e4, 1e6]), []
    for _ in range(6):
        X = random.standard_normal((800, 200))
        y = X.sum(1) / 5 + random.standard_normal(800)
        errors.append(curve(rf.from_data(X, y, "squared", sizes, 0.0, "regression")))
    assert_allclose(np.mean(errors, 0), 1 / (1 - 200 / sizes), rtol=0.06)


def test_gaussian_data_give_the_gaussian_teachers_prediction():
    random, eigenvalues = np.random.default_rng(0), np.array([4.0, 0.25])
    inputs = random.standard_normal((30_000, 20))
    y = 3 * inputs.sum(1) / np.sqrt(20) + 1.5 + random.logistic(size=len(inputs)) > 0
    X = inputs * np.repeat(np.sqrt(eigenvalues), 10)
    teacher = rf.Classification("logistic", signal=3, offset=1.5)
    features = rf.Covariance(eigenvalues, [0.5, 0.5])
    expected = rf.predict(rf.Problem(teacher, features, "logistic", SIZES / 20, 0.01, True))
    found = rf.predict(digits(wide(X), y, "logistic"))
    for name in ("test_error", "objective", "overlap", "orthogonal_norm", "intercept"):
        assert_allclose(getattr(found, name), getattr(expected, name), rtol=0.03, err_msg=name)


def test_cells_stand_for_the_rows():
    teacher = digits(loss="logistic").teacher
    s, y = teacher.rows.field, teacher.rows.labels
    assert_allclose(
        teacher.label_moments(), [y.mean(), (s * (y - y.mean())).mean(), y.var()], rtol=1e-10
    )
    exact = special.ndtr(-y * (2 * s + 0.3) / 0.5).mean()
    assert_allclose(teacher.test_error(2.0, 0.5, 0.3), exact, rtol=2e-3)


def test_columns_without_a_signal_predict_nothing():
    # Here leaving a row out turns its fitted value into minus its label.
    X, y = wide(np.tile([[1], [1], [-1], [-1]], (10, 1))), np.tile([1, -1], 20)
    for loss in ("squared", "logistic"):
        assert_allclose(curve(digits(X, y, loss)), 0.5, atol=1e-6)


def same_model(found, expected, rtol=1e-9):
    for a, b in zip(*(jax.tree.leaves(p.teacher.cells) for p in (found, expected)), strict=True):
        assert_allclose(a, b, rtol=rtol, atol=rtol)
    assert_allclose(found.features.eigenvalues, expected.features.eigenvalues, rtol=1e-7)
    assert_allclose(found.features.alignment, expected.features.alignment, atol=rtol)


@pytest.mark.parametrize(
    ("X", "y"),
    [
        (PIXELS.astype(np.uint8), 2 * ODD - 1),
        (PIXELS.astype(np.float32), ODD.astype(bool)[:, None]),
        (PIXELS.tolist(), np.where(ODD, "odd", "even").tolist()),
        (pd.DataFrame(PIXELS).astype({0: bool, 5: int}), pd.Series(ODD, dtype="category")),
        (pd.DataFrame(PIXELS).astype({5: "Int64"}), pd.Series(np.where(ODD, "odd", "even"))),
    ],
)
def test_input_as_people_have_it(X, y):
    same_model(digits(X, y), digits())


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_order_of_rows_and_classes_and_shifts_do_not_matter(loss):
    order, expected = np.argsort(ODD, kind="stable"), digits(wide(PIXELS), loss=loss)
    same_model(digits(wide(PIXELS[order] + 1e6), ODD[order], loss), expected, rtol=1e-5)
    assert_allclose(curve(digits(wide(PIXELS), 1 - ODD, loss)), curve(expected), rtol=1e-6)


def test_duplicated_columns_act_as_larger_ones():
    doubled = digits(wide(np.hstack([PIXELS, PIXELS])))
    assert_allclose(curve(doubled), curve(digits(wide(np.sqrt(2) * PIXELS))), rtol=1e-6)


def test_a_column_in_tiny_units_is_still_seen():
    random = np.random.default_rng(0)
    X = random.standard_normal((2000, 3))
    y = X[:, 0] + 0.1 * random.standard_normal(2000)
    problem = rf.from_data(wide(X * [1e-6, 1, 1e7]), y, "squared", SIZES, 0.0, "regression")
    assert_allclose(curve(problem), 0.01 / (1 - 3 / SIZES), rtol=0.06)


def test_memory_is_a_few_times_the_data():
    X = np.random.default_rng(0).standard_normal((40_000, 100), np.float32)
    digits(loss="logistic")
    tracemalloc.start()
    digits(X, X[:, 0] + X[:, 1] ** 2 > 0, "logistic")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * X.nbytes


def test_simulation_fits_real_rows_and_tests_on_the_others():
    X, y, sizes = PIXELS / 16, 2.0 * ODD - 1, [50, 120]
    problem = digits(X, samples=sizes)
    runs = rf.simulate(problem, trials=2, seed=3)
    for trial in range(2):
        seed = np.random.SeedSequence(3, spawn_key=(trial,))
        order = np.random.default_rng(seed).permutation(len(y))
        for point, samples in enumerate(sizes):
            train, test = np.split(order, [samples])
            prediction = scikit_learn(X, y, "squared", train)[test]
            line = np.polyfit(problem.teacher.rows.field[test], prediction, 1)
            found = [x[point, trial] for x in (runs.test_error, runs.overlap, runs.intercept)]
            assert_allclose(found, [wrong(prediction, y[test]).mean(), *line], atol=1e-6)
    assert runs.to_pandas()["samples"].tolist() == [50, 50, 120, 120]

    values = rf.from_data(X, DIGIT, "squared", 120, 0.01, "regression")
    expected = squared(scikit_learn(X, DIGIT, "squared", train), DIGIT)[test].mean()
    assert_allclose(rf.simulate(values, trials=2, seed=3).test_error[1], expected, rtol=1e-6)


def test_tuning_tables_and_plots_count_rows():
    problem = digits(wide(PIXELS / 16)).replace(samples=[30, 70, 110, 5000, 50_000])
    best = rf.optimal_ridge(problem)
    grid = curve(problem.replace(ridge=np.geomspace(1e-6, 10, 15)[:, None]))
    assert np.all(best.prediction.test_error <= grid.min(0) + 1e-7)
    assert best.to_pandas()["samples"].tolist() == [30, 70, 110, 5000, 50_000]
    assert "samples=[30, 70" in repr(problem) and len(repr(problem)) < 400
    axes = rf.plot(best.prediction, ax=Figure().subplots())
    assert axes.lines[0].get_xdata().tolist() == [30, 70, 110, 5000, 50_000]


def changed(array, index, value):
    array = np.array(array, object if value is None or isinstance(value, str) else float)
    array[index] = value
    return array


FRAME = pd.DataFrame(PIXELS).add_prefix("p")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: digits(changed(PIXELS, (7, 3), np.nan)), "missing.* row 7 of column 3"),
        (lambda: digits(changed(PIXELS, (7, 3), None)), "column 3 .* index 7"),
        (lambda: digits(changed(PIXELS, (7, 3), "x").tolist()), "column 3 "),
        (lambda: digits(FRAME.assign(p9=changed(ODD, 4, np.inf))), "row 4 of column 'p9'"),
        (lambda: digits(FRAME.assign(city="Oslo")), "column 'city'"),
        (lambda: digits(PIXELS[:, 5]), r"shape \(rows, columns\)"),
        (lambda: digits([[1, 2], [3]]), "equal length"),
        (lambda: digits(0 * PIXELS), "column that varies"),
        (lambda: digits(y=changed(ODD, 11, 2)), "two classes.* row 11"),
        (lambda: digits(y=changed(ODD, 12, np.nan)), "missing.* row 12"),
        (lambda: digits(y=changed(np.where(ODD, "a", "b"), 13, None)), "missing.* row 13"),
        (lambda: digits(y=0 * ODD), "two classes"),
        (lambda: digits(y=np.arange(1797) < 3), "too few rows of class True"),
        (lambda: digits(y=ODD[1:]), "1797 rows of X.*1796"),
        (lambda: digits(PIXELS[:80], ODD[:80]), "too few rows.* has 80"),
        (lambda: digits(samples=0.5), "samples must be .* at least 1"),
        (lambda: digits().replace(samples=-1), "samples must be"),
        (lambda: rf.from_data(PIXELS, 0 * ODD, "lad", 50, 1, "regression"), "y must vary"),
        (lambda: rf.from_data(PIXELS, ODD, "hinge", 50, 1, "regression"), "loss"),
        (lambda: rf.simulate(digits(samples=1797)), "samples must leave"),
        (lambda: rf.simulate(digits(), dim=200), "dim must be left out"),
        (lambda: rf.simulate(digits(), formulation="gaussian"), "formulation"),
        (lambda: rf.bayes_error(digits()), "teacher must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
