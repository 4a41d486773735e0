"""Every prox against brute force, and what must hold of any prox."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import rfjax as rf
from rfjax.model.links import LINKS
from rfjax.model.losses import as_loss

LOSSES = {
    "squared": ("squared", lambda z: (z - 1) ** 2 / 2),
    "lad": ("lad", lambda z: abs(z - 1)),
    "huber": (rf.losses.Huber(0.3), lambda z: special.huber(0.3, z - 1)),
    "quantile": (rf.losses.Quantile(0.8), lambda z: np.maximum(0.8 * (1 - z), 0.2 * (z - 1))),
    "hinge": ("hinge", lambda z: np.maximum(1 - z, 0)),
    "squared_hinge": ("squared_hinge", lambda z: np.maximum(1 - z, 0) ** 2 / 2),
    "logistic": ("logistic", lambda z: np.logaddexp(0, -z)),
    "exponential": ("exponential", lambda z: np.exp(-z)),
    "custom": (
        lambda z: jnp.abs(z - 0.37) + jnp.maximum(z, 0) ** 2 + jnp.sqrt(1 + z**2),
        lambda z: abs(z - 0.37) + np.maximum(z, 0) ** 2 + np.hypot(1, z),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_prox_is_optimal_and_non_expansive(name):
    given, plain = LOSSES[name]
    loss = as_loss(given, "classification")
    random = np.random.default_rng(0)
    x = np.sort(random.standard_normal((6, 20)) * 10 ** random.uniform(-1, 2, (6, 1)))
    v = 10.0 ** np.array([[-4], [-1], [0], [1], [3], [8]])
    z, g, curvature = map(
        np.asarray, jax.jit(lambda k: k.prox(x, v))(loss.kernel("classification"))
    )
    assert_allclose(loss(z, "classification"), plain(z), rtol=1e-12, atol=1e-15)
    assert_allclose(z + v * g, x, rtol=1e-9, atol=1e-9)
    assert np.all((np.diff(z) >= -1e-12) & (np.diff(z) <= np.diff(x) + 1e-12))
    assert np.all((curvature >= 0) & (curvature * v <= 1 + 1e-12))
    for index in np.ndindex(x.shape):

        def cost(point, i=index):
            return plain(point) + (point - x[i]) ** 2 / (2 * v[i[0], 0])

        best = optimize.minimize_scalar(cost, bounds=z[index] + [-3, 3], options={"xatol": 1e-12})
        assert cost(z[index]) <= best.fun * (1 + 1e-11) + 1e-15


def test_logistic_prox_where_newton_cycles():
    assert_allclose(rf.losses.Logistic().prox(-10.0, 30.0).point, 0.60386, atol=5e-6)


def test_kinks_are_found_and_close_ones_can_be_named():
    def loss(z):
        return jnp.abs(z - 1) + jnp.abs(z - 1.0001) + jnp.maximum(-z - 2.5, 0) ** 2

    kernel = rf.losses.Custom(loss, kinks=[1, 1.0001]).kernel("regression")
    assert_allclose(np.sort(kernel.points[::2]), [-2.5, 1, 1.0001], rtol=1e-13)
    assert_allclose(kernel.minimisers(), [1, 1.0001], rtol=1e-13)


def test_links_against_scipy():
    x = np.linspace(-30, 30, 601)
    assert_allclose(LINKS["logistic"](x), special.expit(x), atol=3e-10, rtol=0)
    assert_allclose(LINKS["probit"](x), special.ndtr(x), rtol=1e-11)
