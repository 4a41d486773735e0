"""Run a function of one point over a batch: in chunks, on every core and every device.

A CPU takes a chunk's points in turn, and an accelerator all at once. Chunks of a few fixed sizes
save compiling for each batch, bound the memory, and let Ctrl-C in between them.
"""

import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rfjax.numerics.arrays import Array, is_traced, namespace, on_cpu
from rfjax.numerics.fusion import in_turn, stored
from rfjax.numerics.series import WithJacobian, moving_leaves, take

Arrays = list[Array]

_POINTS = PartitionSpec("points")
_ACCELERATOR_CHUNKS = 256, 4096, 65536
_CPU_CHUNK = 128
_CPU_CHUNK_NUMBERS = 2**15  # so that a lone point with a long spectrum is not mostly padding
_WORTH_A_THREAD = 32  # points


class Job(NamedTuple):
    """A function from one point to a vector, of which the first `width` numbers are wanted.

    It must be the same object on each call. `cost` is a point's work and memory, in units of a
    usual prediction's. If numbers are `carried`, the function also takes that many from the end of
    the vector for the point before, or else NaN. They may speed it, but not change what it finds.
    """

    function: Callable[..., Array]
    width: int
    cost: int = 1
    carried: int = 0


class Layout(NamedTuple):
    """How a point, which is a pytree, lies in a row. A chunk is passed as one matrix, for speed."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    def columns(self) -> list[slice]:
        """Where each leaf lies. The first column tells points from padding."""
        ends = np.cumsum([1, *map(math.prod, self.shapes)]).tolist()
        return list(map(slice, ends, ends[1:]))

    def point(self, row: Array) -> Any:
        leaves = (row[at].reshape(own) for at, own in zip(self.columns(), self.shapes, strict=True))
        return self.structure.unflatten(leaves)


def cores() -> int:
    """The cores that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("points",))


def _chunking(count: int, job: Job, layout: Layout) -> tuple[int, int]:
    """A device's share of a chunk, and how many devices take one. A small batch stays on one."""
    if on_cpu():
        share = min(max(_CPU_CHUNK_NUMBERS // layout.columns()[-1].stop, 1), _CPU_CHUNK)
        return share, jax.device_count() if count > 2 * _WORTH_A_THREAD else 1
    sizes = _ACCELERATOR_CHUNKS
    devices = jax.device_count() if count > sizes[1] else 1
    share = next((size for size in sizes if 4 * size * devices >= count), sizes[-1])
    return max(share // job.cost, 1), devices


def _chunk(function: Callable, carried: int, layout: Layout, devices: int, rows: Array) -> Array:
    def one(row: Array, carry: Array) -> Array:
        return function(stored(layout.point(row)), *[carry][:carried])

    if on_cpu():
        run: Callable = jax.custom_batching.sequential_vmap(partial(in_turn, one, carried))
    else:
        run = jax.vmap(partial(one, carry=np.full(carried, np.nan)))
    if devices == 1:
        return run(rows)
    # The loops end at different times on different devices, which the default check forbids.
    spread = jax.shard_map(run, mesh=_mesh(), in_specs=_POINTS, out_specs=_POINTS, check_vma=False)
    return jax.lax.with_sharding_constraint(spread(rows), NamedSharding(_mesh(), PartitionSpec()))


@cache
def _compiled_chunk() -> Callable[..., Array]:
    # On a CPU the higher levels take half as long again to compile, and run no faster.
    options = {"xla_backend_optimization_level": 1} if on_cpu() else None
    return jax.jit(_chunk, static_argnums=(0, 1, 2, 3), compiler_options=options)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _map_traced(job: Job, layout: Layout, shape: tuple[int, ...], leaves: Arrays) -> Arrays:
    count = math.prod(shape)
    share, devices = _chunking(count, job, layout)
    size = min(share, -(-count // devices)) * devices

    def run(first: Array) -> Array:
        place = first + np.arange(size)
        index = jnp.unravel_index(place, shape)
        columns = [
            jnp.broadcast_to(jnp.broadcast_to(leaf, shape + own)[index], (size, *own))
            for leaf, own in zip(leaves, layout.shapes, strict=True)
        ]
        rows = jnp.hstack([x.reshape(size, -1) for x in (place < count, *columns)], dtype=float)
        return _chunk(job.function, job.carried, layout, devices, rows)[:, : job.width]

    values = jax.lax.map(run, np.arange(0, count, size))
    return list(values.reshape(-1, job.width)[:count].T.reshape(job.width, *shape))


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores())


def _map_concrete(job: Job, layout: Layout, shape: tuple[int, ...], leaves: Arrays) -> Arrays:
    count, columns = math.prod(shape), layout.columns()
    share, devices = _chunking(count, job, layout)
    shared, varying = np.ones(columns[-1].stop), []
    for leaf, at, own in zip(map(np.asarray, leaves), columns, layout.shapes, strict=True):
        if leaf.size == at.stop - at.start:
            shared[at] = leaf.ravel()
        else:
            varying.append((at, np.broadcast_to(leaf, shape + own)))
    # XLA runs a chunk on one core, so on a lone CPU chunks run side by side, partly filled if few.
    threads = cores() if on_cpu() and devices == 1 else 1
    filled = min(share * devices, max(-(-count // threads), _WORTH_A_THREAD // job.cost))
    values = np.empty((job.width, count))

    def run(first: int) -> None:
        last, rows = min(first + filled, count), np.empty((share * devices, len(shared)))
        rows[:], rows[last - first :, 0] = shared, 0.0
        for at, leaf in varying:
            index = np.minimum(np.arange(first, first + len(rows)), last - 1)
            rows[:, at] = leaf[np.unravel_index(index, shape)].reshape(len(rows), -1)
        with jax.core.eval_context():
            chunk = np.asarray(_compiled_chunk()(job.function, job.carried, layout, devices, rows))
        values[:, first:last] = chunk[: last - first, : job.width].T

    each: Callable = _threads().map if threads > 1 and count > filled else map
    # Submitting a block at a time keeps the queue short, and so quick to interrupt.
    for block in range(0, count, 256 * filled):
        list(each(run, range(block, min(block + 256 * filled, count), filled)))
    return list(values.reshape(job.width, *shape))


def map_points(job: Job, layout: Layout, shape: tuple[int, ...], leaves: Arrays) -> Arrays:
    """An array of each of the job's numbers, for points whose `leaves` broadcast to `shape`."""
    if 0 in shape:
        return list(np.zeros((job.width, *shape)))
    return (_map_differentiably if is_traced(leaves) else _map_concrete)(job, layout, shape, leaves)


_map_differentiably = jax.custom_jvp(_map_traced, nondiff_argnums=(0, 1, 2))


@partial(_map_differentiably.defjvp, symbolic_zeros=True)
def _(job: Job, layout: Layout, shape: tuple, primals: tuple, tangents: tuple) -> tuple:
    # Each point's Jacobian is made inside the loop. Reversing the loop itself would keep every
    # node in memory, and JAX 0.10 would drop the implicit rules in it from second derivatives.
    moving = moving_leaves(tangents)
    shapes = tuple(layout.shapes[i] for i in moving)
    width = job.width * (1 + sum(map(math.prod, shapes)))
    extended = Job(WithJacobian(job.function, moving), width, job.cost)
    both = map_points(extended, layout, shape, *primals)
    values, slopes = both[: job.width], both[job.width :]
    jacobian = namespace(slopes).stack(slopes).reshape(job.width, -1, *shape)
    return values, _along(jacobian, take(tangents, moving), shapes)


@partial(jax.jit, static_argnums=2)
def _along(jacobian: Array, directions: Arrays, shapes: tuple) -> Arrays:
    """The change in each value, from its Jacobian (values, numbers, *shape)."""
    shape = jacobian.shape[2:]
    flat = [
        jnp.broadcast_to(x, shape + own).reshape(*shape, -1)
        for x, own in zip(directions, shapes, strict=True)
    ]
    return list(jnp.sum(jacobian * jnp.moveaxis(jnp.concatenate(flat, -1), -1, 0), 1))
