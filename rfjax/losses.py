"""The losses that `Problem` and `fit` take, beside names and plain functions."""

from rfjax.model.losses import (
    LAD,
    Custom,
    Exponential,
    Hinge,
    Huber,
    Logistic,
    Loss,
    Quantile,
    Squared,
    SquaredHinge,
)
from rfjax.model.piecewise import Piecewise

__all__ = [
    "LAD",
    "Custom",
    "Exponential",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "Piecewise",
    "Quantile",
    "Squared",
    "SquaredHinge",
]
