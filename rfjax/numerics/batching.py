"""Run a function of one point over a batch: in chunks, on every core and every device.

A vmapped loop lasts as long as its slowest point, and each new shape compiles. Chunks of a few
fixed sizes limit both, bound the memory, and let Ctrl-C in between them.
"""

import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rfjax.numerics.arrays import Array, is_traced
from rfjax.numerics.series import moving_part, with_jacobian

_POINTS = PartitionSpec("points")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cores() -> int:
    """The cores that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("points",))


def _chunking(count: int, cost: int) -> tuple[int, int]:
    """A device's share of a chunk, for points that need `cost` times the usual memory, and how
    many devices take one. A batch that is no more than a full share stays on one."""
    sizes = (1, 64) if on_cpu() else (256, 4096, 65536)
    devices = jax.device_count() if count > sizes[1] else 1
    size = next((size for size in sizes if 4 * size * devices >= count), sizes[-1])
    return max(size // cost, 1), devices


def _on_devices(function: Callable[[Any], Array], devices: int, chunk: Any) -> Array:
    mapped = jax.vmap(function)
    if devices == 1:
        return mapped(chunk)
    # The loops end at different times on different devices, which the default check forbids.
    spread = jax.shard_map(
        mapped, mesh=_mesh(), in_specs=_POINTS, out_specs=_POINTS, check_vma=False
    )
    return jax.lax.with_sharding_constraint(spread(chunk), NamedSharding(_mesh(), PartitionSpec()))


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _packed_chunk(
    function: Callable[[Any], Array], devices: int, structure: Any, own: tuple, rows: Array
) -> Array:
    """One chunk, whose numbers come in one matrix because each argument takes time to pass."""
    columns = jnp.split(rows, np.cumsum([math.prod(shape) for shape in own])[:-1], axis=1)
    leaves = [x.reshape(len(rows), *shape) for x, shape in zip(columns, own, strict=True)]
    return _on_devices(function, devices, structure.unflatten(leaves))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _over_chunks(function: Callable[[Any], Array], devices: int, chunks: Any) -> Array:
    return jax.lax.map(partial(_on_devices, function, devices), chunks)


@partial(_over_chunks.defjvp, symbolic_zeros=True)
def _(function: Callable[[Any], Array], devices: int, primals: tuple, tangents: tuple) -> tuple:
    # Each point's Jacobian is made inside the loop. Reversing the loop itself would keep every
    # node in memory, and JAX 0.10 would drop the implicit rules in it from second derivatives.
    moving = moving_part(primals[0], tangents[0])[1]
    direction = jnp.concatenate([d.reshape(*d.shape[:2], 1, -1) for d in moving], -1)
    both = _over_chunks(with_jacobian(function, tangents[0]), devices, *primals)
    values, jacobians = jnp.split(both, [both.shape[-1] // (1 + direction.shape[-1])], -1)
    return values, jnp.sum(jacobians.reshape(*values.shape, -1) * direction, -1)


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _traced_chunks(
    function: Callable[[Any], Array], devices: int, shape: tuple, own: tuple, size: int, points: Any
) -> Array:
    count = math.prod(shape)
    leaves, structure = jax.tree.flatten(points)

    def chunked(leaf: Array, own: tuple[int, ...]) -> Array:
        flat = jnp.broadcast_to(jnp.asarray(leaf, float), shape + own).reshape(count, *own)
        padded = jnp.pad(flat, [(0, -count % size)] + [(0, 0)] * len(own), mode="edge")
        return padded.reshape(-(-count // size), size, *own)

    chunks = jax.tree.unflatten(structure, map(chunked, leaves, own))
    values = _over_chunks(function, devices, chunks)
    return values.reshape(-1, values.shape[-1])[:count].T.reshape(-1, *shape)


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores())


def map_points(
    function: Callable[[Any], Array],
    points: Any,
    shape: tuple[int, ...],
    own: tuple,
    width: int,
    cost: int = 1,
) -> Array:
    """The first `width` of the numbers that `function` returns, as an array (width, *shape).

    Leaf i of the pytree `points` broadcasts to `shape + own[i]`.
    """
    count = math.prod(shape)
    if count == 0:
        return np.zeros((width, *shape))
    share, devices = _chunking(count, cost)
    size = share * devices
    if is_traced(points):
        return _traced_chunks(function, devices, shape, own, size, points)[:width]

    leaves, structure = jax.tree.flatten(points)
    ends = np.cumsum([0, *map(math.prod, own)])
    shared, varying = np.zeros(ends[-1]), []
    for leaf, axes, start, stop in zip(map(np.asarray, leaves), own, ends, ends[1:], strict=False):
        if leaf.size == stop - start:
            shared[start:stop] = leaf.ravel()
        else:
            varying.append((slice(start, stop), np.broadcast_to(leaf, shape + axes)))
    values = np.empty((width, count))

    def run(first: int) -> None:
        rows = np.tile(shared, (size, 1))
        if varying:
            index = np.unravel_index(np.minimum(np.arange(first, first + size), count - 1), shape)
            for columns, leaf in varying:
                rows[:, columns] = leaf[index].reshape(size, -1)
        with jax.core.eval_context():
            chunk = np.asarray(_packed_chunk(function, devices, structure, own, rows))
        values[:, first : first + size] = chunk[: count - first, :width].T

    # XLA runs a chunk's small loops on one core, so on a lone CPU chunks run side by side.
    each: Callable = _threads().map if on_cpu() and devices == 1 and count > size else map
    # Submitting a block at a time keeps the queue short, and so quick to interrupt.
    for block in range(0, count, 256 * size):
        list(each(run, range(block, min(block + 256 * size, count), size)))
    return values.reshape(width, *shape)
