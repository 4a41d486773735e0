"""What every search returns, and how it looks at a problem."""

import warnings
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import numpy as np

from rfjax.model.checks import brief
from rfjax.model.part import Slot
from rfjax.model.problem import Problem
from rfjax.model.results import Status
from rfjax.numerics.arrays import Array, is_traced, namespace
from rfjax.theory.predict import Prediction, predict

if TYPE_CHECKING:
    import pandas as pd


class Optimum(eqx.Module):
    """The result of a search. It indexes like an array.

    Attributes
    ----------
    problem
        The input, with the best values filled in.
    prediction
        `predict(problem)`.
    status
        The prediction's `Status` at each point, or `NOT_CONVERGED` where the search ran out of
        steps. The values are then the best that it found.
    params, history
        From `minimize` only: the best parameters, and the mean test error at the start and after
        each step.
    """

    prediction: Prediction
    status: Array
    params: Any = None
    history: Array = None

    @property
    def problem(self) -> Problem:
        return self.prediction.problem

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.status)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.prediction[index], self.status[index], self.params, self.history)

    def to_pandas(self) -> "pd.DataFrame":
        """The prediction's table, with the search's status."""
        return self.prediction.unchecked(status=self.status).to_pandas()

    def __repr__(self) -> str:
        _, _, table = repr(self.prediction.unchecked(status=self.status)).partition("\n")
        params = "" if self.params is None else f" at params={brief(self.params)}"
        return f"Optimum of shape {self.shape}{params}\n{self.problem}\n{table}".rstrip()


def optimum(problem: Problem, finished: Array, **extras: Any) -> Optimum:
    """The result of a search that ended at `problem`, and met its tolerance where `finished`."""
    prediction = predict(problem)
    xp = namespace(prediction.status, finished)
    status = xp.asarray(prediction.status)
    cut_short = (status < Status.NOT_CONVERGED) & ~xp.asarray(finished)
    if not is_traced(cut_short) and cut_short.any():
        warnings.warn(
            f"The search ran out of steps at {cut_short.sum()} of {cut_short.size} points. They "
            "hold the best values that it found, with the status NOT_CONVERGED.",
            RuntimeWarning,
            stacklevel=3,
        )
    status = xp.where(cut_short, Status.NOT_CONVERGED, status).astype(np.int32)
    return Optimum(prediction, status, **extras)


def select(problem: Problem, index: Array) -> Problem:
    """The points at `index` in the flattened batch.

    Numbers that all points share stay single, since some are costly to prepare for each point.
    """
    shape = problem.shape
    where = np.unravel_index(index, shape) if shape else ()

    def pick(slot: Slot, leaf: Array) -> Array:
        batch, own = slot.split(leaf)
        return namespace(leaf).broadcast_to(leaf, shape + own)[where] if batch else leaf

    return problem.map_numbers(pick)
