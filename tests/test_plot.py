"""`rf.plot`. Most results here hold made-up numbers, so that nothing compiles."""

import dataclasses
import subprocess
import sys

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex

import rfjax as rf

WIDTHS = np.linspace(0.5, 4, 8)
BASE = rf.Problem(rf.Classification(), rf.RandomFeatures("relu", WIDTHS), "squared", 3, 0.1)


@pytest.fixture(autouse=True)
def _close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def made_up(kind, problem, shape, values, **settings):
    values = np.random.default_rng(0).uniform(1, 2, shape) if values is None else values
    names = [f.name for f in dataclasses.fields(kind) if not f.metadata.get("static")]
    fields = dict.fromkeys(names, np.broadcast_to(values, shape))
    return kind(**fields | settings | {"problem": problem, "status": np.zeros(shape, int)})


def theory(problem=BASE, values=None):
    return made_up(rf.Prediction, problem, problem.shape, values)


def runs(problem=BASE, values=None, trials=5, **settings):
    return made_up(rf.Simulation, problem, (*problem.shape, trials), values, **settings)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def lines(ax):
    return [line for line in ax.lines if line.get_linestyle() != "None"]


def colours(artists):
    return [to_hex(artist.get_color()) for artist in artists]


def markers(ax):
    return [container.lines[0] for container in ax.containers]


def test_draws_the_prediction_and_the_mean_with_one_standard_error():
    problem = BASE.replace(features_per_dim=[3, 1, 2, 4, 5])
    predicted, simulated = rf.predict(problem), rf.simulate(problem, dim=10, trials=4)
    ax = rf.plot(predicted, simulated)
    order, errors = [1, 2, 0, 3, 4], simulated.test_error
    np.testing.assert_array_equal(lines(ax)[0].get_xdata(), [1, 2, 3, 4, 5])
    np.testing.assert_array_equal(lines(ax)[0].get_ydata(), np.asarray(predicted.test_error)[order])
    ends = np.array(ax.containers[0].lines[2][0].get_segments())[..., 1]
    np.testing.assert_allclose(ends.mean(1), errors.mean(1)[order])
    np.testing.assert_allclose(np.ptp(ends, axis=1) / 2, errors.std(1, ddof=1)[order] / 2)
    assert legend(ax) == ["theory", "simulation"]
    assert "features per dimension" in ax.get_xlabel()
    assert ax.get_ylabel() == "test error"


def test_other_axes_give_labelled_lines_and_simulations_take_their_colours():
    problem = BASE.replace(ridge=[[1e-3], [0.1], [1]])
    ax = rf.plot(runs(problem[[2, 0], ::2]), theory(problem))
    assert legend(ax) == ["ridge = 0.001", "ridge = 0.1", "ridge = 1", "simulation"]
    assert len(set(colours(lines(ax)))) == 3
    assert colours(markers(ax)) == colours(lines(ax))[::2]


def test_x_may_be_any_axis():
    result = theory(BASE.replace(ridge=[[1e-3], [0.1], [1]])[:, :2])
    ax = rf.plot(result, x="Ridge", y="objective")
    assert legend(ax) == ["$k/n$ = 0.5", "$k/n$ = 1"]
    np.testing.assert_array_equal(lines(ax)[1].get_ydata(), result.objective[:, 1])


def test_features_per_sample():
    samples = np.array([[3.0], [7.0]])
    problem = BASE.replace(features_per_dim=WIDTHS * samples, samples_per_dim=samples)
    ax = rf.plot(theory(problem), runs(problem[:, ::3]), x="features_per_sample")
    assert legend(ax) == ["$m/n$ = 3", "$m/n$ = 7", "simulation"]
    np.testing.assert_allclose(lines(ax)[1].get_xdata(), WIDTHS)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"loss": "lad"}, ["squared loss", "LAD loss"]),
        ({"activation": "tanh"}, ["ReLU activation", "tanh activation"]),
        ({"activation": jnp.sin}, ["ReLU activation", "sin activation"]),
        ({"ensemble": "orthogonal"}, ["Gaussian ensemble", "orthogonal ensemble"]),
        ({"fit_intercept": True}, ["no intercept", "with intercept"]),
        ({"flip": 0.1}, ["flip = 0", "flip = 0.1"]),
        ({"ridge": 0.10001}, ["ridge = 0.1", "ridge = 0.10001"]),
        ({"ridge": 1 / WIDTHS}, ["ridge = 0.1", "varying ridge"]),
        ({}, ["curve 1", "curve 2"]),
    ],
)
def test_labels_say_only_what_differs(change, expected):
    assert legend(rf.plot(theory(), theory(BASE.replace(**change)))) == expected


def test_spectra_are_told_apart():
    features = rf.Covariance([[[1, 2]], [[1, 9]]], [0.5, 0.5])
    problem = BASE.replace(features=features, samples_per_dim=WIDTHS)
    ax = rf.plot(theory(problem), runs(problem[1]))
    assert legend(ax) == ["eigenvalues 1", "eigenvalues 2", "simulation"]
    assert colours(markers(ax)) == colours(lines(ax))[1:]


def test_formulations_share_a_colour_but_not_a_marker():
    ax = rf.plot(theory(), runs(), runs(formulation="gaussian"))
    assert legend(ax)[1:] == [f"simulation, {x} formulation" for x in ("features", "Gaussian")]
    assert len(set(colours(lines(ax) + markers(ax)))) == 1
    assert len({marker.get_marker() for marker in markers(ax)}) == 2


def test_a_simulation_of_another_problem_has_its_own_colour():
    ax = rf.plot(theory(), runs(BASE.replace(ridge=1)))
    assert legend(ax) == ["ridge = 0.1", "ridge = 1, simulation"]
    assert colours(lines(ax)) != colours(markers(ax))


def test_a_search_is_plotted_against_its_size_and_matched_on_a_coarser_grid():
    def tuned(widths, scale=1.0):
        return BASE.replace(features_per_dim=widths, ridge=scale / np.asarray(widths))

    best = rf.Optimum(theory(tuned(WIDTHS)), np.zeros(8, int))
    ax = rf.plot(theory(), theory(tuned(WIDTHS, 10)), best, runs(tuned([0.8, 2.2, 3.3])))
    assert legend(ax) == ["ridge = 0.1", "varying ridge", "tuned ridge", "simulation"]
    assert colours(markers(ax)) == colours(lines(ax))[2:]
    assert "features per dimension" in rf.plot(best).get_xlabel()


def test_later_calls_match_and_relabel_but_keep_the_callers_labels():
    ax = rf.plot(theory())
    ax.plot(WIDTHS, WIDTHS, label="mine")
    assert rf.plot(theory(BASE.replace(loss="hinge")), ax=ax) is ax
    rf.plot(runs(), ax=ax)
    assert legend(ax) == ["squared loss", "mine", "hinge loss", "simulation"]
    assert colours(markers(ax)) == colours(lines(ax))[:1]
    lines(ax)[0].set_label("renamed")
    assert legend(rf.plot(theory(BASE.replace(loss="lad")), ax=ax))[0] == "renamed"


def test_given_labels_and_several_fields():
    ax = rf.plot([theory(), runs()], labels=["mine", "n = 200"])
    assert legend(ax) == ["mine", "n = 200"]
    ax = rf.plot(theory(), y=["test_error", "train_error"])
    assert legend(ax) == ["test error", "training error"]


def test_a_result_without_the_input_is_a_baseline():
    ax = rf.plot(theory(), theory(BASE.replace(features=rf.Isotropic()), 1.25))
    assert legend(ax) == ["random features", "isotropic features"]
    assert list(lines(ax)[1].get_ydata()) == [1.25, 1.25]


def test_many_lines_get_a_colour_bar():
    problem = BASE.replace(ridge=np.geomspace(1e-4, 1, 20)[:, None])
    ax = rf.plot(theory(problem))
    bar = ax.figure.axes[1]
    assert (bar.get_ylabel(), bar.get_yscale()) == ("ridge", "log")
    assert len(set(colours(lines(ax)))) == 20
    assert legend(ax) == ["theory"]
    rf.plot(runs(problem[7]), theory(BASE.replace(ridge=1 / WIDTHS)), ax=ax)
    assert sorted(legend(ax)) == ["simulation", "theory", "varying ridge"]
    assert colours(markers(ax)) == colours(lines(ax))[7:8]
    assert len(ax.figure.axes) == 2
    ax = rf.plot(theory(BASE.replace(ridge=np.append(0, problem.ridge)[:, None])))
    assert len(set(colours(lines(ax)))) == 21


def test_real_data_has_its_rows_on_the_axis():
    X = np.random.default_rng(0).normal(size=(200, 3))
    problem = rf.from_data(X, X.sum(1) + X[:, 0] ** 2, "squared", [20, 40], 0.1, "regression")
    ax = rf.plot(theory(problem), runs(problem))
    assert (ax.get_xlabel(), legend(ax)) == ("training samples", ["theory", "simulation"])
    np.testing.assert_allclose(lines(ax)[0].get_xdata(), [20, 40])


@pytest.mark.parametrize(
    ("ridge", "scale"),
    [
        (np.linspace(0.01, 6, 30), "linear"),
        (np.geomspace(1e-4, 1, 30), "log"),
        ([50, 100, 200, 400, 800], "log"),
        ([1, 2, 4], "linear"),
        ([0, 1e-4, 1e-2, 1], "symlog"),
    ],
)
def test_the_x_scale_follows_the_spacing(ridge, scale):
    assert rf.plot(theory(BASE[0].replace(ridge=ridge))).get_xscale() == scale


@pytest.mark.parametrize(
    ("values", "scale"),
    [([1, 1, 2, 90, 2, 1, 1, 1], "log"), ([1, 2] * 4, "linear"), ([9, 1] + [0] * 6, "linear")],
)
def test_a_peak_makes_the_y_scale_logarithmic(values, scale):
    assert rf.plot(theory(values=np.array(values, float))).get_yscale() == scale


def test_infinite_and_failed_points():
    values = np.array([1, 2, np.nan, 3, np.nan, 2, np.inf, np.inf])
    ax = rf.plot(theory(values=values), runs(values=values[:, None]))
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.collections[0].get_offsets()[:, 0], WIDTHS[-2:])
    assert legend(ax).count("infinite") == 1
    assert list(np.flatnonzero(lines(ax)[0].get_markevery())) == [3, 5]
    assert ax.get_xlim()[1] > WIDTHS[-1]
    assert ax.get_ylim()[1] < 4
    rf.plot(theory(values=np.nan), runs(values=np.inf)).figure.canvas.draw()


def test_means_and_single_trials_have_no_bars():
    for result in (runs().mean(), runs(trials=1)):
        (container,) = rf.plot(result).containers
        assert not container.has_yerr
        np.testing.assert_array_equal(container.lines[0].get_ydata(), result.test_error.ravel())


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((), {}, TypeError, "at least one result"),
        ((BASE,), {}, TypeError, "must come from predict"),
        ((theory(),), {"y": "test_eror"}, ValueError, "Did you mean 'test_error'"),
        ((runs(),), {"y": "residual"}, ValueError, "y must be one of"),
        ((theory(),), {"x": "width"}, ValueError, "x must be one of .*'features_per_sample'"),
        ((theory(),), {"x": "ridge"}, ValueError, r"varies \(features_per_dim\)"),
        ((theory(),), {"ax": [1]}, TypeError, "ax must be"),
        ((theory(),), {"labels": ["a", "b"]}, ValueError, "labels must have one entry"),
        ((theory(BASE[0]),), {}, ValueError, "nothing varies"),
        ((theory(BASE[:0]),), {}, ValueError, "at least one point"),
        ((theory(BASE.replace(ridge=np.arange(600)[:, None])),), {}, ValueError, "at most 500"),
    ],
)
def test_bad_arguments_are_named_and_open_no_figure(arguments, options, error, message):
    with pytest.raises(error, match=message):
        rf.plot(*arguments, **options)
    assert not plt.get_fignums()


def test_importing_rfjax_loads_nothing_for_plots_or_commands():
    code = "import sys, rfjax; print({'matplotlib', 'pandas', 'typer'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
