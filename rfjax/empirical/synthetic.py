"""A simulation's data from Gaussian inputs and a teacher."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.empirical.devices import per_trial, put, repeat
from rfjax.empirical.sources import Draw, Test, fingerprint
from rfjax.model.activations import evaluate
from rfjax.model.features import FeatureMap
from rfjax.model.problem import Problem
from rfjax.model.teachers import Teacher
from rfjax.numerics.arrays import Array
from rfjax.numerics.fusion import stored

_TEST_BLOCK = 500
_NOISE_BLOCK = 64
_POINT_BLOCK = 32


class Synthetic(NamedTuple):
    """Standard normal inputs, labelled by the problem's teacher."""

    dim: int
    seed: int
    gaussian: bool
    test_samples: int

    def size(self, point: Problem) -> tuple[int, int]:
        size = round(float(point.samples_per_dim) * self.dim), point.features.width(self.dim)
        for count, name in zip(size, ("samples", "features"), strict=True):
            if count < 1:
                raise ValueError(
                    f"dim must be large enough for {name}_per_dim × dim to round to at least 1, "
                    f"got {self.dim}"
                )
        return size

    def family(self, point: Problem) -> Hashable:
        return fingerprint(point.features.family())

    def extra_bytes(self, shape: tuple[int, int]) -> float:
        test_rows = min(self.test_samples, _TEST_BLOCK)
        return 16.0 * (self.dim * (sum(shape) + test_rows) + test_rows * shape[1])

    def draw(self, widest: Problem, trials: Sequence[int], shape: tuple[int, int]) -> Draw:
        return _SyntheticDraw(self, widest, trials, shape)


class _Inputs(NamedTuple):
    """Independent draws for each row: its input, and what its teacher needs."""

    inputs: Array
    unseen: Array
    uniform: Array
    normal: Array


def _field(feature_map: FeatureMap, rows: _Inputs) -> Array:
    unseen = 1 - feature_map.direction @ feature_map.direction
    return rows.inputs @ feature_map.direction + _root(unseen, 1e-12) * rows.unseen


def _root(variance: Array, floor: float = 0.0) -> Array:
    return jnp.sqrt(jnp.where(variance <= floor, 0.0, variance))


def _apply(feature_map: FeatureMap, inputs: Array) -> Array:
    mixing, activation = feature_map.mixing, feature_map.activation
    mixed = inputs * mixing if mixing.ndim == 1 else inputs @ mixing.T
    return (mixed if activation is None else evaluate(activation, mixed)) + feature_map.mean


@per_trial
def _training_set(
    feature_map: FeatureMap, rows: _Inputs, noise: Array | None
) -> tuple[Array, Array]:
    features = _apply(feature_map, rows.inputs)
    features = features if noise is None else features + feature_map.noise * noise
    return stored(features), _field(feature_map, rows)  # which then overwrite the product


@per_trial
def _labels(teacher: Teacher, field: Array, uniform: Array, normal: Array) -> Array:
    return teacher.labels(field, uniform, normal)[1]


@per_trial
def _moments(feature_map: FeatureMap, weights: Array, intercepts: Array) -> tuple[Array, ...]:
    """The overlap, orthogonal norm and intercept of predictions from Gaussian features."""
    mixing, direction = feature_map.mixing, feature_map.direction
    linear = weights * mixing if mixing.ndim == 1 else weights @ mixing
    overlap, unseen = linear @ direction, _root(1 - direction @ direction, 1e-12)
    variance = ((linear - overlap[:, None] * direction) ** 2).sum(1) + (overlap * unseen) ** 2
    variance += feature_map.noise**2 * (weights**2).sum(1)
    return overlap, jnp.sqrt(variance), intercepts + feature_map.mean * weights.sum(1)


@per_trial
def _exact_error(teachers: Teacher, *moments: Array) -> Array:
    return jax.lax.map(lambda p: p[0].test_error(*p[1:]), (teachers, *moments), batch_size=16)


@per_trial
def _test_sums(
    feature_map: FeatureMap,
    rows: _Inputs,
    counted: Array,
    teachers: Teacher,
    weights: list[Array],
    intercepts: Array,
) -> Array:
    """For each point, the sums of its error and of the products of 1, s and its prediction.

    `weights` come in blocks of columns, each without the leading points that are too narrow for it.
    """
    field, linear, left = _field(feature_map, rows), jnp.zeros((len(intercepts), len(counted))), 0
    for block in weights:
        mixing = feature_map.mixing[left : (left := left + block.shape[1])]
        part = block @ _apply(feature_map._replace(mixing=mixing), rows.inputs).T
        linear += jnp.pad(part, [(len(linear) - len(block), 0), (0, 0)])

    def error(teacher: Teacher, prediction: Array) -> Array:
        labels = teacher.labels(field, rows.uniform, rows.normal)[0]
        return teacher.error(labels, teacher.read(prediction))

    errors = jax.vmap(error)(teachers, linear + intercepts[:, None])
    terms = errors, field, linear, field**2, field * linear, linear**2
    return jnp.stack(jnp.broadcast_arrays(*(term @ counted for term in terms)))


class _SyntheticDraw:
    """Every array has a random stream of its own and is filled row by row, so sizes nest."""

    def __init__(
        self, source: Synthetic, widest: Problem, trials: Sequence[int], shape: tuple[int, int]
    ) -> None:
        self.source, self.trials = source, trials
        rows, columns = shape
        maps = [widest.features.draw(source.dim, r, source.gaussian) for r in self._streams(0)]
        maps = jax.tree.map(lambda *leaves: np.stack(leaves), *maps)
        # A diagonal mixing pads its inputs along with its features.
        self.dim = columns if maps.mixing.ndim == 2 else source.dim
        mixing, direction = _pad(maps.mixing, columns), _pad(maps.direction, self.dim)
        self.map = maps._replace(mixing=put(mixing), direction=direction)

        noise = None
        if np.any(maps.noise):
            if maps.activation is not None:
                raise ValueError("features may draw an activation or noise, but not both")
            blocks = range(math.ceil(columns / _NOISE_BLOCK))
            parts = [_normal(self._streams(1, block), rows, _NOISE_BLOCK) for block in blocks]
            noise = np.concatenate(parts, -1)[..., :columns]
        self.rows = self._inputs([self._streams(2, part) for part in range(4)], rows)
        self.features, self.field = _training_set(self.map, self.rows, noise)

    def _streams(self, purpose: int, part: int = 0) -> list[np.random.Generator]:
        seeds = (
            np.random.SeedSequence(self.source.seed, spawn_key=(trial, purpose, part))
            for trial in self.trials
        )
        return [np.random.Generator(np.random.SFC64(seed)) for seed in seeds]

    def _inputs(self, streams: list[list[np.random.Generator]], rows: int) -> _Inputs:
        inputs = _pad(_normal(streams[0], rows, self.source.dim), self.dim, axis=2)
        uniform = np.stack([random.random(rows) for random in streams[2]])
        return _Inputs(inputs, _normal(streams[1], rows), uniform, _normal(streams[3], rows))

    def labels(self, point: Problem, rows: int) -> np.ndarray:
        teacher = repeat(point.teacher, len(self.trials))
        return np.asarray(_labels(teacher, self.field, self.rows.uniform, self.rows.normal))[
            :, :rows
        ]

    def test(self, points: Sequence[Problem], weights: np.ndarray, intercepts: np.ndarray) -> Test:
        count = _POINT_BLOCK * math.ceil(len(points) / _POINT_BLOCK)
        teachers = [point.teacher for point in points] + [points[0].teacher] * (count - len(points))
        teachers = repeat(jax.tree.map(lambda *leaves: np.array(leaves), *teachers), len(weights))
        weights, intercepts = _pad(weights, count), _pad(intercepts, count)
        if self.map.activation is None:
            moments = _moments(self.map, weights, intercepts)
            test = Test(_exact_error(teachers, *moments), *moments)
        else:
            test = self._sample_test(teachers, weights, intercepts)
        return Test(*(np.asarray(values)[:, : len(points)] for values in test))

    def _sample_test(self, teachers: Any, weights: np.ndarray, intercepts: np.ndarray) -> Test:
        """Measure on fresh inputs, through the real activation."""
        samples, streams = self.source.test_samples, [self._streams(3, part) for part in range(4)]
        block, sums = min(samples, _TEST_BLOCK), np.zeros(())
        blocks = _staircase(weights)
        for first in range(0, samples, block):
            counted = repeat(1.0 * (first + np.arange(block) < samples), len(weights))
            rows = self._inputs(streams, block)
            sums = sums + np.asarray(
                _test_sums(self.map, rows, counted, teachers, blocks, intercepts)
            )
        return Test.from_means(np.moveaxis(sums, 1, 0) / samples, intercepts)


def _staircase(weights: np.ndarray) -> list[Array]:
    """Blocks of columns. The points come narrowest first, so later blocks start with zeros."""
    step = max(weights.shape[1] // 8, _POINT_BLOCK)  # a coarse one, so that few shapes compile
    blocks = np.array_split(weights, 4 if weights.shape[1] > 4 * _POINT_BLOCK else 1, 2)
    return [put(block[:, block.any((0, 2)).argmax() // step * step :]) for block in blocks]


def _normal(streams: list[np.random.Generator], *shape: int) -> np.ndarray:
    values = np.empty((len(streams), *shape))
    for random, own in zip(streams, values, strict=True):
        random.standard_normal(out=own)
    return values


def _pad(values: np.ndarray, size: int, axis: int = 1) -> np.ndarray:
    if values.shape[axis] == size:
        return values
    return np.pad(values, [(0, (size - n) * (i == axis)) for i, n in enumerate(values.shape)])
