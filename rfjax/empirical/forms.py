"""The linear algebra of one fit, in the space of the features or in that of the samples.

Both forms minimise Σ loss + (penalty/2)‖w‖², and neither knows the loss: they see only its slope g
and curvature D at each row. Their coefficients end with the intercept.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp

from rfjax.empirical.devices import per_trial
from rfjax.empirical.linear import (
    Linear,
    Method,
    cholesky,
    conjugate_gradients,
    on_curved_rows,
    single,
    weighted_gram,
)
from rfjax.numerics.arrays import Array

# A sample of this many rows for each column gives a Hessian good enough to precondition with.
_SAMPLE = 6

# From the coefficients and the slopes to a Newton step, and whether its method was good enough.
Newton = Callable[[Array, Array], tuple[Array, Array]]


class Primal(NamedTuple):
    """The coefficients are (w, b). `energy` holds the squared norms of the columns."""

    features: Array
    single: Array
    energy: Array

    def predict(self, coefficients: Array) -> Array:
        return self.features @ coefficients[:-1] + coefficients[-1]

    def inner(self, first: Array, second: Array, second_prediction: Array) -> Array:
        """The inner product of the weights behind two sets of coefficients."""
        return first[:-1] @ second[:-1]

    def stationarity(self, coefficients: Array, slope: Array, penalty: Array) -> list[Array]:
        """‖penalty·w + Xᵀg‖², and the sum over the columns x of (x·g)²/‖x‖²."""
        pull = slope @ self.features
        gradient = penalty * coefficients[:-1] + pull
        return [gradient @ gradient, pull @ (pull / (self.energy + 1e-300))]

    def has_full_rank(self, present: Array, one: Array) -> Array:
        """Whether the columns, and the intercept's, are far from dependent on the given rows."""
        matrix = _hessian(self.features, present, one, jnp.append(self.energy == 0, 1 - one))
        return (jnp.diag(jnp.linalg.cholesky(matrix)) ** 2 > 1e-6 * jnp.diag(matrix)).all()

    def newton(
        self, curvature: Array, penalty: Array, one: Array, method: Method, forcing: Array = 0.0
    ) -> Newton:
        """Prepare to solve (penalty + XᵀDX) δ = −gradient. `one` is 1 with an intercept, or 0.

        `forcing` is the relative accuracy that an iterative method needs.
        """
        root, total = jnp.sqrt(curvature), curvature.sum()
        # A coefficient on which nothing depends gets a curvature of 1, and so stays put.
        shift = jnp.append(jnp.where(self.energy > 0, penalty, 1.0), one * total == 0)

        def hessian(rows: Array = slice(None)) -> Array:
            return _hessian(self.features[rows], root[rows], one, shift)

        def times(step: Array) -> Array:
            pulls = curvature * (self.single @ single(step[:-1]) + one * step[-1])
            return shift * step + jnp.append(single(pulls) @ self.single, one * pulls.sum())

        stride = max(1, len(root) // (_SAMPLE * len(shift)))
        diagonal = shift + jnp.append(self.energy * total / len(root), one * total)
        if method == Method.ITERATIVE:
            solve: Linear = partial(jnp.multiply, 1 / diagonal)
        elif method == Method.SINGLE:
            sample = self.single[::stride], single(root[::stride] * stride**0.5)
            solve = cholesky(_hessian(*sample, single(one), single(shift)))
        else:
            sparse = method == Method.SPARSE
            solve = cholesky(on_curved_rows(hessian, curvature) if sparse else hessian())

        def newton(coefficients: Array, slope: Array) -> tuple[Array, Array]:
            pull = slope @ self.features
            right = -jnp.append(penalty * coefficients[:-1] + pull, one * slope.sum())
            if method >= Method.DOUBLE:
                return solve(right), True
            goal = forcing**2 * (right @ (right / diagonal))
            budget = _budget(method, len(shift) / stride**2)
            return conjugate_gradients(
                times, right, solve, lambda _, r: r @ (r / diagonal) <= goal, budget
            )

        return newton


def _budget(method: Method, size: float) -> float:
    """The steps of conjugate gradients that cost about as much as the next method."""
    return 8 + size / 5 if method == Method.ITERATIVE else 20


def _hessian(features: Array, root: Array, one: Array, shift: Array) -> Array:
    return weighted_gram(features, root, one) + shift * jnp.eye(len(shift), dtype=features.dtype)


class Dual(NamedTuple):
    """The coefficients are (a, b), with w = Xᵀa. Only the Gram matrix K = XXᵀ is needed."""

    gram: Array
    single: Array
    energy: Array  # the mean squared norm of a row

    def predict(self, coefficients: Array) -> Array:
        return self.gram @ coefficients[:-1] + coefficients[-1]

    def inner(self, first: Array, second: Array, second_prediction: Array) -> Array:
        """The inner product of the weights behind two sets of coefficients."""
        return first[:-1] @ (second_prediction - second[-1])

    def balance(self, coefficients: Array, penalty: Array) -> Array:
        """The slopes g at which the gradient vanishes."""
        return -penalty * coefficients[:-1]

    def stationarity(self, coefficients: Array, slope: Array, penalty: Array) -> list[Array]:
        """‖penalty·w + Xᵀg‖². This form sees no columns, so it claims the worst of them."""
        residual = penalty * coefficients[:-1] + slope
        return [jnp.abs(residual @ (self.gram @ residual)), jnp.inf]

    def newton(
        self, curvature: Array, penalty: Array, one: Array, method: Method, forcing: Array = 0.0
    ) -> Newton:
        """Prepare penalty·(a + δa) + g + D(Kδa + δb) = 0, made symmetric by δa = plain + √D·x."""
        root, total, exact = jnp.sqrt(curvature), curvature.sum(), method >= Method.DOUBLE
        # The intercept's step is lightly damped, which makes it a term of rank one in K.
        lift = one * (10 * self.energy + jnp.where(total > 0, 1e4 * penalty / total, 0.0))
        # Rows without curvature decouple. Treating all rows so would cancel at a small penalty.
        curved = curvature * (self.energy + lift) > 1e-3 * penalty

        def gram_times(vector: Array) -> Array:
            return self.gram @ vector if exact else self.single @ single(vector)

        def times(x: Array) -> Array:
            return penalty * x + root * (gram_times(root * x) + lift * (root @ x))

        def factorise(gram: Array, root: Array) -> Linear:
            root, ridge, ones = (x.astype(gram.dtype) for x in (root, penalty, lift))
            eye = jnp.eye(len(gram), dtype=gram.dtype)
            return cholesky(root[:, None] * (gram + ones) * root + ridge * eye)

        def solve_on(right: Array, rows: Array) -> Array:
            x = factorise(self.gram[rows][:, rows], root[rows])(right[rows])
            return jnp.zeros_like(right).at[rows].set(x, unique_indices=True)

        if method == Method.ITERATIVE:
            # Most of a row's energy lies in a few large eigenvalues, which cost few steps.
            solve: Linear = partial(jnp.multiply, penalty / (penalty + curvature * self.energy / 5))
        elif method != Method.SPARSE:
            solve = factorise(self.gram if exact else self.single, root)

        def newton(coefficients: Array, slope: Array) -> tuple[Array, Array]:
            a = coefficients[:-1]
            residual = penalty * a + slope
            plain = jnp.where(curved, 0.0, -residual / penalty)
            moved = gram_times(plain) + lift * (a + plain).sum()
            right = -jnp.where(curved, residual / root, 0.0) - root * moved

            if method == Method.SPARSE:
                x, good = on_curved_rows(partial(solve_on, right), curvature), True
            elif exact:
                x, good = solve(right), True
            else:
                # The step's squared error, in the Hessian's norm, is at most that of this system's
                # residual. It should be small beside the decrement, which is affine in x.
                pull = lift * slope.sum()
                gradient = gram_times(residual) + pull
                constant, linear = gradient @ plain + pull * a.sum(), root * gradient

                def solved(x: Array, left: Array) -> Array:
                    return left @ left <= -(forcing**2) * (constant + linear @ x)

                x, good = conjugate_gradients(times, right, solve, solved, _budget(method, len(a)))
            step = plain + root * x
            return jnp.append(step, lift * (a + step).sum()), good

        return newton


Form = Primal | Dual
has_full_rank = per_trial(Primal.has_full_rank)
