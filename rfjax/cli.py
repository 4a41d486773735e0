"""The command line: `rfjax curve`, `rfjax tune` and `rfjax figure`."""

import dataclasses
import inspect
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import jax
import typer

import rfjax as rf
from rfjax.empirical.simulate import FORMULATIONS
from rfjax.model.activations import ACTIVATIONS
from rfjax.model.checks import as_count, as_name
from rfjax.model.losses import LOSSES
from rfjax.model.results import Result
from rfjax.report import figures, sweep, tables, tuning
from rfjax.report.curves import choose_x, count_curves
from rfjax.report.frame import new_figure
from rfjax.report.outputs import Outputs
from rfjax.report.plot import MOST_CURVES

if TYPE_CHECKING:
    import pandas as pd

_SWEEPS = (
    "A NUMS option takes a number, a list (1,2,4), a range (0.5:8:16 is start:stop:count) or a "
    "log range (1e-4:1:9:log). NAMES may be a list too. Several lists make a grid."
)

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _option(metavar: str, text: str, default: Any = None, *flags: str) -> Any:
    return typer.Option(default, *flags, metavar=metavar, help=text)


_SEED = _option("N", "Seed of the simulation.", 0)
_CSV = _option("FILE", "Save every field as CSV; - is the standard output.")
_PLOT = _option("FILE", "Save the plot here, as PNG, PDF, SVG, EPS or JPEG.")


class Options(NamedTuple):
    """What `curve` and `tune` share: the arguments of `Problem`, `simulate` and `plot`."""

    loss: str | None = _option(
        "NAMES", f"{', '.join(LOSSES)}, quantile. Default: logistic, or squared in regression."
    )
    activation: str | None = _option("NAMES", f"{', '.join(ACTIVATIONS)}. Default: relu.")
    features_per_dim: str | None = _option(
        "NUMS", f"k/n. Default: {sweep.WIDTHS}, or 2 beside another range."
    )
    samples_per_dim: str | None = _option(
        "NUMS", f"m/n. Default: 3, or {sweep.SAMPLES} if nothing else is swept."
    )
    ridge: str = _option("NUMS", "0 is the least-norm or max-margin limit.", "1e-5")
    fit_intercept: bool = _option("", "Fit an unpenalised intercept.", False, "--fit-intercept")
    task: str | None = _option(
        "NAME", "classification (default) or regression.", None, "--task", "--teacher"
    )
    link: str | None = _option("NAME", "sign (default), probit, logistic; or an activation.")
    signal: str | None = _option("NUMS", "Scale of the teacher's field. Default: 1.")
    offset: str | None = _option("NUMS", "Offset of the teacher's field. Default: 0.")
    flip: str | None = _option("NUMS", "Chance that a label is flipped. Default: 0.")
    noise: str | None = _option("NUMS", "Size of the noise on training labels. Default: 0.")
    readout: str | None = _option("NAME", "Activation on a regression's prediction.")
    features: str | None = _option("NAME", "random (default), isotropic or covariance.")
    ensemble: str | None = _option("NAME", "gaussian (default), orthogonal, or eigenvalues.")
    eigenvalues: str | None = _option("LIST", "Eigenvalues of a covariance, one for each group.")
    alignment: str | None = _option("LIST", "The teacher's share in each group. Default: equal.")
    threshold: str | None = _option("NUMS", "Threshold of the Huber loss. Default: 1.")
    level: str | None = _option("NUMS", "Level of the quantile loss. Default: 0.5.")
    simulate: bool = _option("", "Check the prediction by simulation.", True)
    dim: int = _option("N", "Input dimension to simulate at.", 200)
    trials: int = _option("N", "Fits at each point; 0 is no simulation.", 100)
    seed: int = _SEED
    formulation: str = _option("NAME", "Train on real features, or on gaussian ones.", "features")
    test_samples: int = _option("N", "Fresh inputs that measure a test error.", 2000)
    x: str | None = _option("NAME", "A swept option, or features_per_sample. Default: longest.")
    y: str = _option("NAME", "The field to print and plot.", "test_error")
    csv: Path | None = _CSV
    plot: Path | None = _PLOT
    no_plot: bool = _option("", "Save no plot.", False, "--no-plot")


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `Options` in place of a command's `**options`."""
    own = list(inspect.signature(command).parameters.values())[:-1]
    shared = inspect.signature(Options).parameters.values()
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return command


class _Job:
    """A sweep whose options have all been checked, so that nothing fails after a long run."""

    def __init__(self, options: Options, usual_plot: str) -> None:
        self.options, self.sweep = options, sweep.build(options._asdict())
        self.trials = as_count("--trials", options.trials, least=0) if options.simulate else 0
        for name, least in (("dim", 1), ("seed", 0), ("test_samples", 2)):
            as_count(sweep.flag(name), getattr(options, name), least)
        as_name("--formulation", options.formulation, FORMULATIONS)
        fields = [field.name for field in dataclasses.fields(Result)]
        self.y = as_name("--y", options.y, [f for f in fields if f not in ("problem", "status")])
        problems = [problem for _, problem in self.sweep.problems]
        self.x = choose_x(problems, options.x or self.sweep.x)

        if options.plot and options.no_plot:
            raise ValueError("--plot and --no-plot contradict each other; give one")
        count = max(count_curves(problem, self.x) for problem in problems)
        crowded = count > MOST_CURVES
        if options.plot and crowded:
            raise ValueError(f"--plot draws at most {MOST_CURVES} curves, but this has {count}")
        plot = None if options.no_plot or crowded else options.plot or Path(usual_plot)
        self.outputs = Outputs(options.csv, plot)

    def simulate(self, problem: rf.Problem) -> rf.Simulation | None:
        if not self.trials:
            return None
        o = self.options
        return rf.simulate(problem, o.dim, self.trials, o.seed, o.formulation, o.test_samples)

    def report(self, parts: list["pd.DataFrame"], extra: Sequence[str] = ()) -> None:
        import pandas as pd

        table = pd.concat(parts, ignore_index=True)
        inputs = [name for name in table if name in (*sweep.NAMES, *sweep.NUMBERS)]
        self.outputs.save_table(table, tables.show(table, [*inputs, *extra], self.y))


@app.command(epilog=_SWEEPS, short_help="Predict a learning curve, simulate it and plot both.")
@_with_options
def curve(**options: Any) -> None:
    """Predict a learning curve, check it by simulation, print a table and save curve.png."""
    job, parts = _Job(Options(**options), "curve.png"), []
    results: list[Result] = []
    for names, problem in job.sweep.problems:
        runs = job.simulate(problem)  # first, since it may refuse the size
        parts.append(tables.compare(rf.predict(problem), runs, **names))
        if job.outputs.plot:
            results += filter(None, [rf.predict(job.sweep.smooth(problem)), runs])
    job.report(parts)
    if job.outputs.plot:
        drawn = new_figure()
        rf.plot(*results, x=job.x, y=job.y, ax=drawn.subplots())
        job.outputs.save_figure(drawn)


@app.command(epilog=_SWEEPS, short_help="Find the best ridge, activation or loss.")
@_with_options
def tune(
    what: Annotated[str, typer.Argument(help="ridge, activation or loss.")] = "ridge",
    **options: Any,
) -> None:
    """Find the best ridge, activation or loss at each point of a curve, and save tune.png.

    The given one is shown beside it, and so is the Bayes error.
    """
    searches: dict[str, Callable[[rf.Problem], rf.Optimum]] = {
        "ridge": rf.optimal_ridge,
        "activation": rf.optimal_activation,
        "loss": rf.optimal_loss,
    }
    what = as_name("what to tune", what, searches)
    job, parts = _Job(Options(**options), "tune.png"), []
    names, first = job.sweep.problems[0]
    if what in names or what in first.varying() or (what == "loss" and first.loss.shape):
        raise ValueError(f"--{what} is being tuned, so give it one value, to compare the best with")
    if what == "activation" and not isinstance(first.features, rf.RandomFeatures):
        raise ValueError("tune activation applies only with --features random")
    optima: list[rf.Prediction] = []
    shown: list[tuple[Any, str | None]] = []
    for names, problem in job.sweep.problems:
        best, given = searches[what](problem), rf.predict(problem)
        runs = job.simulate(best.problem)
        extra = tuning.found(what, best.problem) | {f"untuned_{job.y}": getattr(given, job.y)}
        if job.y == "test_error" and (floor := tuning.floor(best.problem)) is not None:
            extra["bayes_error"] = floor
        table = tables.compare(best.prediction.unchecked(status=best.status), runs, **names)
        parts.append(tables.with_columns(table, extra, problem.shape))
        optima.append(best.prediction)
        shown += [(rf.predict(job.sweep.smooth(problem)), f"given {what}"), (best, f"best {what}")]
        shown += [(runs, None)] if runs else []
    job.report(parts, [name for name in extra if not name.startswith("loss_")])

    if job.outputs.plot:
        drawn = new_figure(panels := 1 if what == "ridge" else 2)
        axes = drawn.subplots(1, panels, squeeze=False)[0]
        results, labels = zip(*shown, strict=True)
        rf.plot(*results, x=job.x, y=job.y, ax=axes[0], labels=labels)
        for tuned in optima if "bayes_error" in extra else []:
            tuning.draw_floor(axes[0], tuned.problem, job.x)
        if panels > 1:
            tuning.draw_found(axes[1], what, optima[0], job.sweep.x)
        job.outputs.save_figure(drawn)


@app.command()
def figure(
    name: Annotated[str, typer.Argument(help="random-features-1 to -4, or one-bit-1 to -5.")],
    dim: int | None = _option("N", "Input dimension. Default: the paper's."),
    trials: int | None = _option("N", "Fits at each point; 0 is none. Default: the paper's."),
    points: int = _option("N", "Simulated points on each curve.", 10),
    seed: int = _SEED,
    csv: Path | None = _CSV,
    plot: Path | None = _PLOT,
) -> None:
    """Draw a figure of either paper, and save it as NAME.png."""
    name = as_name("the figure", name, figures.FIGURES)
    outputs = Outputs(csv, plot or Path(f"{name}.png"))
    drawn, table = figures.draw(name, dim, trials, points, seed)
    outputs.save_table(table, figures.summary(table))
    outputs.save_figure(drawn)


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Exact high-dimensional learning curves, checked by simulation. Try `rfjax curve`."""
    if version or not context.invoked_subcommand:
        print(f"rfjax {rf.__version__}" if version else context.get_help())
        raise typer.Exit


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. A mistake is one line on the standard error."""
    try:
        return app(arguments, prog_name="rfjax", standalone_mode=False) or 0
    except typer.TyperException as error:
        message, status = error.format_message(), 2
    except (ValueError, TypeError) as error:
        message, status = str(error), 2
    except (OSError, MemoryError, RuntimeError) as error:
        message, status = str(error) or type(error).__name__, 1
    print("rfjax: error:", *message.split(), file=sys.stderr)
    return status


def main() -> None:
    """The `rfjax` program."""
    # Python's own handler would wait for a running compilation or fit to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.formatwarning = lambda message, *_, **__: f"rfjax: warning: {message}\n"
    warnings.filterwarnings("ignore", message="Error .* persistent compilation cache")
    cache = os.path.join(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rfjax"
    )
    jax.config.update(
        "jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR", cache)
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    sys.exit(run())
