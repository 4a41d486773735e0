"""A simulation's data from a real data set: train on some of its rows, and test on the others."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rfjax.empirical.devices import put
from rfjax.empirical.sources import Draw, Test
from rfjax.model.data import Rows
from rfjax.model.problem import Problem

_TEST_BLOCK = 2048


class RealRows(NamedTuple):
    """Each trial shuffles the rows, and each point trains on the first of them."""

    rows: Rows
    seed: int

    @classmethod
    def of(cls, rows: Rows, dim: int | None, seed: int, gaussian: bool) -> "RealRows":
        """The source for `simulate`'s arguments."""
        columns = rows.inputs.shape[-1]
        if dim is not None and dim != columns:
            raise ValueError(f"dim must be left out for real data of {columns} columns, got {dim}")
        if gaussian:
            raise ValueError("formulation must be 'features' for real data, got 'gaussian'")
        if rows.shape:
            raise ValueError(f"problem must hold one data set, got a batch of shape {rows.shape}")
        return cls(rows.map_numbers(lambda _, values: np.asarray(values)), seed)

    def size(self, point: Problem) -> tuple[int, int]:
        count, columns = self.rows.inputs.shape
        samples = round(float(point.samples_per_dim) * columns)
        if not 0 < samples < count:
            raise ValueError(
                f"samples must leave some of the data's {count:,} rows to test on, got "
                f"{samples:,}; only predict can go beyond the data"
            )
        return samples, columns

    def family(self, point: Problem) -> Hashable:
        return None

    def extra_bytes(self, shape: tuple[int, int]) -> float:
        return 8.0 * (2 * len(self.rows.labels) + (shape[0] + _TEST_BLOCK) * shape[1])

    def draw(self, widest: Problem, trials: Sequence[int], shape: tuple[int, int]) -> Draw:
        return _Shuffle(self, trials, shape)


class _Shuffle:
    def __init__(self, source: RealRows, trials: Sequence[int], shape: tuple[int, int]) -> None:
        self.source, inputs = source, source.rows.inputs
        seeds = (np.random.SeedSequence(source.seed, spawn_key=(trial,)) for trial in trials)
        self.order = np.stack([np.random.default_rng(s).permutation(len(inputs)) for s in seeds])
        first = self.order[:, : shape[0]]
        features = np.zeros((len(trials), *shape))
        features[:, : first.shape[1], : inputs.shape[1]] = inputs[first]
        self.features = put(features)

    def labels(self, point: Problem, rows: int) -> np.ndarray:
        return self.source.rows.labels[self.order[:, :rows]]

    def test(self, points: Sequence[Problem], weights: np.ndarray, intercepts: np.ndarray) -> Test:
        data = self.source.rows
        count, columns = data.inputs.shape
        trained = np.array([self.source.size(point)[0] for point in points])
        # Moments are taken about the prediction on one row, or a large mean would cancel them.
        origin, weights = data.inputs[0].astype(float), weights[..., :columns]
        level = intercepts + weights @ origin
        sums = np.zeros((6, *level.shape))
        for trial, order in enumerate(self.order):
            for first in range(trained.min(), count, _TEST_BLOCK):
                rows = order[first : first + _TEST_BLOCK]
                held_out = first + np.arange(len(rows)) >= trained[:, None]
                s, y = data.field[rows], data.labels[rows]
                p = weights[trial] @ (data.inputs[rows] - origin).T
                prediction = p + level[trial, :, None]
                error = points[0].teacher.error(y, prediction)
                sums[:, trial] += [
                    np.vecdot(held_out, x) for x in (error, s, p, s * s, s * p, p * p)
                ]
        return Test.from_means(sums / (count - trained), level)
