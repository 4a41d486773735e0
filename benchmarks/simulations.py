"""Simulated figures and single fits, against scikit-learn, SciPy and Clarabel."""

import jax

from benchmarks.figures import figure_row, figures, scaling_row
from benchmarks.fits import FITS, batched_row, fit_row
from rfjax.numerics.batching import cores


def rows(quick: bool) -> list[dict]:
    """Our time and the best peer's, for each simulated figure and each single fit."""
    trials, chosen = 2 * cores(), figures(quick)
    table = [figure_row(figure, trials) for figure in chosen] + [scaling_row(chosen[0], trials)]
    table += [fit_row(*case) for case in FITS if not (quick and case[1] * case[2] > 1e6)]
    if jax.default_backend() == "gpu":
        table.append(batched_row())
    return table
