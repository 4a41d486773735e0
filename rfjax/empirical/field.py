"""Estimate a data set's spectrum, and the teacher's field s on each of its rows.

s is a linear fit to all the rows, on their whitened principal components. Each octave of
components has its own Gaussian prior, whose variance maximises the evidence (MacKay, 1992), so
nothing is left to tune. `fit` cannot serve here: the priors and the leave-one-out correction both
need the posterior's covariance.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_BLOCK = 2048  # rows that are held in double precision at once
_MAX_STEPS = 30
_LEAST_VARIANCE = 1e-12  # of a prior or of the noise, over that of the labels
_NUDGE = 1e-100  # gives a direction to a fit whose coefficients are all exactly 0


class Components(NamedTuple):
    """Principal components, the largest first: `(row − mean) @ whitening` has unit covariance."""

    eigenvalues: np.ndarray
    mean: np.ndarray
    whitening: np.ndarray

    def scores(self, inputs: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Each block of rows, whitened."""
        return ((rows, (inputs[rows] - self.mean) @ self.whitening) for rows in _blocks(inputs))


class Field(NamedTuple):
    """A linear fit, without its intercept."""

    fitted: np.ndarray
    # How much of each fitted value would go if that row were left out.
    optimism: np.ndarray
    # The posterior mean of each component's squared coefficient.
    power: np.ndarray

    def discounted(self, share: float, labels: np.ndarray) -> np.ndarray:
        """The fitted values less a `share` of their optimism, standardised."""
        # Leaving a row out pushes its value away from its label. Without a signal that would
        # pass for one of the other sign, so stop where the covariance with the labels is 0.
        y = labels - labels.mean()
        if share * self.optimism @ y > (signal := max(self.fitted @ y, 0.0)):
            share = signal / (self.optimism @ y)
        field = self.fitted - share * self.optimism
        return (field - field.mean()) / field.std()


def _blocks(inputs: np.ndarray) -> Iterator[slice]:
    return (slice(first, first + _BLOCK) for first in range(0, len(inputs), _BLOCK))


def principal_components(inputs: np.ndarray, varies: np.ndarray) -> Components:
    """The components with a variance above rounding error, of the columns where `varies`."""
    mean = inputs.mean(0, dtype=np.float64)
    scatter = np.zeros((varies.sum(),) * 2)
    for rows in _blocks(inputs):
        centred = inputs[rows][:, varies] - mean[varies]
        scatter += centred.T @ centred
    # The rank is read from the correlations, where a column's units cannot hide it.
    size = np.sqrt(np.diag(scatter))
    strengths, axes = np.linalg.eigh(scatter / size / size[:, None])
    kept = strengths > 1e-12 * strengths[-1]
    roots, axes, deviation = np.sqrt(strengths[kept]), axes[:, kept], size / np.sqrt(len(inputs))
    _, deviations, turn = np.linalg.svd(deviation[:, None] * axes * roots, full_matrices=False)
    whitening = np.zeros((len(mean), len(roots)))
    whitening[varies] = (axes / roots / deviation[:, None]) @ turn.T
    return Components(np.maximum(deviations, 1e-17 * deviations[0]) ** 2, mean, whitening)


def _likelier_prior(prior: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """One step towards the prior variances of most evidence, from the posterior's moments."""
    octave = np.log2(1 + np.arange(len(prior)) / 4).astype(int)
    determined = np.maximum(np.bincount(octave, 1 - variance / prior), 1e-12)
    return np.maximum(np.bincount(octave, mean**2) / determined, _LEAST_VARIANCE)[octave]


def least_squares(components: Components, inputs: np.ndarray, labels: np.ndarray) -> Field:
    """The fit under Gaussian noise. Its posterior is diagonal, so the rows are read only twice."""
    count, y = len(labels), (labels - labels.mean()) / labels.std()
    moment = sum(y[rows] @ (inputs[rows] - components.mean) for rows in _blocks(inputs))
    covariance = moment @ components.whitening / count
    prior, noise = np.full(len(covariance), 1 / len(covariance)), 1.0
    for _ in range(_MAX_STEPS):
        kept = prior / (prior + noise / count)
        mean, variance = kept * covariance, kept * noise / count
        misfit = max(1 - mean @ (2 * covariance - mean), _LEAST_VARIANCE)
        prior = _likelier_prior(prior, mean, variance)
        noise = misfit * count / (count - 1 - kept.sum())

    fitted, leverage = np.empty((2, count))
    for rows, scores in components.scores(inputs):
        fitted[rows], leverage[rows] = scores @ (mean + _NUDGE), scores**2 @ kept / count
    optimism = leverage * (y - fitted) / np.maximum(1 - 1 / count - leverage, 1e-6)
    return Field(fitted, optimism, mean**2 + variance)


def logistic(components: Components, inputs: np.ndarray, labels: np.ndarray) -> Field:
    """The fit to labels ±1 by Newton's method, with Laplace's approximation to its posterior."""
    count, rank = len(labels), len(components.eigenvalues)
    design = np.ones((count, rank + 1), np.float32)  # the last column is the intercept's
    for rows, scores in components.scores(inputs):
        design[rows, :-1] = scores

    def objective(prediction: np.ndarray, mean: np.ndarray) -> float:
        return np.logaddexp(0, -labels * prediction).sum() + precision @ mean**2 / 2

    prior, mean, prediction = np.full(rank, 1 / rank), np.zeros(rank + 1), np.zeros(count)
    for _ in range(_MAX_STEPS):
        precision = np.append(1 / prior, 1e-9)
        miss = np.exp(-np.logaddexp(0, labels * prediction))
        curvature, hessian = miss * (1 - miss), np.diag(precision)
        for rows in _blocks(design):
            weighted = design[rows] * np.sqrt(curvature[rows, None], dtype=np.float32)
            hessian += weighted.T @ weighted
        posterior = np.linalg.inv(hessian)
        step = posterior @ ((labels * miss).astype(np.float32) @ design - precision * mean)
        change = (design @ step.astype(np.float32)).astype(float)
        if change.std() <= 0.01 * prediction.std():  # far below the fit's own uncertainty
            break
        length, current = 1.0, objective(prediction, mean)
        while objective(prediction + length * change, mean + length * step) > current:
            length /= 2
        mean, prediction = mean + length * step, prediction + length * change
        prior = _likelier_prior(prior, mean[:-1], np.diag(posterior)[:-1])

    # One Newton step away from the fit leaves a row out (Rahnama Rad and Maleki, 2020).
    single = posterior.astype(np.float32)
    doubt = np.concatenate([np.vecdot(design[r] @ single, design[r]) for r in _blocks(design)])
    pull = labels * miss / np.maximum(1 - curvature * doubt, 1e-6)
    optimism = (doubt - 1 / hessian[-1, -1]) * pull
    fitted = np.concatenate([design[r, :-1] @ (mean[:-1] + _NUDGE) for r in _blocks(design)])
    return Field(fitted, optimism, (mean**2 + np.diag(posterior))[:-1])
