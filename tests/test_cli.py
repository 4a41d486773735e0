"""The command line, and the papers' figures."""

import io
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import rfjax as rf
from rfjax import cli
from rfjax.model.piecewise import Piecewise
from rfjax.report import figures
from rfjax.report.sweep import build, parse_numbers


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def rfjax(capsys):
    def run(command):
        status = cli.run(command.split())
        return status, *capsys.readouterr()

    return run


def table_of(rfjax, command):
    status, out, err = rfjax(f"{command} --csv -")
    assert status == 0, err
    return pd.read_csv(io.StringIO(out))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("2", [2]),
        ("4, 1,2", [4, 1, 2]),
        ("[1,2]", [1, 2]),
        ("0.1:0.5:5", [0.1, 0.2, 0.3, 0.4, 0.5]),
        ("1:20", range(1, 21)),
        ("0,1e-4:1:3:LOG", [0, 1e-4, 1e-2, 1]),
    ],
)
def test_numbers(text, values):
    assert list(parse_numbers("ridge", text)) == list(values)


@pytest.mark.parametrize(
    ("options", "x", "shape"),
    [
        ({}, "features_per_dim", (19,)),
        ({"ridge": "0.1,1"}, "features_per_dim", (2, 19)),
        ({"ridge": "0.1:1:5"}, "ridge", (5,)),
        ({"features_per_dim": "2"}, "samples_per_dim", (16,)),
        ({"features": "isotropic", "flip": "0,0.1"}, "samples_per_dim", (2, 16)),
        ({"features_per_dim": "1:2:4", "ridge": "1:2:3", "x": "ridge"}, "ridge", (4, 3)),
        ({"features_per_dim": "2", "samples_per_dim": "3"}, "features_per_dim", ()),
    ],
)
def test_what_is_swept(options, x, shape):
    sweep = build({"ridge": "1"} | options)
    assert (sweep.x, sweep.problems[0][1].shape) == (x, shape)


def test_options_reach_the_problem():
    def problem(**options):
        shared = {"samples_per_dim": "5", "ridge": "0.5", "fit_intercept": True}
        return repr(build(options | shared).problems[0][1])

    teacher, features = rf.Regression("relu", noise=0.1), rf.Covariance([4, 1], [0.5, 0.5])
    assert repr(rf.Problem(teacher, features, rf.losses.Quantile(0.3), 5, 0.5, True)) == problem(
        link="relu", noise="0.1", loss="quantile", level="0.3", eigenvalues="4,1"
    )
    teacher, features = rf.Classification("probit", 2, -1), rf.RandomFeatures("relu", 2, [1, 3])
    assert repr(rf.Problem(teacher, features, "logistic", 5, 0.5, True)) == problem(
        link="Probit", signal="2", offset="-1", features_per_dim="2", ensemble="1,3"
    )


def test_plain_curve_is_a_double_descent(rfjax, tmp_path):
    steps = np.sign(np.diff(table_of(rfjax, "curve --no-simulate").test_error))
    assert list(steps[np.flatnonzero(np.diff(steps, prepend=0))]) == [-1, 1, -1]
    assert imread(tmp_path / "curve.png").shape[:2] == (600, 900)


def test_curve_prints_and_saves_what_the_library_gives(rfjax, tmp_path):
    options = "--loss squared --features-per-dim 1:5:5 --ridge 0.1 --flip 0.1 --seed 3"
    status, out, _ = rfjax(f"curve {options} --dim 10 --trials 4 --csv a.csv --plot a.pdf")
    features = rf.RandomFeatures("relu", [1, 2, 3, 4, 5])
    problem = rf.Problem(rf.Classification(flip=0.1), features, "squared", 3, 0.1)
    table, runs = pd.read_csv("a.csv"), rf.simulate(problem, dim=10, trials=4, seed=3)
    assert status == 0
    np.testing.assert_allclose(table.objective, rf.predict(problem).objective)
    np.testing.assert_allclose(table.simulated_objective, runs.objective.mean(1))
    np.testing.assert_allclose(table.simulated_objective_sem, runs.objective.std(1, ddof=1) / 2)
    printed = pd.read_csv(io.StringIO(out), sep=r"\s+")
    np.testing.assert_allclose(printed.simulated, runs.test_error.mean(1), rtol=1e-4)
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_a_sweep_has_a_row_for_each_combination(rfjax, tmp_path):
    options = "--loss squared,lad --ridge 1e-2:1:3:log --features-per-dim 1:2:2"
    table = table_of(rfjax, f"curve {options} --trials 0 --no-plot")
    assert len(table.drop_duplicates(["loss", "ridge", "features_per_dim"])) == len(table) == 12
    (row,) = table.query("loss == 'lad' and ridge == 0.1 and features_per_dim == 2").itertuples()
    problem = rf.Problem(rf.Classification(), rf.RandomFeatures("relu", [2] * 5), "lad", 3, 0.1)
    assert row.test_error == pytest.approx(float(rf.predict(problem).test_error[0]))
    assert not list(tmp_path.iterdir())


def test_a_loss_without_the_swept_parameter_is_one_row(rfjax, tmp_path):
    table = table_of(rfjax, "curve --loss squared,quantile --level 0.1:0.9:5 --trials 0")
    assert list(table.loss) == ["squared"] + ["quantile"] * 5
    assert (tmp_path / "curve.png").exists()


def test_the_tuned_ridge_of_linear_regression_reaches_the_bayes_error(rfjax, tmp_path):
    table = table_of(rfjax, "tune --task regression --features isotropic --noise 0.5 --trials 0")
    np.testing.assert_allclose(table.ridge, 0.25 / table.samples_per_dim, rtol=1e-3)
    np.testing.assert_allclose(table.test_error, table.bayes_error, rtol=1e-6)
    assert (table.untuned_test_error > table.test_error).all()
    assert (tmp_path / "tune.png").exists()


def test_the_tuned_activation_has_its_own_bayes_error(rfjax):
    table = table_of(rfjax, "tune activation --loss squared --ridge 1 --trials 0")
    np.testing.assert_allclose(table.mu1**2 + table.mu_star**2, 1)
    assert (table.bayes_error <= table.test_error).all()
    assert (table.test_error < table.untuned_test_error).all()


def test_the_tuned_loss_can_be_rebuilt_from_the_csv(rfjax, monkeypatch):
    # The search has tests of its own, and takes long to compile. Any loss of its kind will do.
    loss = Piecewise([0.0, 1.0], [-1.0, 0.0], [0.0, 0.5])

    def search(problem):
        prediction = rf.predict(problem.replace(loss=loss))
        return rf.Optimum(prediction, prediction.status)

    monkeypatch.setattr(rf, "optimal_loss", search)
    table = table_of(rfjax, "tune loss --loss hinge --ridge 0.1 --trials 0")
    columns = [table.filter(like=f"loss_{name}").iloc[0] for name in ("points", "slopes", "tails")]
    assert repr(Piecewise(*columns)) == repr(loss)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("curv", "No such command 'curv'"),
        ("curve --rige 1", "--ridge"),
        ("curve --ridge -1", "ridge must be finite and at least 0, got -1"),
        ("curve --ridge nan", "--ridge must be finite"),
        ("curve --ridge small", "--ridge must be a number"),
        ("curve --ridge 1:2:3:4", "--ridge must be a number"),
        ("curve --ridge 1:log", "--ridge must be a number"),
        ("curve --ridge 0.1:1:0.1", "count must be a whole number"),
        ("curve --ridge 0:1:1e12", "count must be a whole number"),
        ("curve --ridge 0:1:5:log", "above 0"),
        ("curve --ridge 1:2:5000 --flip 0:0.1:5000", "at most 10,000,000 points"),
        ("curve --ridge 1:2:600 --flip 0:0.1:600 --plot a.png", "at most 500 curves"),
        ("curve --flip 0.7", "flip must be between 0 and 0.5"),
        ("curve --loss hing", "Did you mean 'hinge'?"),
        ("curve --loss hinge --task regression", "for classification only"),
        ("curve --task regression --flip 0.1", "--flip applies only with --task classification"),
        ("curve --features isotropic --activation tanh", "--activation applies only with"),
        ("curve --features covariance", "needs --eigenvalues"),
        ("curve --threshold 2", "--threshold applies only with --loss huber"),
        ("curve --dim 0", "--dim must be a whole number of at least 1"),
        ("curve --dim many", "--dim"),
        ("curve --dim 10000000", "GiB"),
        ("curve --trials -1", "--trials must be"),
        ("curve --formulation real", "--formulation must be one of"),
        ("curve --x ridge", "x must be an input that varies"),
        ("curve --y error", "--y must be one of"),
        ("curve --csv missing/a.csv", "--csv cannot write to missing/a.csv"),
        ("curve --csv .", "--csv cannot write to ."),
        ("curve --plot a.doc", "--plot must end in"),
        ("curve --plot a.png --csv a.png", "different files"),
        ("curve --plot a.png --no-plot", "contradict"),
        ("tune width", "must be one of 'ridge', 'activation', 'loss'"),
        ("tune --ridge 0.1,1", "--ridge is being tuned"),
        ("tune activation --features isotropic", "only with --features random"),
        ("tune loss --loss huber --threshold 1,2", "--loss is being tuned"),
        ("figure", "Missing argument"),
        ("figure one-bit-6", "'one-bit-5'"),
        ("figure one-bit-3 --points 1", "points must be"),
        ("figure one-bit-3 --plot missing/a.png", "--plot cannot write"),
    ],
)
def test_a_mistake_is_one_line_before_any_solve(rfjax, command, message, tmp_path, monkeypatch):
    for module in (rf, figures):
        monkeypatch.setattr(module, "predict", lambda problem: pytest.fail("the run began"))
    status, out, err = rfjax(command)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_trying_a_path_keeps_the_file(rfjax, tmp_path):
    (tmp_path / "a.csv").write_text("precious")
    assert rfjax("curve --csv a.csv --plot missing/a.png")[0] == 2
    assert (tmp_path / "a.csv").read_text() == "precious"


def test_help_and_version(rfjax):
    assert rfjax("--version")[:2] == (0, f"rfjax {rf.__version__}\n")
    assert all(command in rfjax("")[1] for command in ("curve", "figure", "tune"))
    assert "--samples-per-dim" in rfjax("tune --help")[1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_ends_the_program_without_a_traceback():
    # The child reports when its command has begun, so that no clock is needed.
    announce = (
        "import rfjax as rf; s = rf.simulate; rf.simulate = lambda *a: print(flush=True) or s(*a)"
    )
    command = [sys.executable, "-c", f"{announce}; from rfjax.cli import main; main()", "curve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert b"Traceback" not in child.communicate()[1]
        assert child.returncode == -signal.SIGINT


def test_a_simulated_figure_follows_the_papers_closed_form(rfjax, tmp_path):
    table = table_of(rfjax, "figure one-bit-4 --dim 10 --trials 4 --points 7")
    squared = table.query("loss == 'squared'")
    overlap = 0.8 * np.sqrt(2 / np.pi)  # Remark 7
    norm = np.sqrt((1 - overlap**2) / (squared.samples_per_dim - 1))
    np.testing.assert_allclose(squared.correlation, overlap / np.hypot(overlap, norm), rtol=1e-6)
    assert table.query("loss == 'hinge'").samples_per_dim.min() > 2.99
    assert table.query("samples_per_dim == 12").simulated_correlation.between(0.8, 1).all()
    assert figures.summary(table).count("\n") == 4
    assert (tmp_path / "one-bit-4.png").exists()


def test_a_random_features_figure_simulates_both_formulations():
    figure, table = figures.draw("random-features-3", dim=10, trials=4, points=5)
    assert [len(ax.containers) for ax in figure.axes] == [2] * 4
    assert list(table.groupby(["panel", "formulation"]).size()) == [5] * 4
    assert table.simulated_objective.nunique() == 20


@pytest.mark.parametrize(
    "name", sorted(figures.FIGURES.keys() - {"one-bit-4", "random-features-3"})
)
def test_every_other_figure_has_its_theory(name):
    figure, table = figures.draw(name, trials=0)
    for ax in figure.axes:
        assert ax.get_ylabel()
        assert np.isfinite(ax.lines[0].get_ydata()).all()
    assert figures.summary(table)
