"""Exact high-dimensional learning curves of convex learners, batched and differentiable.

Describe a `Problem`, `predict` its errors, check them with `simulate`, and `plot` both.
"""

import os as _os

import jax as _jax

if "JAX_ENABLE_X64" not in _os.environ:
    _jax.config.update("jax_enable_x64", True)

from rfjax import losses
from rfjax.empirical.fit import Fit, fit
from rfjax.empirical.from_data import from_data
from rfjax.empirical.simulate import simulate
from rfjax.empirical.simulation import Simulation
from rfjax.model.activations import Moments
from rfjax.model.features import Covariance, Isotropic, RandomFeatures
from rfjax.model.problem import Problem
from rfjax.model.results import Status
from rfjax.model.teachers import Classification, Regression
from rfjax.report.plot import plot
from rfjax.search.activation import optimal_activation
from rfjax.search.loss import optimal_loss
from rfjax.search.minimize import minimize
from rfjax.search.optimum import Optimum
from rfjax.search.ridge import optimal_ridge
from rfjax.theory.limits import bayes_error, correlation_bound, fisher_information
from rfjax.theory.predict import Prediction, predict
from rfjax.theory.separability import separability_threshold

__all__ = [
    "Classification",
    "Covariance",
    "Fit",
    "Isotropic",
    "Moments",
    "Optimum",
    "Prediction",
    "Problem",
    "RandomFeatures",
    "Regression",
    "Simulation",
    "Status",
    "bayes_error",
    "correlation_bound",
    "fisher_information",
    "fit",
    "from_data",
    "losses",
    "minimize",
    "optimal_activation",
    "optimal_loss",
    "optimal_ridge",
    "plot",
    "predict",
    "separability_threshold",
    "simulate",
]
__version__ = "0.2.0"
