"""A learning problem, or a batch of them."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import numpy as np

from rfjax.model.checks import NON_NEGATIVE, POSITIVE, Interval, as_flag, as_numbers, brief
from rfjax.model.features import Features
from rfjax.model.losses import as_loss
from rfjax.model.part import Part, number
from rfjax.model.teachers import Teacher
from rfjax.numerics.arrays import Array, is_traced
from rfjax.numerics.programs import prepare_jax

SAMPLES = Interval(1.0)


class Problem(Part):
    """Minimise (1/m) Σ loss(yᵢ, wᵀxᵢ + b) + (ridge/2)‖w‖², on m samples of input dimension n.

    Every number, here and in the parts, may be an array. They broadcast to `shape`.

    Parameters
    ----------
    teacher : Regression or Classification
    features : RandomFeatures, Isotropic or Covariance
    loss : str, an object from `rfjax.losses`, or a convex JAX function
        The names are "squared", "lad" and "huber", and for classification also "hinge",
        "squared_hinge", "logistic" and "exponential". A function sees the residual
        `prediction − y` in regression, and the margin `y·prediction` in classification.
    samples_per_dim : array_like
        m/n.
    ridge : array_like
        0 means the limit from above: the least-norm or the max-margin fit.
    fit_intercept : bool
        Whether there is an unpenalised b.
    """

    teacher: Teacher
    features: Features
    loss: Any
    samples_per_dim: Array = number(POSITIVE)
    ridge: Array = number(NON_NEGATIVE)
    fit_intercept: bool = eqx.field(static=True, default=False)

    def __post_init__(self) -> None:
        for name, kind, examples in (
            ("teacher", Teacher, "Regression(...) or Classification(...)"),
            ("features", Features, "RandomFeatures(...), Isotropic() or Covariance(...)"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be {examples}, got {brief(getattr(self, name))}")
        self.loss = as_loss(self.loss, self.teacher.task)
        self.fit_intercept = as_flag("fit_intercept", self.fit_intercept)
        self._check_numbers()
        penalised = self._penalised_enough()
        if not is_traced(penalised) and not np.all(penalised):
            raise ValueError("ridge must be above 0 where class labels have noise, got 0")

    def _penalised_enough(self) -> Array:
        return (self.ridge > 0) | self.teacher.allows_no_ridge()

    def in_range(self) -> Array:
        own = POSITIVE.contains(self.samples_per_dim) & NON_NEGATIVE.contains(self.ridge)
        parts = self.teacher.in_range() & self.features.in_range() & self.loss.in_range()
        return own & parts & self._penalised_enough()

    def replace(self, **changes: Any) -> Self:
        """A checked copy. Arguments of the parts, such as `flip`, may be named directly.

        A problem from `from_data` also takes `samples`.
        """
        if "samples" in changes and (dim := changes.get("teacher", self.teacher).dim):
            if "samples_per_dim" in changes:
                raise TypeError("give either samples or samples_per_dim, not both")
            changes["samples_per_dim"] = (
                as_numbers("samples", changes.pop("samples"), SAMPLES) / dim
            )
        changes = _delegate(self, changes)
        return super().replace(**changes)

    @property
    def samples(self) -> Array:
        """The number of training rows, for a problem from `from_data`."""
        if self.teacher.dim is None:
            raise AttributeError("only a problem from from_data has samples; use samples_per_dim")
        samples = self.samples_per_dim * self.teacher.dim
        # Whole numbers should come back whole from their division by the dimension.
        return samples if is_traced(samples) else np.round(samples, 6)

    def __repr__(self) -> str:
        if self.teacher.dim is None:
            return super().__repr__()
        counted = Part.__repr__(self.unchecked(samples_per_dim=self.samples))
        return counted.replace("samples_per_dim=", "samples=")

    def inputs(self) -> dict[str, np.ndarray]:
        """Every number that is one value a point, by name, each with its own batch shape."""
        inputs = {slot.name: np.asarray(leaf) for slot, leaf in self.numbers() if not slot.axes}
        if self.teacher.dim is None:
            return inputs
        del inputs["samples_per_dim"]
        return {"samples": np.asarray(self.samples)} | inputs

    def varying(self) -> dict[str, np.ndarray]:
        """The inputs that were given as arrays and differ between points."""
        arrays = {name: x for name, x in self.inputs().items() if x.ndim}
        return {name: x for name, x in arrays.items() if x.size and np.any(x != x.flat[0])}


def _delegate(part: Part, changes: dict[str, Any]) -> dict[str, Any]:
    """`changes`, with those that name an argument of an inner part made to that part."""
    own = [field.name for field in dataclasses.fields(part) if field.init]
    for name in own:
        inner = changes.get(name, getattr(part, name))
        if isinstance(inner, Part) and not changes.keys() <= set(own):
            others = _delegate(inner, {key: changes[key] for key in changes.keys() - set(own)})
            taken = {
                f.name: others.pop(f.name) for f in dataclasses.fields(inner) if f.name in others
            }
            if taken:
                changes = {key: changes[key] for key in own if key in changes} | others
                changes[name] = inner.replace(**taken)
    return changes


def require_problem(problem: Any, name: str = "problem") -> None:
    """The checks with which every solver of a `Problem` begins."""
    prepare_jax()
    if not isinstance(problem, Problem):
        raise TypeError(f"{name} must be a Problem, got {brief(problem)}")
