"""Convex losses. To add one, subclass `Loss`, return its kernel, and name it in `LOSSES`.

A loss sees the residual `prediction − y` in regression, and the margin `y·prediction` in
classification. Below, `r` is the residual or `margin − 1`.
"""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.model.checks import FINITE, POSITIVE, Interval, as_name, as_numbers, brief
from rfjax.model.custom import custom_kernel
from rfjax.model.functions import as_function
from rfjax.model.kernels import Curve, Kernel, Polyline
from rfjax.model.part import Part, number
from rfjax.numerics.arrays import Array, is_traced, namespace

TASKS = ("regression", "classification")


class Loss(Part):
    """A convex loss, for the `tasks` that it lists."""

    tasks: ClassVar[tuple[str, ...]] = TASKS

    @abc.abstractmethod
    def kernel(self, task: str) -> Kernel:
        """The loss as a function of the residual or of the margin, with its prox."""

    def __call__(self, argument: Array, task: str | None = None) -> Array:
        """The loss at a residual or a margin, by default for the first of its `tasks`.

        A batch of losses broadcasts against `argument`.
        """
        task = as_name("task", task or self.tasks[0], self.tasks)
        points = _Evaluation(self.kernel(task), as_numbers("argument", argument))
        return _evaluate(points.ravel()).reshape(points.shape)


class _Evaluation(Part):
    kernel: Kernel
    argument: Array


_evaluate = jax.jit(jax.vmap(lambda point: point.kernel.value(point.argument)))


def polyline(
    task: str, r: tuple, slopes: tuple, tails: tuple = (0, 0), level: Array = 0
) -> Polyline:
    """The loss whose slope joins the vertices (r, slopes), and which is `level` at the first."""
    xp = namespace(r, slopes)
    points, slopes, tails = (
        1.0 * xp.stack(xp.broadcast_arrays(*x), -1) for x in (r, slopes, tails)
    )
    return Polyline(points + (task == "classification"), slopes, tails, xp.asarray(level, float))


class Squared(Loss):
    """r²/2."""

    def kernel(self, task: str) -> Kernel:
        return polyline(task, r=(0, 0), slopes=(0, 0), tails=(1, 1))


class LAD(Loss):
    """|r|: least absolute deviations."""

    def kernel(self, task: str) -> Kernel:
        return polyline(task, r=(0, 0), slopes=(-1, 1))


class Huber(Loss):
    """r²/2 where |r| ≤ `threshold`, and linear beyond."""

    threshold: Array = number(POSITIVE, default=1.0)

    def kernel(self, task: str) -> Kernel:
        ends = (-self.threshold, self.threshold)
        return polyline(task, r=ends, slopes=ends, level=self.threshold**2 / 2)


class Quantile(Loss):
    """The pinball loss max(−level·r, (1 − level)·r), whose fit is the labels' `level` quantile."""

    level: Array = number(Interval(0.0, 1.0, closed=False), default=0.5)

    def kernel(self, task: str) -> Kernel:
        return polyline(task, r=(0, 0), slopes=(-self.level, 1 - self.level))


class Hinge(Loss):
    """max(1 − margin, 0)."""

    tasks = ("classification",)

    def kernel(self, task: str) -> Kernel:
        return polyline(task, r=(0, 0), slopes=(-1, 0))


class SquaredHinge(Loss):
    """max(1 − margin, 0)²/2."""

    tasks = ("classification",)

    def kernel(self, task: str) -> Kernel:
        return polyline(task, r=(0, 0), slopes=(0, 0), tails=(1, 0))


def _softplus(x: Array) -> Array:
    """log(1 + exp(x)), by the series of artanh: a CPU would take logarithms one at a time."""
    tail = jnp.exp(jnp.where(x > 0, -x, x))
    u, series = tail / (2 + tail), jnp.zeros(())
    for power in range(33, 0, -2):
        series = series * u**2 + 2 / power
    return jnp.where(x > 0, x, 0.0) + u * series


class _ExponentialTail(Loss, Curve):
    """A loss that falls like exp(−margin), and is its own kernel."""

    tasks = ("classification",)

    def kernel(self, task: str) -> Kernel:
        return self

    def minimisers(self) -> tuple[Array, Array]:
        return np.float64(np.inf), np.float64(np.inf)

    def _tail_root(self, x: Array, v: Array) -> Array:
        """Nearly the root of z − v·exp(−z) = x, from Winitzki's form of Lambert's W."""
        log_v = jnp.log(v)
        soft = jax.nn.softplus(log_v - x)
        step = soft * (1 - jnp.log(1 + soft) / (2 + soft))
        return jnp.where(step > 1, log_v - jnp.log(step), x + step)


def _halley(z: Array, value: Array, slope: Array, bend: Array) -> Array:
    return z - value * slope / (slope**2 - value * bend / 2)


class Logistic(_ExponentialTail):
    """log(1 + exp(−margin))."""

    def value(self, z: Array) -> Array:
        return _softplus(-z)

    def slope(self, z: Array) -> Array:
        return -jax.nn.sigmoid(-z)

    def root(self, x: Array, v: Array) -> Array:
        # Newton's method cycles across the inflection at 0. The problem is symmetric about it, so
        # solve on the positive side, where three steps from the tail's root reach rounding error.
        mirrored = x < -v / 2
        x = jnp.where(mirrored, -x - v, x)
        z = self._tail_root(x, v)
        for _ in range(3):
            p = jax.nn.sigmoid(-z)
            z = _halley(z, z - x - v * p, 1 + v * p * (1 - p), v * p * (1 - p) * (2 * p - 1))
        return jnp.where(mirrored, -z, z)

    def knee(self) -> tuple[Array, Array, Array, int]:
        return 0.0, 3.0, 40.0, 8


class Exponential(_ExponentialTail):
    """exp(−margin)."""

    def value(self, z: Array) -> Array:
        return jnp.exp(-z)

    def slope(self, z: Array) -> Array:
        return -jnp.exp(-z)

    def root(self, x: Array, v: Array) -> Array:
        z = self._tail_root(x, v)
        for _ in range(2):
            pull = v * jnp.exp(-z)
            z = _halley(z, z - x - pull, 1 + pull, -pull)
        return z

    def knee(self) -> tuple[Array, Array, Array, int]:
        return -1e300, 3.0, 40.0, 8


class Custom(Loss):
    """Any convex JAX function of the residual or of the margin.

    Parameters
    ----------
    function : callable
        Finite and convex. Parameters bound with `jax.tree_util.Partial` batch and differentiate.
    kinks : sequence of float, optional
        Where its slope or its curvature jumps. These are found automatically, unless two lie
        within 1% of each other.
    """

    function: Any
    kinks: Array = number(FINITE, axes=1, default=())

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function must be a convex JAX function, got {brief(self.function)}")
        self.function = as_function("loss", self.function)
        kinks = as_numbers("kinks", self.kinks)
        self.kinks = kinks if kinks.ndim else kinks.reshape(1)
        self._check_numbers()
        if not is_traced(self):
            custom_kernel(self.function, self.kinks)

    def kernel(self, task: str) -> Kernel:
        return custom_kernel(self.function, self.kinks)


LOSSES: dict[str, Loss] = {
    "squared": Squared(),
    "lad": LAD(),
    "huber": Huber(),
    "hinge": Hinge(),
    "squared_hinge": SquaredHinge(),
    "logistic": Logistic(),
    "exponential": Exponential(),
}


def as_loss(loss: Any, task: str) -> Loss:
    """A loss from its name, an object of this module or a function, checked against `task`."""
    if isinstance(loss, type):
        raise TypeError(f"loss must be an instance, such as {loss.__name__}(), not the class")
    if not isinstance(loss, Loss):
        otherwise = "an object from rfjax.losses or a convex JAX function"
        loss = Custom(loss) if callable(loss) else LOSSES[as_name("loss", loss, LOSSES, otherwise)]
    if task not in loss.tasks:
        allowed = ", ".join(repr(name) for name, named in LOSSES.items() if task in named.tasks)
        raise ValueError(
            f"loss {loss_name(loss)!r} is for {loss.tasks[0]} only; for {task} use one of "
            f"{allowed}, or a convex function"
        )
    return loss


def loss_name(loss: Loss) -> str:
    """The name of a named loss, and otherwise a short description."""
    for name, named in LOSSES.items():
        if type(loss) is type(named) and repr(loss) == repr(named):
            return name
    return repr(loss.function) if isinstance(loss, Custom) else type(loss).__name__.lower()
