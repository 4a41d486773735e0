"""Gauss–Legendre panels, which stay accurate at kinks and steps if their edges lie on them."""

from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.numerics.arrays import Array
from rfjax.numerics.fusion import stored


@cache
def _legendre(order: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2


class Rule(NamedTuple):
    """One term of a composite rule: each panel is cut into `pieces`, and `index` picks one.

    Summing over `index` refines an integral with no change of shape, hence no recompilation.
    In nested integrals the digits of `index`, in base `pieces`, serve one integral each.
    `branch` picks one case of a discrete variable that is summed over too.
    """

    order: int
    pieces: Array = 1
    index: Array = 0
    branch: Array = 0

    def nested(self) -> "Rule":
        """The rule for the next integral of a nest."""
        return self._replace(index=self.index // self.pieces)

    def unit(self) -> tuple[Array, Array]:
        """Nodes and weights on [0, 1]."""
        nodes, weights = _legendre(self.order)
        return (self.index % self.pieces + nodes) / self.pieces, weights / self.pieces

    def normal_edges(self, *extra: Array, shift: Array = 0.0) -> Array:
        """Sorted panel edges for a standard normal variable, with `extra` ones (last axis).

        The range grows with `pieces`, so that refining also tests the truncation. It covers mass
        that lies `shift` deviations out.
        """
        reach = jnp.sqrt(41.0 + 8.0 * self.pieces + lax.stop_gradient(shift) ** 2)
        groups = [reach * np.array([-1.0, 0, 0, 0, 1.0]) + np.array([0, -3.0, 0, 3.0, 0]), *extra]
        if not extra:
            return groups[0]
        batch = jnp.broadcast_shapes(*(jnp.shape(group)[:-1] for group in groups))
        edges = jnp.concatenate([jnp.broadcast_to(g, batch + g.shape[-1:]) for g in groups], -1)
        return sort(jnp.where(jnp.abs(edges) < reach, edges, jnp.where(edges < 0, -reach, reach)))

    def normal(self, *extra: Array, shift: Array = 0.0) -> tuple[Array, Array]:
        """Nodes and weights (last axis) for the mean over a standard normal variable."""
        return self.normal_panels(self.normal_edges(*extra, shift=shift))

    def normal_panels(self, edges: Array) -> tuple[Array, Array]:
        """Nodes and weights for the standard normal density, between sorted `edges`."""
        fractions, weights = self.unit()
        widths = jnp.diff(edges)[..., None]
        nodes = edges[..., :-1, None] + widths * fractions
        nodes, weights = stored((nodes, widths * weights), (*edges.shape[:-1], -1))
        return nodes, weights * normal_pdf(nodes)


def argsort(keys: Array) -> Array:
    """The stable order of the last axis. For few keys, counting beats XLA's sort tenfold."""
    keys, place = lax.stop_gradient(keys), np.arange(keys.shape[-1], dtype=np.int32)
    if len(place) > 160:
        return jnp.argsort(keys)
    mine, other = keys[..., None, :], keys[..., :, None]
    rank = ((other < mine) | ((other == mine) & (place[:, None] < place))).sum(-2, dtype=np.int32)
    return ((rank[..., None] == place) * place[:, None]).sum(-2, dtype=np.int32)


def sort(values: Array, keys: Array = None) -> Array:
    """Sort the last axis, by `keys` if given."""
    order = jnp.broadcast_to(argsort(values if keys is None else keys), values.shape)
    return jnp.take_along_axis(stored(values), order.astype(np.uint32), -1, "promise_in_bounds")


def normal_pdf(t: Array) -> Array:
    x = -t / np.sqrt(2.0)  # as in `normal_cdf`, so that the two share one exponential
    return jnp.exp(-(x * x)) / np.sqrt(2 * np.pi)


def normal_cdf(t: Array) -> Array:
    return 0.5 * lax.erfc(-t / np.sqrt(2.0))
