"""Teachers: how labels arise from a standard normal field."""

from rfjax.model.teachers.base import Density, Law, Learner, Outer, Teacher, along, gaussian_mixture
from rfjax.model.teachers.classification import Classification
from rfjax.model.teachers.regression import Regression

__all__ = [
    "Classification",
    "Density",
    "Law",
    "Learner",
    "Outer",
    "Regression",
    "Teacher",
    "along",
    "gaussian_mixture",
]
