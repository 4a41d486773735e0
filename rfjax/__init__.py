"""Exact high-dimensional learning curves of convex learners, batched and differentiable.

Describe a `Problem`, `predict` its errors, check them with `simulate`, and `plot` both.
"""

import os as _os

import jax as _jax

if "JAX_ENABLE_X64" not in _os.environ:
    _jax.config.update("jax_enable_x64", True)

from rfjax import losses as losses
from rfjax.empirical.fit import Fit as Fit
from rfjax.empirical.fit import fit as fit
from rfjax.empirical.from_data import from_data as from_data
from rfjax.empirical.simulate import simulate as simulate
from rfjax.empirical.simulation import Simulation as Simulation
from rfjax.model.activations import Moments as Moments
from rfjax.model.features import Covariance as Covariance
from rfjax.model.features import Isotropic as Isotropic
from rfjax.model.features import RandomFeatures as RandomFeatures
from rfjax.model.problem import Problem as Problem
from rfjax.model.results import Status as Status
from rfjax.model.teachers import Classification as Classification
from rfjax.model.teachers import Regression as Regression
from rfjax.report.plot import plot as plot
from rfjax.search.activation import optimal_activation as optimal_activation
from rfjax.search.loss import optimal_loss as optimal_loss
from rfjax.search.minimize import minimize as minimize
from rfjax.search.optimum import Optimum as Optimum
from rfjax.search.ridge import optimal_ridge as optimal_ridge
from rfjax.theory.limits import bayes_error as bayes_error
from rfjax.theory.limits import correlation_bound as correlation_bound
from rfjax.theory.limits import fisher_information as fisher_information
from rfjax.theory.predict import Prediction as Prediction
from rfjax.theory.predict import predict as predict
from rfjax.theory.separability import separability_threshold as separability_threshold

__version__ = "0.1.0"
