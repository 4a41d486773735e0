"""`predict`, and the `Prediction` that it returns."""

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.model.part import Slot
from rfjax.model.problem import Problem, require_problem
from rfjax.model.results import Result, Status, warn_of_failures
from rfjax.numerics.arrays import (
    Array,
    detach,
    is_traced,
    namespace,
)
from rfjax.theory.interpolation import with_interpolation
from rfjax.theory.ridgeless import rising_from_zero
from rfjax.theory.saddle import Saddle

MOST_POINTS = 100_000_000


class Prediction(Result):
    """What `predict` returns: the fields of `Result`, in the limit of many dimensions, and these.

    Attributes
    ----------
    prox_step
        V, the step of the Moreau envelope: how far a training sample pulls its own prediction.
    mean_curvature
        τ, the envelope's mean second derivative.
    residual
        The relative size of the last Newton step, which was taken with a doubled quadrature. It
        bounds both errors, and the error left after the step is far smaller.
    """

    prox_step: Array
    mean_curvature: Array
    residual: Array


def _harmless(slot: Slot, value: Array) -> Array:
    """Replace a bad traced number, so that it cannot spoil the derivatives of shared ones."""
    if slot.allowed is None or not is_traced(value):
        return value
    return jnp.where(slot.allowed.contains(value), value, 0.25)


def predict(problem: Problem) -> Prediction:
    """The exact errors of the learner in `problem`, in the limit of many dimensions.

    It works under `jit`, `vmap`, `grad`, `jacfwd` and `hessian`, for any number in the problem,
    and is fast without `jit`. A point that fails is NaN, and adds nothing to a derivative. A ridge
    of 0 has only a first derivative, from above, which is merely huge where it should be infinite.

    Examples
    --------
    >>> import rfjax as rf
    >>> problem = rf.Problem(rf.Classification(), rf.Isotropic(), "logistic", 3.0, ridge=0.01)
    >>> round(float(rf.predict(problem).test_error), 4)
    0.1316
    """
    require_problem(problem)
    result = probe(problem)
    warn_of_failures(problem, result.status)
    concrete = {name: x for name, x in result.measurements().items() if not is_traced(x)}
    return result.unchecked(**jax.device_put(concrete))


def probe(problem: Problem) -> Prediction:
    """`predict` for a search's trial points: failures are silent, and results stay on the host."""
    if problem.size > MOST_POINTS:
        raise ValueError(
            f"problem must have at most {MOST_POINTS:,} points, since each takes 200 bytes, but "
            f"its shape is {problem.shape}. Predict it in slices."
        )
    valid = detach(problem).in_range()
    safe = problem.map_numbers(_harmless) if is_traced(valid) or not np.all(valid) else problem
    saddle = Saddle(
        safe.teacher.prepared(),
        safe.features.spectrum(),
        safe.loss.kernel(safe.teacher.task),
        safe.samples_per_dim,
        safe.ridge,
        1.0 * (safe.features.has_mean() | safe.fit_intercept),
    )
    valid = valid & detach(saddle.kernel).in_range()
    values = with_interpolation(saddle, valid)
    status, ridge = detach((values.status, saddle.ridge))
    if is_traced(saddle.ridge) and (is_traced(ridge) or np.any(ridge == 0)):
        values = rising_from_zero(saddle, values, valid)
    status = namespace(status, valid).where(valid, status, Status.INVALID).astype(np.int32)
    # A caller's vmap adds an axis in front of every number, so they must all have the same rank.
    problem = problem.at_full_rank() if is_traced(problem) else problem
    return Prediction(problem, **values._replace(status=status)._asdict())
