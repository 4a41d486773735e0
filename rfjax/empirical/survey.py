"""What the solver learns of the labels and of the loss before it sees the features."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from rfjax.empirical.devices import per_trial
from rfjax.empirical.steps import Task
from rfjax.numerics.arrays import Array


class Shape(NamedTuple):
    """A loss's minimisers and infimum, and its mean absolute slope at w = 0."""

    low: Array
    high: Array
    least: Array
    steepness: Array


@per_trial
def survey(task: Task) -> Shape:
    low, high = task.kernel.minimisers()
    least = task.kernel.value(jnp.clip(jnp.clip(0.0, low, high), -1e100, 1e100))
    slopes = jnp.where(task.present, task.kernel.slope(-task.shift), 0.0)
    return Shape(low, high, least, jnp.abs(slopes).sum() / task.present.sum())


def centre_and_size(labels: np.ndarray, centred: bool) -> tuple[np.ndarray, np.ndarray]:
    """The labels' mean, or 0, and their root mean square about it, with outliers pulled in."""
    rows = labels.shape[1]
    middle = np.sort(labels)[:, rows // 2, None] if centred else 0.0
    bulk = 10 * np.sort(abs(labels - middle))[:, rows * 3 // 4, None]
    bulk[bulk == 0] = np.inf
    labels = np.minimum(np.maximum(labels, middle - bulk), middle + bulk)
    level = labels.sum(1) / rows * centred
    spread = labels - level[:, None]
    size = np.sqrt(np.vecdot(spread, spread) / rows)
    return level, size + (size == 0)
