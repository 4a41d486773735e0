"""What predictions and simulations have in common."""

import dataclasses
import enum
import warnings
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from rfjax.model.part import Part
from rfjax.model.problem import Problem
from rfjax.numerics.arrays import Array, is_traced

if TYPE_CHECKING:
    import pandas as pd


class Status(enum.IntEnum):
    """How the solve of one point ended."""

    OK = 0
    UNBOUNDED = 1  # the weights diverge: values are infinite, or the limits that they tend to
    NOT_CONVERGED = 2  # values are NaN
    INVALID = 3  # a traced argument is out of range: values are NaN


class Result(Part):
    """Measurements of a problem. Their axes are the problem's, and then any trials.

    Attributes
    ----------
    test_error
        The mean squared error without the label noise, or the chance of a wrong sign.
    train_error
        The mean squared training residual, or the share of training labels with the wrong sign.
    train_loss, objective
        The mean training loss, without and with the penalty.
    overlap, orthogonal_norm, intercept
        A fresh prediction is overlap·s + orthogonal_norm·h + intercept, where s is the teacher's
        field and h has unit variance and is uncorrelated with it.
    correlation
        overlap / hypot(overlap, orthogonal_norm).
    weight_norm
        ‖w‖.
    status
        A `Status` for each point.
    """

    problem: Problem
    test_error: Array
    train_error: Array
    train_loss: Array
    objective: Array
    overlap: Array
    orthogonal_norm: Array
    intercept: Array
    correlation: Array
    weight_norm: Array
    status: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.status)

    @property
    def has_trials(self) -> bool:
        """Whether there is a last axis of trials, which the problem does not have."""
        return len(self.shape) > len(self.problem.shape)

    def measurements(self) -> dict[str, Array]:
        """Every field that has a value for each point, `status` last."""
        names = [f.name for f in dataclasses.fields(self) if not f.metadata.get("static")]
        names = [name for name in names if name not in ("problem", "status")]
        return {name: getattr(self, name) for name in [*names, "status"]}

    def __getitem__(self, index: Any) -> Self:
        """Index as an array of this shape."""
        whole = index = index if isinstance(index, tuple) else (index,)
        if self.has_trials:
            marks = [
                np.ndim(i) if np.asarray(i).dtype == bool else 1
                for i in index
                if i is not None and i is not ...
            ]
            to_the_end = any(i is ... for i in index[:-1]) or sum(marks) == len(self.shape)
            index = index[:-1] if to_the_end else index
        picked = {name: value[whole] for name, value in self.measurements().items()}
        return self.unchecked(problem=self.problem[index], **picked)

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each point and trial, with the inputs that vary as the first columns."""
        import pandas as pd

        columns: dict[str, Array] = self.problem.varying()
        if not columns and self.problem.size > 1:  # the points differ in a spectrum, say
            columns["point"] = np.arange(self.problem.size).reshape(self.problem.shape)
        if self.has_trials:
            columns = {name: x[..., None] for name, x in columns.items()}
            columns["trial"] = np.arange(self.shape[-1])
        columns |= self.measurements()
        table = pd.DataFrame(
            {k: np.broadcast_to(x, self.shape).ravel() for k, x in columns.items()}
        )
        table["status"] = pd.Categorical.from_codes(table["status"], [s.name for s in Status])
        return table

    def _table(self) -> "pd.DataFrame":
        """What printing shows."""
        shown = ["test_error", "train_error", "objective", "correlation", "weight_norm", "status"]
        return self.to_pandas().drop(columns=self.measurements().keys() - set(shown))

    def __repr__(self) -> str:
        title = f"{type(self).__name__} of shape {self.shape}"
        if not all(
            isinstance(x, np.ndarray | np.generic | jax.Array)
            for x in jax.tree.leaves(self.measurements())
        ) or is_traced(self):
            return title
        table = self._table().to_string(index=False, max_rows=40, float_format="{:.5g}".format)
        return f"{title}\n{table}"


def warn_of_failures(problem: Problem, status: Array) -> None:
    """Warn once if any point failed, and name the first."""
    if is_traced((problem, status)):
        return
    status = np.asarray(status)
    failed = status >= Status.NOT_CONVERGED
    if failed.any():
        first = tuple(int(i) for i in np.argwhere(failed)[0])
        warnings.warn(
            f"{failed.sum()} of {failed.size} points failed, and are NaN. The first, at index "
            f"{first}, is {Status(status[first]).name}: {problem[first[: len(problem.shape)]]}",
            RuntimeWarning,
            stacklevel=3,
        )
