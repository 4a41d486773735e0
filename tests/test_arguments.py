"""Input as users write it, and input that is wrong."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import rfjax as rf

PROBLEM = rf.Problem(rf.Classification(), rf.RandomFeatures("relu", [1, 2, 3]), "hinge", 2, 0.1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ridge": -1}, ValueError, "ridge must be finite and at least 0, got -1"),
        ({"ridge": [0.1, np.nan, 1]}, ValueError, "ridge .* got nan at index 1"),
        ({"ridge": np.inf}, ValueError, "ridge must be finite"),
        ({"ridge": "0.1"}, TypeError, "ridge must be a real number"),
        ({"ridge": None}, TypeError, "ridge must be a real number"),
        ({"ridge": 1j}, TypeError, "ridge must be a real number"),
        ({"ridge": [[1], [1, 2]]}, TypeError, "ridge .* rectangular"),
        (
            {"ridge": [1, 2]},
            ValueError,
            r"features_per_dim has shape \(3,\) and ridge has shape \(2,\)",
        ),
        (
            {"ridge": 0, "noise": 0.1},
            ValueError,
            "ridge must be above 0 where class labels have noise",
        ),
        ({"samples_per_dim": 0}, ValueError, "samples_per_dim must be finite and above 0"),
        ({"flip": 0.6}, ValueError, "flip must be between 0 and 0.5, got 0.6"),
        ({"loss": "logistc"}, ValueError, "loss must be one of .* Did you mean 'logistic'"),
        ({"loss": 3}, TypeError, "loss must be one of"),
        ({"loss": rf.losses.Huber}, TypeError, "loss must be an instance"),
        (
            {"loss": lambda z: jnp.minimum(z**2, 4)},
            ValueError,
            r"loss must be convex.* near -?(2|1\.9)",
        ),
        ({"loss": lambda z: max(z, 0)}, TypeError, "loss must be a function .* jax.numpy"),
        (
            {"teacher": rf.Regression()},
            ValueError,
            "loss 'hinge' is for classification only.*'lad'",
        ),
        ({"teacher": "sign"}, TypeError, "teacher must be"),
        ({"features": rf.Isotropic}, TypeError, "features must be"),
        ({"activation": "rellu"}, ValueError, "activation must be one of"),
        ({"activation": rf.Moments(1, 0, 0)}, ValueError, "activation must have a finite variance"),
        ({"activation": lambda x: jnp.exp(x * x)}, ValueError, "activation must have a finite var"),
        ({"ensemble": [1, 0]}, ValueError, "ensemble must be finite and above 0"),
        ({"link": jnp.tanh}, ValueError, r"link must give a probability in \[0, 1\]"),
        ({"fit_intercept": "no"}, TypeError, "fit_intercept must be True or False"),
        ({"rigde": 1}, TypeError, "no 'rigde'"),
    ],
)
def test_a_bad_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        PROBLEM.replace(**changes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [0.7, 0.7]), "alignment must sum to at most 1"),
        (([1, 2], [0.5]), "one entry for each group"),
        (([0, 0], [0.5, 0.5]), "eigenvalues must include one above 0"),
        ((1, 1), "eigenvalues must be a list"),
    ],
)
def test_a_bad_covariance_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        rf.Covariance(*arguments)


def test_input_as_users_write_it():
    widths = pd.Series([1, 2, 3], dtype="float32")
    casual = rf.Problem(
        rf.Classification(" Sign"), rf.RandomFeatures("ReLU", widths), "Hinge", jnp.array(2), 0.1, 0
    )
    assert jax.tree.structure(casual) == jax.tree.structure(PROBLEM)
    for ours, clean in zip(jax.tree.leaves(casual), jax.tree.leaves(PROBLEM), strict=True):
        assert ours.dtype == np.float64 and np.array_equal(ours, clean)


def test_problems_are_immutable():
    ridge = np.ones(3)
    problem = PROBLEM.replace(ridge=ridge)
    ridge[0] = 5
    assert problem.ridge[0] == 1
    with pytest.raises(AttributeError):
        problem.ridge = 2


def test_problems_index_like_arrays():
    problem = PROBLEM.replace(
        features=rf.Covariance([[1, 2], [3, 4]], [0.5, 0.5]), ridge=[[1], [2], [3]]
    )
    assert problem.shape == (3, 2) and len(problem) == 3
    assert problem[..., 1].shape == (3,) and problem[None].shape == (1, 3, 2)
    assert list(problem[2, 1].features.eigenvalues) == [3, 4] and problem[2, 1].ridge == 3


def clipped(x, low):
    return jnp.maximum(x, low)


def test_problems_can_be_pickled():
    problem = PROBLEM.replace(activation=jax.tree_util.Partial(clipped, low=0.5))
    copy = pickle.loads(pickle.dumps(problem))
    assert repr(copy) == repr(problem) and copy.features.activation(0.1) == 0.5


def test_single_precision_is_refused():
    with jax.enable_x64(False), pytest.raises(RuntimeError, match="JAX_ENABLE_X64"):
        rf.predict(PROBLEM)


def test_a_huge_batch_is_refused_at_once():
    with pytest.raises(ValueError, match="at most 100,000,000 points"):
        rf.predict(PROBLEM.replace(ridge=np.ones((10**4, 1, 1)), flip=np.zeros((10**4, 1))))
