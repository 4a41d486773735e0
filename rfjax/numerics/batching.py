"""Run a function of one point over a batch, on every core, and differentiate it."""

import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from rfjax.numerics.arrays import Array, is_traced, namespace, on_cpu
from rfjax.numerics.chunks import WORTH_A_CORE, Job, Layout, chunking, compiled_chunk, run_chunk
from rfjax.numerics.series import WithJacobian, moving_leaves, take

Arrays = list[Array]


def cores() -> int:
    """The cores that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@partial(jax.jit, static_argnums=(0, 1, 2))
def _map_traced(job: Job, layout: Layout, shape: tuple[int, ...], leaves: Arrays) -> Arrays:
    count = math.prod(shape)
    share, devices = chunking(count, job, layout)
    size = min(share, -(-count // devices)) * devices

    def run(first: Array) -> Array:
        place = first + np.arange(size)
        index = jnp.unravel_index(place, shape)
        columns = [
            jnp.broadcast_to(jnp.broadcast_to(leaf, shape + own)[index], (size, *own))
            for leaf, own in zip(leaves, layout.shapes, strict=True)
        ]
        rows = jnp.hstack([x.reshape(size, -1) for x in (place < count, *columns)], dtype=float)
        return run_chunk(job.function, job.carried, layout, devices, rows)[:, : job.width]

    values = jax.lax.map(run, np.arange(0, count, size))
    return list(values.reshape(-1, job.width)[:count].T.reshape(job.width, *shape))


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores())


def _beside_the_solver(function: Callable[..., Array]) -> Callable[..., Array]:
    """Run on an accelerator, to spare transfers, or else in NumPy, to spare compilation."""
    compiled = jax.jit(function)
    return lambda *arrays: function(*map(np.asarray, arrays)) if on_cpu() else compiled(*arrays)


@_beside_the_solver
def _rows(shared: Array, source: Array, own: Array) -> Array:
    """Column j is column `source[j]` of `own`, or if that is negative `shared[j]`."""
    return namespace(own).where(source < 0, shared, own[:, source])


@_beside_the_solver
def _columns(chunk: Array, wanted: Array) -> Array:
    return chunk.T[wanted]


def _map_concrete(job: Job, layout: Layout, shape: tuple[int, ...], leaves: Arrays) -> Arrays:
    count, columns = math.prod(shape), layout.columns()
    share, devices = chunking(count, job, layout)
    shared, varies, varying = np.zeros(columns[-1].stop), np.arange(columns[-1].stop) == 0, []
    for leaf, at, own in zip(map(np.asarray, leaves), columns, layout.shapes, strict=True):
        if leaf.size == at.stop - at.start:
            shared[at] = leaf.ravel()
        else:
            varies[at] = True
            varying.append(np.broadcast_to(leaf, shape + own))
    source, size = np.where(varies, np.cumsum(varies) - 1, -1), share * devices
    # XLA runs a chunk on one core, so a lone CPU runs several side by side, partly filled if need
    # be. For a lone accelerator, one thread gets a chunk ready while the other waits.
    threads = 1 if devices > 1 else cores() if on_cpu() else 2
    filled = min(size, max(-(-count // threads), WORTH_A_CORE // job.cost)) if on_cpu() else size
    values = np.empty((job.width, count))

    def run(first: int) -> None:
        last, place = min(first + filled, count), np.arange(first, first + size)
        index = np.unravel_index(np.minimum(place, last - 1), shape) if varying else ()
        own = [1.0 * (place < last), *(x[index].reshape(size, -1) for x in varying)]
        with jax.core.eval_context():
            rows = _rows(shared, source, np.column_stack(own))
            chunk = compiled_chunk()(job.function, job.carried, layout, devices, rows)
            found = np.asarray(_columns(chunk, np.arange(job.width)))
        values[:, first:last] = found[:, : last - first]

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
