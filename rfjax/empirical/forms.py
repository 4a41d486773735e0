"""The linear algebra of one fit, in the space of the features or in that of the samples.

Both forms minimise Σ loss + (penalty/2)‖w‖², and neither knows the loss: they see only its slope g
and curvature D at each row. Their coefficients end with the intercept.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from rfjax.numerics.arrays import Array

SINGLE = jnp.float32


class Method(IntEnum):
    """Ways to solve a Newton system, from the cheapest to the surest."""

    CONJUGATE_GRADIENTS = 0
    SINGLE_CHOLESKY = 1
    DOUBLE_CHOLESKY = 2


class Model(NamedTuple):
    """What one Newton step minimises, and to what relative accuracy."""

    slope: Array
    curvature: Array
    penalty: Array
    has_intercept: Array
    accuracy: Array


def gram(rows: Array) -> Array:
    """rows·rowsᵀ. The barrier keeps this layout, in which a CPU is twice as fast."""
    rows = lax.optimization_barrier(rows)
    return rows @ rows.T


def cholesky_solve(matrix: Array, right: Array) -> Array:
    factor = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    solution = right.astype(matrix.dtype)[:, None]
    for transpose in (False, True):
        solution = lax.linalg.triangular_solve(
            factor, solution, left_side=True, lower=True, transpose_a=transpose
        )
    return solution[:, 0].astype(float)


class System(NamedTuple):
    """The positive definite system `matrix(dtype)` x = `right`."""

    matrix: Callable[[type], Array]
    times: Callable[[Array], Array]  # the product with a vector, in single precision
    diagonal: Callable[[], Array]
    right: Array
    # Whether x, with this residual and preconditioned residual, is close enough.
    solved: Callable[[Array, Array, Array], Array]

    def solve(self, method: Method) -> tuple[Array, Array]:
        """The solution, and whether the method was good enough."""
        if method == Method.DOUBLE_CHOLESKY:
            return cholesky_solve(self.matrix(float), self.right), jnp.array(True)
        if method == Method.SINGLE_CHOLESKY:
            size = jnp.abs(self.right).max() + 1e-300
            x = size * cholesky_solve(self.matrix(SINGLE), self.right / size)
            residual = self.right - self.times(x)
            return x, self.solved(x, residual, residual / self.diagonal())
        return self._conjugate_gradients()

    def _conjugate_gradients(self) -> tuple[Array, Array]:
        """Give up at the cost of about one factorisation."""
        diagonal = self.diagonal()

        def step(state: tuple) -> tuple:
            x, residual, direction, _, count = state
            image, energy = self.times(direction), residual @ (residual / diagonal)
            length = energy / (direction @ image + 1e-300)
            x, residual = x + length * direction, residual - length * image
            scaled = residual / diagonal
            direction = scaled + (residual @ scaled) / (energy + 1e-300) * direction
            return x, residual, direction, self.solved(x, residual, scaled), count + 1

        start = (jnp.zeros_like(self.right), self.right, self.right / diagonal, False, 0)
        budget = len(self.right) // 12 + 5
        x, _, _, solved, _ = lax.while_loop(lambda s: ~s[3] & (s[4] < budget), step, start)
        return x, solved


def _in_single(product: Callable[[Array], Array], vector: Array) -> Array:
    """A linear `product` in single precision, on a vector of any scale."""
    size = jnp.abs(vector).max() + 1e-300
    return size * product((vector / size).astype(SINGLE)).astype(float)


class Primal(NamedTuple):
    """The coefficients are (w, b). `energy` holds the squared norms of the columns."""

    features: Array
    single: Array
    energy: Array

    @classmethod
    def of(cls, features: Array) -> "Primal":
        return cls(features, features.astype(SINGLE), (features**2).sum(0))

    def predict(self, coefficients: Array) -> Array:
        return self.features @ coefficients[:-1] + coefficients[-1]

    def inner(self, first: Array, second: Array, second_prediction: Array) -> Array:
        """The inner product of the weights behind two sets of coefficients."""
        return first[:-1] @ second[:-1]

    def stationarity(
        self, coefficients: Array, slope: Array, penalty: Array
    ) -> tuple[Array, Array]:
        """‖penalty·w + Xᵀg‖², and the largest cosine between g and a column."""
        pull = slope @ self.features
        gradient = penalty * coefficients[:-1] + pull
        cosines = jnp.abs(pull) / jnp.sqrt(self.energy * (slope @ slope) + 1e-300)
        return gradient @ gradient, cosines.max()

    def has_full_rank(self, present: Array, one: Array) -> Array:
        """Whether the columns, and the intercept's, are far from dependent on the given rows."""
        columns = jnp.vstack([self.features.T, jnp.full(len(present), one)]) * present
        matrix = gram(columns) + jnp.diag(jnp.append(self.energy == 0, 1 - one))
        pivots = jnp.diag(jnp.linalg.cholesky(matrix)) ** 2
        return (pivots > 1e-6 * jnp.diag(matrix)).all()

    def newton(self, coefficients: Array, model: Model, method: Method) -> tuple[Array, Array]:
        """Solve (penalty + XᵀDX) δ = −gradient, with a last column of ones for the intercept."""
        slope, curvature, penalty, one, accuracy = model
        gradient = jnp.append(
            penalty * coefficients[:-1] + slope @ self.features, one * slope.sum()
        )
        damping = jnp.where(
            curvature.sum() > 0, 0.0, len(slope) * penalty / (self.energy.sum() + 1e-300)
        )
        # Columns that are not there get a 1, which leaves their coefficients at 0.
        shift = jnp.append(jnp.where(self.energy > 0, penalty, 1.0), 1 - one + one * damping)

        def matrix(dtype: type) -> Array:
            features = self.single if dtype is SINGLE else self.features
            columns = jnp.vstack([features.T, jnp.full(len(slope), one, dtype)])
            hessian = gram(columns * jnp.sqrt(curvature).astype(dtype))
            return hessian + jnp.diag(shift.astype(dtype))

        def times(step: Array) -> Array:
            pulls = curvature * (_in_single(lambda x: self.single @ x, step[:-1]) + one * step[-1])
            pulled = _in_single(lambda x: x @ self.single, pulls)
            return shift * step + jnp.append(pulled, one * pulls.sum())

        def diagonal() -> Array:
            return shift + jnp.append(self.energy * curvature.mean(), one * curvature.sum())

        def solved(step: Array, residual: Array, scaled: Array) -> Array:
            return residual @ scaled <= accuracy**2 * (gradient @ (gradient / diagonal()))

        return System(matrix, times, diagonal, -gradient, solved).solve(method)


class Dual(NamedTuple):
    """The coefficients are (a, b), with w = Xᵀa. Only the Gram matrix K = XXᵀ is needed."""

    gram: Array
    single: Array

    @classmethod
    def of(cls, gram: Array) -> "Dual":
        return cls(gram, gram.astype(SINGLE))

    def predict(self, coefficients: Array) -> Array:
        return self.gram @ coefficients[:-1] + coefficients[-1]

    def inner(self, first: Array, second: Array, second_prediction: Array) -> Array:
        """The inner product of the weights behind two sets of coefficients."""
        return first[:-1] @ (second_prediction - second[-1])

    def stationarity(
        self, coefficients: Array, slope: Array, penalty: Array
    ) -> tuple[Array, Array]:
        """‖penalty·w + Xᵀg‖². This form sees no columns, so it claims the worst cosine."""
        residual = penalty * coefficients[:-1] + slope
        return jnp.abs(residual @ (self.gram @ residual)), jnp.ones(())

    def newton(self, coefficients: Array, model: Model, method: Method) -> tuple[Array, Array]:
        """Solve penalty·(a + δa) + g + D(Kδa + δb) = 0, made symmetric by δa = plain + √D·x."""
        slope, curvature, penalty, one, accuracy = model
        a, root, norms = coefficients[:-1], jnp.sqrt(curvature), jnp.diag(self.gram)
        residual = penalty * a + slope
        total = curvature.sum()
        # The intercept's step is lightly damped, which makes it a term of rank one in K.
        lift = one * (10 * norms.mean() + jnp.where(total > 0, 1e4 * penalty / total, 0.0))
        # Rows without curvature decouple. Treating all rows so would cancel at a small penalty.
        curved = curvature * (norms + lift) > 1e-3 * penalty
        plain = jnp.where(curved, 0.0, -residual / penalty)
        moved = self.gram @ plain + lift * (a + plain).sum()
        right = -jnp.where(curved, residual / root, 0.0) - root * moved

        def matrix(dtype: type) -> Array:
            gram = self.single if dtype is SINGLE else self.gram
            scale = (root / jnp.sqrt(penalty)).astype(dtype)
            return scale[:, None] * (gram + lift.astype(dtype)) * scale + jnp.eye(
                len(a), dtype=dtype
            )

        def times(x: Array) -> Array:
            pulled = _in_single(lambda x: self.single @ x, root * x) + lift * (root @ x)
            return x + root * pulled / penalty

        # The step's error, in the Hessian's norm, is at most the residual of this system.
        gradient = _in_single(lambda x: self.single @ x, residual) + one * lift * slope.sum()

        def solved(x: Array, left: Array, _: Array) -> Array:
            decrement = -gradient @ (plain + root * x) - lift * slope.sum() * a.sum()
            return penalty**2 * (left @ left) <= accuracy**2 * decrement

        system = System(
            matrix, times, lambda: 1 + curvature * norms / penalty, right / penalty, solved
        )
        x, good = system.solve(method)
        step = plain + root * x
        return jnp.append(step, lift * (a + step).sum()), good


Form = Primal | Dual
