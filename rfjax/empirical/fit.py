"""`fit`: the finite solver, for the caller's own matrices."""

import dataclasses
import math
import warnings
from functools import lru_cache
from operator import itemgetter
from threading import Event
from typing import Any

import jax
import numpy as np

from rfjax.empirical.attempts import Objective
from rfjax.empirical.design import Design, padded, working_bytes
from rfjax.empirical.devices import put, require_memory, run_jobs, stack_size
from rfjax.empirical.labels import as_data, as_signs
from rfjax.empirical.solver import solve
from rfjax.model.checks import NON_NEGATIVE, as_flag, as_name, as_numbers, common_shape
from rfjax.model.kernels import Kernel
from rfjax.model.losses import TASKS, as_loss
from rfjax.model.results import Status
from rfjax.numerics.arrays import is_traced, on_cpu, positions
from rfjax.numerics.programs import prepare_jax


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """Fitted linear models. Every field but `classes` starts with the axes of the batch.

    Attributes
    ----------
    weights, intercept
        The prediction is `X @ weights + intercept`. With the status `UNBOUNDED` they are the
        max-margin ones, at unit margin.
    objective
        The mean loss plus the penalty, or with `UNBOUNDED` its limit.
    gap
        The certificate: the relative duality gap, or the relative violation of a constraint if
        that is larger. At most 1e-8 for a smooth loss, and 1e-6 for one with kinks.
    status
        A `Status` for each fit. One that failed is NaN in every value.
    classes
        The labels that a negative and a positive prediction stand for, if `y` had two classes.
    """

    weights: np.ndarray
    intercept: np.ndarray
    objective: np.ndarray
    gap: np.ndarray
    status: np.ndarray
    classes: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch."""
        return np.shape(self.status)

    def __getitem__(self, index: Any) -> "Fit":
        picked = np.arange(np.size(self.status)).reshape(self.shape)[index]
        values = (self.intercept, self.objective, self.gap, self.status)
        weights = self.weights.reshape(-1, self.weights.shape[-1])[picked]
        return Fit(weights, *(np.ravel(x)[picked] for x in values), self.classes)  # type: ignore[call-arg]


def fit(X: Any, y: Any, loss: Any, ridge: Any, task: str, fit_intercept: bool = False) -> Fit:
    """Minimise (1/m) Σ loss(yᵢ, wᵀxᵢ + b) + (ridge/2)‖w‖², with a certificate.

    Parameters
    ----------
    X : array_like or DataFrame, shape (..., m, k)
    y : array_like, shape (..., m)
        Class labels may be any two values, of which the later in sorted order counts as +1, or
        real numbers of both signs (noisy labels).
    loss : str, an object from `rfjax.losses`, or a convex JAX function
    ridge : array_like
        0 means the limit from above: the least-norm, max-margin or unpenalised fit. It broadcasts
        with the leading axes of `X` and `y`, and with the loss's parameters.
    task : "regression" or "classification"
    fit_intercept : bool
        Whether there is an unpenalised b.

    Returns
    -------
    Fit
    """
    prepare_jax()
    if is_traced((X, y, ridge)):
        raise TypeError("fit cannot run under jit, grad or vmap; give X, y and ridge batch axes")
    task = as_name("task", task, TASKS)
    losses, kernel = (_named_kernels if isinstance(loss, str) else _kernels)(loss, task)
    ridge = as_numbers("ridge", ridge, NON_NEGATIVE)
    fit_intercept = as_flag("fit_intercept", fit_intercept)
    if len(size := getattr(X, "shape", ())) >= 2:  # before any copy is made
        require_memory(working_bytes(*size[-2:]), f"a fit to X of shape {size}", "Use less data.")
    X = as_data("X", X, keep_on_device=not on_cpu())
    if X.ndim < 2 or 0 in X.shape[-2:]:
        raise ValueError(
            f"X must have shape (..., samples, features) and not be empty, got {X.shape}"
        )
    rows, width = X.shape[-2:]
    y, classes = as_signs(y) if task == "classification" else (as_data("y", y), None)
    if y.shape == (rows, 1) and X.ndim == 2:
        y = y[:, 0]
    if y.shape[-1:] != (rows,):
        raise ValueError(
            f"y must have one label for each of the {rows} rows of X, got shape {y.shape}"
        )

    batches = {"X": X.shape[:-2], "y": y.shape[:-1], "ridge": ridge.shape, "loss": losses}
    shape = common_shape(list(batches.items()))
    if not (count := math.prod(shape)):
        return Fit(np.empty((*shape, width)), *np.empty((3, *shape)), np.empty(shape, np.int32))  # type: ignore[call-arg]
    matrix, target, penalty, parameters = (positions(batch, shape) for batch in batches.values())
    X, y, ridge = X.reshape(-1, rows, width), y.reshape(-1, rows), ridge.ravel()[penalty]
    weights, (intercept, mean_loss, gap) = np.empty((count, width)), np.empty((3, count))
    status = np.empty(count, np.int32)

    # A row of `fits` shares a matrix. Within it, a path shares all but its falling ridges.
    fits = np.lexsort((-ridge, parameters, target, matrix)).reshape(len(X), -1)
    paths = math.prod(np.broadcast_shapes(batches["X"], batches["y"], batches["loss"])) // len(X)
    held = padded(rows, width)
    stack = stack_size(len(fits), working_bytes(*held))

    def work(first: int, stop: Event) -> None:
        chosen = np.minimum(first + np.arange(stack), len(fits) - 1)
        matrices = X[first : first + stack] if first + stack <= len(X) else X[chosen]
        design = Design(put(matrices, (stack, *held)), rows, [width], fit_intercept)
        for path in fits[chosen].T.reshape(paths, -1, stack):
            own = jax.tree.map(itemgetter(parameters[path[0]]), kernel)
            objective = Objective(own, y[target[path[0]]], task == "classification", width)
            solutions = solve(design, objective, ridge[path], None, stop)
            for index, solution in zip(path, solutions, strict=True):
                weights[index], intercept[index] = solution.weights[:, :width], solution.intercept
                mean_loss[index], gap[index], status[index] = solution[-3:]

    run_jobs(work, range(0, len(fits), stack), stack * working_bytes(*held))
    _warn_of_failures(status.reshape(shape))
    objective = mean_loss + ridge * np.vecdot(weights, weights) / 2
    values = (x.reshape(shape) for x in (intercept, objective, gap, status))
    return Fit(weights.reshape(*shape, width), *values, classes)  # type: ignore[call-arg]


def _kernels(loss: Any, task: str) -> tuple[tuple[int, ...], Kernel]:
    """The shape of a batch of losses, and their kernels along one axis."""
    kernel = as_loss(loss, task).kernel(task)
    return kernel.shape, jax.tree.map(np.asarray, kernel.ravel())


# Making a kernel takes as long as a small fit.
_named_kernels = lru_cache(_kernels)


def _warn_of_failures(status: np.ndarray) -> None:
    if (failed := status == Status.NOT_CONVERGED.value).any():
        first = tuple(int(i) for i in np.argwhere(failed)[0])
        warnings.warn(
            f"{failed.sum()} of {failed.size} fits did not reach their certificate, and are NaN."
            + (f" The first is at index {first}." if first else "")
            + " If the columns of X differ greatly in size, standardise them.",
            RuntimeWarning,
            stacklevel=3,
        )
