"""The one finite solver: fast attempts first, and surer ones for what they cannot certify."""

from threading import Event

import numpy as np

from rfjax.empirical.attempts import Attempts, Objective, Solution
from rfjax.empirical.design import Design, View
from rfjax.empirical.quadratic import solve_quadratic
from rfjax.empirical.ties import least_norm, settle_intercept
from rfjax.model.results import Status


def solve(
    design: Design, objective: Objective, ridges: np.ndarray, guess: Solution | None, stop: Event
) -> list[Solution]:
    """Solve a stack of fits at each row of `ridges`, which should fall from row to row.

    `guess` is a solution for the same labels at a nearby point.
    """
    attempts = Attempts(design, objective, stop)
    solutions, penalties = [attempts.blank() for _ in ridges], attempts.rows * ridges
    if attempts.quadratic_loss:
        solve_quadratic(attempts, solutions, penalties)
    for solution, penalty in zip(solutions, penalties, strict=True):
        if design.fit_intercept and objective.classifies:
            attempts.one_class(solution)
        if solution.unsolved.any():
            _solve_fast(attempts, solution, penalty, guess)
        if solution.unsolved.any():
            _solve_surely(attempts, solution, penalty)
        if design.fit_intercept and not attempts.smooth:
            # A perfect fit's slopes are the multipliers of another problem, or 0.
            lossy = solution.loss > attempts.shape.least
            settle_intercept(attempts, solution, penalty, lossy & (solution.status == Status.OK))
        guess = solution
    return solutions


def _solve_fast(
    attempts: Attempts, solution: Solution, penalty: np.ndarray, guess: Solution | None
) -> None:
    """Work with the features, or with their Gram matrix, whichever makes the steps cheaper."""
    design, rows, width, ridgeless = attempts.design, attempts.rows, attempts.width, penalty == 0
    attempts.ascend(solution, penalty)
    if (solution.unsolved & ~ridgeless).any():
        most = (0.65 if attempts.smooth else 0.5) * design.held_rows(rows)
        narrow = design.held_columns(width) <= most
        view = design.primal(rows, width) if narrow else design.dual(rows, width)
        attempts.descend(solution, view, penalty, ~ridgeless, guess)
    if ridgeless.any() and width + design.fit_intercept > rows:
        attempts.interpolate(solution, design.dual(rows, width), ridgeless)
    elif ridgeless.any():
        view = design.primal(rows, width)
        regular = attempts.has_full_rank(view, attempts.task.present)
        _take_limit(attempts, solution, view, ridgeless & regular)


def _solve_surely(attempts: Attempts, solution: Solution, penalty: np.ndarray) -> None:
    """Work in the basis of the singular vectors."""
    view = attempts.design.rotated(attempts.rows, attempts.width)
    penalised = (penalty > 0) & ~attempts.design.swamps_a_column(attempts.width, penalty)
    attempts.descend(solution, view, penalty, penalised)
    _take_limit(attempts, solution, view, penalty == 0)
    # A penalty at the level of rounding spoils the certificate, but cannot move the optimum.
    attempts.descend(solution, view, 0 * penalty, penalised, neglected=penalty)


def _take_limit(attempts: Attempts, solution: Solution, view: View, wanted: np.ndarray) -> None:
    """At ridge 0, fit every row perfectly if that is possible, and else drop the penalty."""
    attempts.interpolate(solution, view, wanted)
    wanted = wanted & solution.unsolved
    attempts.descend(solution, view, attempts.design.each(0.0), wanted)
    if not attempts.quadratic_loss:
        least_norm(attempts, solution, view, wanted & (solution.status == Status.OK))
