"""The number of samples up to which a training set is linearly separable.

With u the standardised part of the teacher's field that the features see, and h standard normal,
it is the number of independent features over

    min over (c, b)   E[(h + y(cu + b))₋²]

(Candès and Sur, 2020; Remark 2 of Taheri, Pedarsani and Thrampoulidis).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rfjax.model.checks import as_flag, brief
from rfjax.model.features import Features, Isotropic
from rfjax.model.teachers import Classification
from rfjax.numerics.arrays import Array, freeze_unless
from rfjax.numerics.quadrature import Rule, normal_cdf, normal_pdf
from rfjax.theory.scope import Query, answer, as_classification

# Below this the minimum counts as 0: the ray towards it cannot be followed further in float64.
_NO_SHORTFALL = 1e-10
_LABELS = np.array([[-1.0], [1.0]])
_KNEE = np.array([-7.0, -3.0, 0.0, 3.0, 7.0])


def _shortfall(query: Query, line: Array, blur: Array) -> tuple[Array, Array, Array]:
    """E[(h + y(cu + b))₋²] at `line` = (c, b), the Newton step, and what that step would gain."""
    teacher, has_intercept = query.teacher, query.value
    lean, doubt = (jnp.sqrt(share + blur) for share in query.spectrum.visible())
    slope, intercept = lax.stop_gradient(line)
    knee = (_KNEE - intercept) / jnp.where(jnp.abs(slope) > 1e-30, slope, 1e-30)
    u, du = Rule(16).normal(teacher.step_edges(doubt) / lean, knee, 6 * _LABELS[:, 0], shift=6.0)

    # Noise matters only where it changes a label's sign.
    crossed = normal_cdf(-1 / jnp.maximum(teacher.noise, 1e-3))
    mass = du * (crossed + (1 - 2 * crossed) * teacher.chance(_LABELS, lean * u, doubt)[0])
    margin = _LABELS * (line[0] * u + line[1])
    tail = normal_cdf(-margin)
    deficit = normal_pdf(margin) - margin * tail  # E[(h + margin)₋]
    pull, weight = (mass * _LABELS * deficit).sum(0), (mass * tail).sum(0)

    # Centring makes the Hessian diagonal, where it would be singular near a steep, shifted line.
    centre = has_intercept * (weight @ u) / weight.sum()
    forces = jnp.stack([pull @ (u - centre), has_intercept * pull.sum()])
    turn, lift = forces / jnp.stack([weight @ (u - centre) ** 2, weight.sum()])
    step, gain = jnp.stack([turn, lift - centre * turn]), forces[0] * turn + forces[1] * lift
    return jnp.sum(mass * (tail - margin * deficit)), step, gain


def _threshold(query: Query) -> Array:
    fixed = lax.stop_gradient(query)

    def descend(state: tuple) -> tuple:
        line, least, step, gain, count = state
        value, new_step, new_gain = _shortfall(fixed, line + step, 1e-100)
        better = (line + step, value, new_step, new_gain)
        retry = (line, least, step / 2, gain / 2)
        chosen = jax.tree.map(lambda a, b: jnp.where(value < least, a, b), better, retry)
        return *chosen, count + 1

    def unfinished(state: tuple) -> Array:
        _, least, _, gain, count = state
        return (gain > 1e-12 * least) & (least > _NO_SHORTFALL) & (count < 200)

    start = (jnp.zeros(2), 1.0, jnp.zeros(2), 1.0, 0)
    line, least, *_ = lax.while_loop(unfinished, descend, start)
    finite = least > _NO_SHORTFALL
    # The Newton gain carries the minimiser's movement into second derivatives. The blur keeps
    # first ones right where the features see all or nothing, and moves the value by 1e-10.
    query = freeze_unless(finite, query)
    value, _, gain = _shortfall(query, line, 1e-10 * least**2)
    return jnp.where(finite, query.spectrum.rank() / (value - gain), jnp.inf)


def separability_threshold(
    teacher: Classification,
    features: Features = Isotropic(),  # noqa: B008  (it is immutable)
    fit_intercept: bool = False,
) -> jax.Array:
    """The `samples_per_dim` below which the training set is linearly separable.

    Below it, the logistic and exponential losses have no minimiser at ridge 0. It is infinite
    where a hyperplane in the features gives every label. It batches and differentiates as
    `predict` does.

    Parameters
    ----------
    teacher : Classification
    features : Isotropic, RandomFeatures or Covariance
    fit_intercept : bool
        Whether the hyperplane may miss the origin. Features with a mean always allow that.

    Examples
    --------
    >>> import rfjax as rf
    >>> rf.separability_threshold(rf.Classification(flip=[0.0, 0.1, 0.5])).round(3).tolist()
    [inf, 2.992, 2.0]
    """
    teacher = as_classification(teacher)
    if not isinstance(features, Features):
        raise TypeError(
            "features must be RandomFeatures(...), Isotropic() or Covariance(...), "
            f"got {brief(features)}"
        )
    _ = Query(teacher, features, 0.0, 0.0).shape  # a clash is reported under the caller's names
    has_intercept = features.has_mean() | as_flag("fit_intercept", fit_intercept)
    defined = teacher.in_range() & features.in_range()
    return answer(_threshold, Query(teacher, features.spectrum(), 1.0 * has_intercept, defined))
