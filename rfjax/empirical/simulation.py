"""The result of `simulate`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import equinox as eqx
import numpy as np

from rfjax.model.results import Result
from rfjax.numerics.arrays import Array

if TYPE_CHECKING:
    import pandas as pd


class Simulation(Result):
    """Measurements of finite fits, with the trials along the last axis.

    It has the fields of a `Prediction` that can be measured, and `gap`: each fit's certificate,
    at most 1e-8 for a smooth loss and 1e-6 for one with kinks. `formulation` and `dim` say
    how it was run.
    """

    gap: Array
    formulation: str = eqx.field(static=True, default="features")
    dim: int | None = eqx.field(static=True, default=None)

    def mean(self) -> Self:
        """Every field's mean over the trials, with the worst trial's status."""
        return self._over_trials(lambda values: values.mean(-1))

    def sem(self) -> Self:
        """The standard error of `mean`. It is NaN for a single trial, and for infinite values."""

        def standard_error(values: np.ndarray) -> np.ndarray:
            trials = values.shape[-1]
            return np.sqrt(values.var(-1) / np.float64(trials - 1))

        return self._over_trials(standard_error)

    def _over_trials(self, reduce: Callable[[np.ndarray], np.ndarray]) -> Self:
        if not self.has_trials:
            raise ValueError("this simulation has already been reduced over its trials")
        with np.errstate(invalid="ignore", divide="ignore"):
            fields = {name: np.asarray(reduce(x)) for name, x in self.measurements().items()}
        return self.unchecked(**fields | {"status": np.asarray(self.status.max(-1))})

    def _table(self) -> "pd.DataFrame":
        """One row a point: means over the trials, and the test error's standard error."""
        if not self.has_trials:
            return super()._table()
        table = self.mean()._table()
        table.insert(table.columns.get_loc("test_error") + 1, "±", self.sem().test_error.ravel())
        return table
