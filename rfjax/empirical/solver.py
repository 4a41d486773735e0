"""The one finite solver: choose a form and a method, take the limit at ridge 0, and certify."""

from functools import cached_property
from threading import Event
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from rfjax.empirical.design import Design, View
from rfjax.empirical.devices import per_trial
from rfjax.empirical.forms import Method, Primal
from rfjax.empirical.newton import minimise
from rfjax.empirical.steps import Constraint, Task, score
from rfjax.model.kernels import Kernel
from rfjax.model.results import Status
from rfjax.numerics.arrays import Array

SMOOTH_GAP, KINKED_GAP = 1e-8, 1e-6


class Objective(NamedTuple):
    """A stack of fits on the first `width` columns of a design. Arrays have the trials first."""

    kernel: Kernel
    labels: np.ndarray
    classifies: bool
    ridge: np.ndarray
    width: int


class Solution(NamedTuple):
    """A stack of solved fits. With `UNBOUNDED`, weights and predictions are the direction's."""

    weights: np.ndarray
    intercept: np.ndarray
    prediction: np.ndarray
    slope: np.ndarray
    loss: np.ndarray
    gap: np.ndarray
    status: np.ndarray


class _Shape(NamedTuple):
    """What the solver needs to know of a loss."""

    low: Array
    high: Array
    least: Array
    steepness: Array


@per_trial
def _survey(task: Task) -> _Shape:
    low, high = task.kernel.minimisers()
    least = task.kernel.value(jnp.clip(jnp.clip(0.0, low, high), -1e100, 1e100))
    slopes = jnp.where(task.present, task.kernel.slope(-task.shift), 0.0)
    return _Shape(low, high, least, jnp.abs(slopes).sum() / task.present.sum())


_score = per_trial(score)
_has_full_rank = per_trial(Primal.has_full_rank)


def solve(design: Design, objective: Objective, guess: Solution | None, stop: Event) -> Solution:
    """Solve a stack of fits. `guess` is the solution for the same labels at a nearby point."""
    return _Solver(design, objective, stop).run(guess)


class _Solver:
    def __init__(self, design: Design, objective: Objective, stop: Event) -> None:
        self.design, self.objective, self.stop = design, objective, stop
        (stack, self.rows), self.width = objective.labels.shape, objective.width
        self.smooth = bool(np.all(objective.kernel.is_smooth()))
        self.quadratic = bool(np.all(objective.kernel.is_quadratic()))
        held, ones = design.held_rows(self.rows), np.ones(stack)
        scale, shift = np.zeros((2, stack, held))
        self.level = np.zeros(stack)
        if objective.classifies:
            scale[:, : self.rows], reach = objective.labels, ones
        else:
            self.level = objective.labels.mean(1) if design.fit_intercept else self.level
            scale[:, : self.rows], shift[:, : self.rows] = 1, objective.labels - self.level[:, None]
            reach = np.sqrt(np.vecdot(shift, shift) / self.rows)
        self.task = Task(
            objective.kernel,
            scale,
            shift,
            present=np.repeat([np.arange(held) < self.rows], stack, 0),
            reach=np.where(reach > 0, reach, 1.0),
            penalty=self.rows * objective.ridge,
            has_intercept=ones * design.fit_intercept,
            smoothing=0 * ones,
            accuracy=ones * (1e-7 if self.quadratic else ACC[0]),
            tolerance=ones * (SMOOTH_GAP if self.smooth else KINKED_GAP),
        )
        shapes = (design.columns,), (), (held,), (held,), (), ()
        failed = [np.full((stack, *shape), np.nan) for shape in shapes]
        self.solution = Solution(*failed, np.full(stack, Status.NOT_CONVERGED, np.int32))

    @cached_property
    def shape(self) -> _Shape:
        return _Shape(*map(np.asarray, _survey(self.task)))

    @property
    def unsolved(self) -> np.ndarray:
        return self.solution.status == Status.NOT_CONVERGED

    def run(self, guess: Solution | None) -> Solution:
        design, rows, width = self.design, self.rows, self.width
        ridgeless = self.objective.ridge == 0
        if design.fit_intercept and self.objective.classifies:
            # With one class the intercept alone can run away, whatever the ridge.
            alike = np.abs(np.sign(self.task.scale).sum(1)) == rows
            if alike.any():
                ridgeless = ridgeless | (alike & (self.shape.low == np.inf))

        if not ridgeless.all():
            narrow = design.held_columns(width) <= 0.55 * design.held_rows(rows)
            view = design.primal(rows, width) if narrow else design.dual(rows, width)
            self._minimise(view, ~ridgeless, guess)
            self._minimise(view, self.unsolved & ~ridgeless & self.smooth, careful=True)
        if ridgeless.any():
            if width + design.fit_intercept > rows:
                self._interpolate(design.dual(rows, width), ridgeless)
            else:
                view = design.primal(rows, width)
                regular = _has_full_rank(view.form, self.task.present, self.task.has_intercept)
                self._take_limit(view, ridgeless & np.asarray(regular))
        if self.unsolved.any():
            view = design.rotated(rows, width)
            self._minimise(view, self.unsolved & ~ridgeless, careful=True)
            self._take_limit(view, self.unsolved & ridgeless)
        return self.solution

    def _minimise(
        self, view: View, wanted: np.ndarray, guess: Solution | None = None, careful: bool = False
    ) -> None:
        """Minimise the loss itself. A `careful` solve takes even a smooth one by its envelope."""
        if not wanted.any():
            return
        task, direct = self.task, self.smooth and not careful
        if not direct:
            step = (
                V0[0] * task.reach / np.where(self.shape.steepness > 0, self.shape.steepness, 1.0)
            )
            with np.errstate(divide="ignore"):
                natural = V0[1] * self.design.row_energy(self.width) / task.penalty
            step = np.where(task.penalty > 0, np.clip(natural, step, 1e14 * step), step)
            task = task._replace(smoothing=step)
        method = Method.DOUBLE_CHOLESKY
        if (
            direct
            and task.penalty.all()
            and view.form[0].shape[-1] >= (1500 if self.quadratic else 200)
        ):
            method = Method.CONJUGATE_GRADIENTS
        start = None
        if guess is not None and not self.quadratic and np.all(guess.status == Status.OK):
            start = guess.prediction - self.level[:, None], guess.slope
        self._attempt(view, task, wanted, start, direct, method, 50 if direct else 1000)

    def _take_limit(self, view: View, wanted: np.ndarray) -> None:
        """At ridge 0, fit every row perfectly if that is possible, and else drop the penalty."""
        self._interpolate(view, wanted)
        self._minimise(view, wanted & self.unsolved & self.infeasible)
        self._minimise(view, wanted & self.unsolved & self.infeasible, careful=True)

    def _interpolate(self, view: View, wanted: np.ndarray) -> None:
        """The least-norm weights that put every row at a minimum of the loss, or at margin 1."""
        self.infeasible = np.zeros_like(wanted)
        if not wanted.any():
            return
        low, high, least, _ = self.shape
        constraint = Constraint(
            np.where(low == np.inf, 1.0, low), np.where(high == -np.inf, -1.0, high)
        )
        task = self.task._replace(
            kernel=constraint,
            penalty=np.where(constraint.low == constraint.high, 1e-6, 1e-2)
            * self.design.row_energy(self.width),
            smoothing=np.ones(len(wanted)),
        )
        steps = 1000 if isinstance(view.form, Primal) else 100
        solved = self._attempt(view, task, wanted, None, False, Method.DOUBLE_CHOLESKY, steps)
        self.solution.loss[solved] = least[solved]
        self.solution.status[solved & ((low == np.inf) | (high == -np.inf))] = Status.UNBOUNDED

    def _attempt(
        self,
        view: View,
        task: Task,
        wanted: np.ndarray,
        guess: tuple[Array, Array] | None,
        direct: bool,
        method: Method,
        steps: int,
    ) -> np.ndarray:
        """Run Newton's method, and keep the fits that it certifies. Returns which they are."""
        progress, rows = minimise(
            view.form,
            task,
            wanted,
            guess,
            smooth=direct,
            method=method,
            steps=steps,
            stop=self.stop,
        )
        coefficients, prediction = view.recover(np.asarray(progress.coefficients))
        weights, gap, loss = (
            coefficients[:, :-1],
            np.asarray(progress.gap),
            np.asarray(rows.score.loss),
        )
        if prediction is None:
            prediction = rows.prediction
        else:  # the certificate must hold for the features themselves, not only for their form
            believed = loss + task.penalty * np.asarray(progress.squared_norm) / 2
            loss, _, infeasibility = map(
                np.asarray, _score(task, prediction, rows.point, rows.slope)
            )
            with np.errstate(all="ignore"):
                found = loss + task.penalty * np.vecdot(weights, weights) / 2
                gap = np.maximum(
                    gap + np.abs(found - believed) / (np.abs(found) + 1e-300), infeasibility
                )
        if isinstance(task.kernel, Constraint):
            self.infeasible = np.asarray(progress.infeasible)
        solved = wanted & (gap <= task.tolerance)
        intercept = coefficients[:, -1] + self.level - np.vecdot(weights, self.design.mean)
        prediction = np.asarray(prediction) + self.level[:, None]
        values = (
            weights,
            intercept,
            prediction,
            rows.slope,
            loss / self.rows,
            gap,
            np.zeros(len(gap)),
        )
        for kept, value in zip(self.solution, values, strict=True):
            kept[solved] = np.asarray(value)[solved]
        return solved


ACC = [0.03]
V0 = [3.0, 0.01]
