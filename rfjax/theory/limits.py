"""How well anything can learn: bounds on the correlation, and the Bayes error.

All three rest on one function. A learner whose prediction has the correlation √q with the
teacher's field knows the field up to a variance 1 − q, and L(q) is the share of that variance
which one more label explains. With α samples per dimension on isotropic features, q solves

    Bayes:  q = αL          tight bound:  q(1 − L) = (α − 1)L          Fisher:  q(1 − L) = 1 − 1/α

The bounds are usually written with the Fisher information I of σh + sy. They are the same
equations, at q = 1/(1 + σ²) and I = q(1 + L/σ²), in a form that does not cancel. The unknown here
is log σ², which resolves q near both 0 and 1.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import sigmoid, softplus

from rfjax.model.checks import POSITIVE, Interval, as_name, as_numbers, brief, common_shape
from rfjax.model.functions import Function
from rfjax.model.part import pointwise
from rfjax.model.problem import Problem, require_problem
from rfjax.model.teachers import Classification, Regression
from rfjax.numerics.arrays import Array, zero_where
from rfjax.numerics.breaks import GRID
from rfjax.numerics.quadrature import Rule
from rfjax.numerics.roots import crossings, increasing_root
from rfjax.theory.scope import Query, answer, as_classification, vanishes

_RULE = Rule(16)
_LABELS = np.array([[-1.0], [1.0]])
# Values of log σ². At the ends, q is 0 or 1 to rounding error, even under a square root.
_SCAN = np.r_[-80.0, np.linspace(-8.0, 6.0, 15), 80.0]
_OVERDETERMINED = Interval(1.0, closed=False)


def _knowledge(log_ratio: Array) -> tuple[Array, Array]:
    """√q and √(1 − q): given a standardised prediction t, the field is lean·t + doubt·ζ."""
    return jnp.sqrt(sigmoid(-log_ratio)), jnp.sqrt(sigmoid(log_ratio))


def _explained(teacher: Classification, log_ratio: Array) -> Array:
    """L, for a learner that sees the labels through its margins t = y·prediction."""
    lean, doubt = _knowledge(log_ratio)
    steps = teacher.step_edges(doubt) / lean
    t, dt = _RULE.normal(steps, -steps)
    chance, lift = teacher.chance(_LABELS, _LABELS * lean * t, doubt)
    density, slope = chance.sum(0) + 1e-30, (_LABELS * lift).sum(0)
    if not teacher.noisy:
        return dt @ (slope**2 / density) + 1e-100
    # A label seen as 1 + noise·ε > 0 is less likely to stem from −1 than from 1, by these odds.
    noise = jnp.maximum(teacher.noise, 1e-3)
    edges = _RULE.normal_edges(np.array([0.0, 2.0, 6.0]) * noise - 1 / noise)
    e, de = _RULE.normal_panels(jnp.maximum(edges, -1 / noise))
    odds = jnp.exp(-2 * (1 / noise + e) / noise)[:, None]
    return de @ ((1 - odds) ** 2 * slope**2 / (density + (2 - density) * odds)) @ dt + 1e-100


def _least_root(excess: Callable[[Array], Array]) -> Array:
    """The least log σ² at which `excess` rises through 0, or the end of the range that is nearest.

    There is one root for the named links. A link that is flat or folded near 0 can have several.
    """

    def solve(function: Callable[[Array], Array], _: Array) -> Array:
        first = jnp.argmax(jnp.append(lax.map(function, _SCAN[1:-1]) > 0, True))
        low, high = jnp.asarray(_SCAN)[first], jnp.asarray(_SCAN)[first + 1]
        return increasing_root(function, low, high, jnp.clip(0.0, low, high))

    def divide(linear: Callable[[Array], Array], tangent: Array) -> Array:
        # Where learning is exact the equation is flat, and its root stays at the end.
        slope = linear(jnp.ones(()))
        return tangent * (slope > 1e-12) / jnp.maximum(slope, 1e-12)

    return lax.custom_root(excess, jnp.zeros(()), solve, divide)


def _fisher_information(query: Query) -> Array:
    variance = query.value**2
    return (1 + _explained(query.teacher, jnp.log(variance)) / variance) / (1 + variance)


def _fisher_bound(query: Query) -> Array:
    def excess(log_ratio: Array) -> Array:
        explained = _explained(query.teacher, log_ratio)
        return jnp.log((jnp.exp(log_ratio) + explained) * (query.value - 1) / (1 - explained))

    return _knowledge(_least_root(excess))[0]


def _tight_bound(query: Query) -> Array:
    # The bound is linear in ½ − flip, and has that slope only just short of ½.
    flip = query.teacher.flip
    teacher = query.teacher.unchecked(flip=flip - jnp.where(flip == 0.5, 1e-12, 0.0))

    def excess(log_ratio: Array) -> Array:
        explained = _explained(teacher, log_ratio)
        return softplus(log_ratio) + jnp.log(explained * (query.value - 1) / (1 - explained))

    return zero_where(flip == 0.5, _knowledge(_least_root(excess))[0])


def _best_learner(query: Query, information: Callable[[Array], Array]) -> Array:
    """The Bayes learner's log σ², where a label has the Fisher information `information` there."""

    def excess(log_ratio: Array) -> Array:
        found, missed = query.spectrum.learnable(query.value * information(log_ratio))
        return log_ratio + jnp.log(jnp.maximum(found, 1e-100) / missed)

    return _least_root(excess)


def _bayes_regression(query: Query) -> Array:
    power, noise = query.teacher.signal**2, query.teacher.noise**2
    missed = sigmoid(_best_learner(query, lambda x: power / (power * sigmoid(x) + noise + 1e-100)))
    return power * zero_where(missed < 1e-30, missed)


def _bayes_classification(query: Query) -> Array:
    teacher = query.teacher
    lean, doubt = _knowledge(_best_learner(query, lambda x: _explained(teacher, x) / sigmoid(x)))

    def chances(t: Array) -> Array:
        return teacher.chance(_LABELS, lean * t, doubt)[0]

    # The best guess is the likelier label. It changes at 0, and elsewhere if the link is folded.
    turns = crossings(lambda t: chances(t)[:1].T - 0.5, jnp.linspace(0.01, 7.0, 29), 3)
    t, dt = _RULE.normal(teacher.step_edges(doubt) / lean, turns, -turns)
    return dt @ chances(t).min(0) / dt.sum()


@pointwise
def _asymmetry(link: Function) -> Array:
    x = GRID[np.abs(GRID) < 30]
    gap = jnp.abs(link(x) + link(-x) - 1).max()
    return jnp.where(gap > 1e-9, gap, 0.0)


def _on_margins(teacher: Classification, name: str, value: Array, allowed: Interval) -> Query:
    """The query for a limit that follows from the law of s·y."""
    teacher, value = as_classification(teacher), as_numbers(name, value, allowed)
    common_shape([("teacher", teacher.shape), (name, value.shape)])
    clean = vanishes(teacher.noise, "noise must be 0, since this holds for labels ±1; got {:g}")
    return Query(teacher, None, value, teacher.in_range() & allowed.contains(value) & clean)


def fisher_information(teacher: Classification, spread: Array) -> jax.Array:
    """The Fisher information I of spread·h + s·y, with h standard normal.

    spread²·I rises from 0 to 1 (Figure 2 of Taheri, Pedarsani and Thrampoulidis), and the paper's
    bound on the correlation is 1/√(1 + spread²) where it meets 1/`samples_per_dim`.

    Parameters
    ----------
    teacher : Classification
        Without `noise`.
    spread : array_like
        Above 0: the paper's σ, which is `orthogonal_norm` over `overlap`.
    """
    return answer(_fisher_information, _on_margins(teacher, "spread", spread, POSITIVE))


def correlation_bound(
    teacher: Classification, samples_per_dim: Array, kind: str = "tight"
) -> jax.Array:
    """The most `correlation` that a convex loss with one finite unpenalised minimiser can reach.

    It holds on isotropic features without an intercept. Max-margin and ridge fits can exceed it.
    It batches and differentiates as `predict` does.

    Parameters
    ----------
    teacher : Classification
        Without `offset` or `noise`.
    samples_per_dim : array_like
        Above 1.
    kind : "tight" or "fisher"
        "fisher" is the looser bound of Taheri, Pedarsani and Thrampoulidis's one-bit paper
        (equation 16), and "tight" that of their later paper on binary models.

    Examples
    --------
    >>> import rfjax as rf
    >>> round(float(rf.correlation_bound(rf.Classification(flip=0.1), 4)), 4)
    0.8479
    """
    bounds = {"tight": _tight_bound, "fisher": _fisher_bound}
    bound = bounds[as_name("kind", kind, bounds)]
    query = _on_margins(teacher, "samples_per_dim", samples_per_dim, _OVERDETERMINED)
    centred = vanishes(teacher.offset, "offset must be 0 for a correlation bound, got {:g}")
    return answer(bound, query.unchecked(defined=query.defined & centred))


def bayes_error(problem: Problem) -> jax.Array:
    """The least `test_error` of any learner on the Gaussian equivalent features.

    The teacher's direction is random; under a `Covariance`, it is so within each group. The loss,
    the ridge and the intercept play no part, but the result has the shape of `problem`. It batches
    and differentiates as `predict` does.

    Parameters
    ----------
    problem : Problem
        Its teacher is a `Regression` with the identity link, or a `Classification` without an
        offset and with link(−x) = 1 − link(x), as all the named links have.

    Examples
    --------
    >>> import rfjax as rf
    >>> problem = rf.Problem(rf.Regression(noise=0.5), rf.Isotropic(), "squared", 1.5, ridge=1)
    >>> round(float(rf.bayes_error(problem)), 6)
    0.25
    """
    require_problem(problem)
    teacher, defined = problem.teacher, problem.in_range() & np.ones(problem.shape, bool)
    if isinstance(teacher, Classification):
        error = _bayes_classification
        defined = defined & vanishes(
            teacher.offset, "offset must be 0 for the Bayes error of class labels, got {:g}"
        )
        if not isinstance(teacher.link, str):
            defined = defined & vanishes(
                _asymmetry(teacher.link),
                "link must have link(−x) = 1 − link(x) for the Bayes error, but is off by {:.3g}",
            )
    elif isinstance(teacher, Regression):
        error = _bayes_regression
        if not teacher.prepared().link.is_identity:
            raise ValueError(
                f"link must be 'identity' for the Bayes error of a regression, got {teacher.link!r}"
            )
    else:
        raise ValueError(
            "teacher must be Regression(...) or Classification(...) for the Bayes error, which "
            f"needs the law of the labels; got {brief(teacher)}"
        )
    query = Query(teacher, problem.features.spectrum(), problem.samples_per_dim, defined)
    return answer(error, query)
