"""Attempts at a stack of fits. Each stores, in a `Solution`, the fits that it can certify."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from threading import Event
from typing import NamedTuple

import numpy as np

from rfjax.empirical.certificate import KINKED_GAP, SMOOTH_GAP, Totals
from rfjax.empirical.coordinates import coordinate_ascent
from rfjax.empirical.design import Design, View
from rfjax.empirical.devices import per_trial
from rfjax.empirical.forms import Dual, Primal, has_full_rank
from rfjax.empirical.iteration import Goal, State
from rfjax.empirical.linear import Method
from rfjax.empirical.newton import Plan, last_change, minimise
from rfjax.empirical.steps import Constraint, Task
from rfjax.empirical.survey import Shape, centre_and_size, survey
from rfjax.empirical.wedge import Wedge, active_set, interior_point
from rfjax.model.kernels import Kernel
from rfjax.model.results import Status
from rfjax.numerics.arrays import on_cpu

# Up to this many rows, or columns, a Newton system is simply factorised.
_FEW_ROWS, _FEW_COLUMNS = 256, 64
# The most steps of an attempt that a surer one follows, and of any other.
_FEW_STEPS, _MOST_STEPS = 60, 1000


class Objective(NamedTuple):
    """A stack of fits on the first `width` columns of a design. Arrays have the trials first."""

    kernel: Kernel
    labels: np.ndarray
    classifies: bool
    width: int


class Solution(NamedTuple):
    """A stack of fits, NaN until solved. With `UNBOUNDED`, the weights are a direction."""

    weights: np.ndarray
    intercept: np.ndarray
    prediction: np.ndarray
    slope: np.ndarray
    loss: np.ndarray
    gap: np.ndarray
    status: np.ndarray

    @property
    def unsolved(self) -> np.ndarray:
        return self.status == Status.NOT_CONVERGED.value


_predict, _totals = per_trial(Primal.predict), per_trial(Task.totals)


class Attempts:
    """The ways to solve one objective. Each leaves alone what is solved, or not `wanted`."""

    def __init__(self, design: Design, objective: Objective, stop: Event) -> None:
        self.design, self.stop = design, stop
        (stack, self.rows), self.width = objective.labels.shape, objective.width
        self.smooth = bool(objective.kernel.is_smooth().all())
        self.quadratic_loss = bool(objective.kernel.is_quadratic().all())
        self.tolerance = SMOOTH_GAP if self.smooth else KINKED_GAP
        held = design.held_rows(self.rows)
        scale, shift = np.zeros((2, stack, held))
        self.level, reach = np.zeros(stack), np.ones(stack)
        if objective.classifies:
            scale[:, : self.rows] = objective.labels
        else:
            self.level, reach = centre_and_size(objective.labels, design.fit_intercept)
            scale[:, : self.rows], shift[:, : self.rows] = 1, objective.labels - self.level[:, None]
        present = np.zeros((stack, held), bool)
        present[:, : self.rows] = True
        self.task = Task(objective.kernel, scale, shift, present, reach)

    @cached_property
    def shape(self) -> Shape:
        return Shape(*map(np.asarray, survey(self.task)))

    @cached_property
    def wedged(self) -> Task | None:
        """The task with its loss as a `Wedge`, if it is one."""
        kernel = self.task.kernel
        return self.task._replace(kernel=Wedge.of(kernel)) if np.all(kernel.is_wedge()) else None

    def blank(self) -> Solution:
        stack, held = self.task.scale.shape
        shapes = (self.design.columns,), (), (held,), (held,), (), ()
        failed = [np.full((stack, *shape), np.nan) for shape in shapes]
        return Solution._make([*failed, np.full(stack, Status.NOT_CONVERGED.value, np.int32)])

    def record(self, solution: Solution, chosen: np.ndarray, *values: np.ndarray) -> None:
        """Store a `Solution`'s first fields, given for centred data and with the total loss."""
        weights, intercept, prediction, slope, loss, gap = values
        intercept = intercept + self.level - np.vecdot(weights, self.design.mean)
        values = weights, intercept, prediction + self.level[:, None], slope, loss / self.rows, gap
        index = ... if chosen.all() else chosen
        for kept, value in zip(solution, values, strict=False):
            kept[index] = value[index]
        solution.status[index] = Status.OK.value

    def one_class(self, solution: Solution) -> None:
        """With one class the intercept fits every row, or runs off, whatever the ridge."""
        labels = self.task.scale[:, : self.rows]
        alike = (labels == labels[:, :1]).all(1) & (labels[:, 0] != 0)
        if alike.any():
            low, high, least, _ = self.shape
            endless, zeros = (low == np.inf) | (high == -np.inf), np.zeros_like(self.task.scale)
            intercept = np.where(endless, np.sign(high), np.clip(1.0, low, high)) / np.where(
                alike, labels[:, 0], 1.0
            )
            values = np.zeros_like(solution.weights), intercept, zeros + intercept[:, None], zeros
            self.record(solution, alike, *values, self.rows * least, np.zeros(len(alike)))
            solution.status[alike & endless] = Status.UNBOUNDED

    def descend(
        self,
        solution: Solution,
        view: View,
        penalty: np.ndarray,
        wanted: np.ndarray,
        guess: Solution | None = None,
        neglected: np.ndarray | float = 0.0,
    ) -> None:
        """Minimise by the fast methods that suit the loss, and failing those on its envelope.

        A penalty that is `neglected` counts towards the gap.
        """
        if not (wanted := wanted & solution.unsolved).any():
            return
        form, penalised, start = view.form, penalty[wanted].all(), None
        large = penalised and self.task.scale.shape[1] > _FEW_ROWS
        broad = large and form[0].shape[-1] > _FEW_COLUMNS
        on_curved = Method.SPARSE if large else Method.DOUBLE
        if guess is not None and not guess.status.any():
            start = guess.prediction - self.level[:, None], guess.slope

        def methods() -> Iterator[tuple[Task, Callable[..., State]]]:
            if self.smooth:
                plan = Plan(None, Method.ITERATIVE if broad else Method.DOUBLE, _FEW_STEPS)
                yield self.task, partial(minimise, plan=plan, guess=start)
            elif wedged := self.wedged:
                if isinstance(form, Dual):
                    swaps = partial(active_set, method=on_curved, guess=start, width=self.width)
                    yield wedged, swaps
                yield wedged, interior_point
            plan = Plan(self._first_smoothing(penalty), on_curved, _MOST_STEPS)
            yield self.task, partial(minimise, plan=plan, guess=start)

        for task, method in methods():
            state = method(form, task, self._goal(penalty), wanted, self.stop)
            self._keep(solution, view, task, state, penalty + neglected, wanted)
            if not penalised:
                self._mark_runaways(solution, view, state, wanted & (neglected == 0))
            if not (wanted := wanted & solution.unsolved).any():
                return

    def ascend(self, solution: Solution, penalty: np.ndarray) -> None:
        """Take the rows one at a time, if the penalty is large."""
        design = self.design
        if self.smooth or design.fit_intercept or not on_cpu() or not (task := self.wedged):
            return
        # It pays where no row can pull its own prediction as far as the labels reach.
        pull = design.row_energy(self.width) * (task.kernel.high - task.kernel.low)[:, 0]
        if (wanted := solution.unsolved & (pull < task.reach * penalty)).any():
            view = design.primal(self.rows, self.width)
            state = coordinate_ascent(view.form, task, self._goal(penalty), wanted, self.stop)
            self._keep(solution, view, task, state, penalty, wanted)

    def _goal(self, penalty: np.ndarray) -> Goal:
        each = self.design.each
        return Goal(penalty, each(1.0 * self.design.fit_intercept), each(self.tolerance))

    def _first_smoothing(self, penalty: np.ndarray) -> np.ndarray:
        """A step v at which the envelope is nearly quadratic, and the penalty not negligible."""
        steepness = self.shape.steepness
        step = 3 * self.task.reach / np.where(steepness > 0, steepness, 1.0)
        natural = 0.01 * self.design.row_energy(self.width) / np.where(penalty > 0, penalty, np.inf)
        return np.clip(natural, step, 1e14 * step)

    def interpolate(self, solution: Solution, view: View, wanted: np.ndarray) -> None:
        """Find the least-norm weights that put every row at a minimum of the loss, if any do.

        For a loss that falls for ever, these are the weights with every margin at least 1.
        """
        if not (wanted := wanted & solution.unsolved).any():
            return
        low, high, least, _ = self.shape
        ends = np.where(low == np.inf, 1.0, low), np.where(high == -np.inf, -1.0, high)
        each_row = np.zeros_like(self.task.scale)
        self.constrain(solution, view, Constraint(*(x[:, None] + each_row for x in ends)), wanted)
        solved = wanted & ~solution.unsolved
        solution.loss[solved] = least[solved]
        solution.status[solved & ((low == np.inf) | (high == -np.inf))] = Status.UNBOUNDED

    def constrain(
        self, solution: Solution, view: View, bounds: Constraint, wanted: np.ndarray
    ) -> None:
        """Find the least-norm weights that keep each row's argument within its `bounds`."""
        # Any penalty gives the same weights. Inequalities are easier with a larger one.
        ease = np.where((bounds.low == bounds.high).all(1), 1e-6, 1e-2)
        penalty = ease * self.design.row_energy(self.width)
        steps = _MOST_STEPS if isinstance(view.form, Primal) else 2 * _FEW_STEPS
        plan, task = (
            Plan(self.design.each(1.0), Method.DOUBLE, steps),
            self.task._replace(kernel=bounds),
        )
        state = minimise(view.form, task, self._goal(penalty), wanted, self.stop, plan)
        self._keep(solution, view, task, state, penalty, wanted)

    def has_full_rank(self, view: View, rows: np.ndarray) -> np.ndarray:
        """Whether the chosen `rows` are enough to fix the coefficients."""
        one = self.design.each(1.0 * self.design.fit_intercept)
        return np.asarray(has_full_rank(view.form, rows, one))

    def _mark_runaways(
        self, solution: Solution, view: View, state: State, wanted: np.ndarray
    ) -> None:
        """Catch weights that diverge because some rows, though not all, can be separated.

        The gradient then vanishes while the steps do not, and they lower no row's margin.
        """
        endless = wanted & ~solution.unsolved & (self.shape.low == np.inf)
        if not endless.any():
            return
        margins = self.task.scale * np.asarray(_predict(view.form, last_change(state)))
        most = margins.max(1)
        endless &= (most > 1e-4) & (margins.min(1) > -1e-4 * most)
        if endless.any():
            unit = np.where(margins > 1e-3 * most[:, None], margins, np.inf).min(1)[:, None]
            weights, intercept, _ = view.recover(last_change(state) / unit)
            prediction = solution.prediction - self.level[:, None]
            rest = prediction, solution.slope, self.rows * solution.loss, solution.gap
            self.record(solution, endless, weights, intercept, *rest)
            solution.status[endless] = Status.UNBOUNDED

    def _keep(
        self,
        solution: Solution,
        view: View,
        task: Task,
        state: State,
        penalty: np.ndarray,
        wanted: np.ndarray,
    ) -> None:
        """The certificate must hold for the features themselves, not only for their form."""
        believed, (predicted, point, slope, stacked), _ = state
        with np.errstate(all="ignore"):
            weights, intercept, prediction = view.recover(np.asarray(believed.coefficients))
            if prediction is None:
                prediction = np.asarray(predicted)
            else:
                stacked = _totals(task, prediction, point, slope, self.design.blur(weights))
            totals = Totals(*np.asarray(stacked).T)
            found = totals.loss + penalty * np.vecdot(weights, weights) / 2
            drift = np.abs(found - np.asarray(believed.objective)) / (np.abs(found) + 1e-300)
            gap = np.maximum(np.asarray(believed.gap) + drift, np.sqrt(totals.outside))
            values = weights, intercept, prediction, np.asarray(slope), totals.loss, gap
            self.record(solution, wanted & (gap <= self.tolerance), *values)
