"""Compile a function of one point for a chunk of points, on one device or on all.

A CPU takes a chunk's points in turn, and an accelerator all at once. Chunks of a few fixed sizes
save compiling for each batch, bound the memory, and let Ctrl-C in between them.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rfjax.numerics.arrays import Array, on_cpu
from rfjax.numerics.fusion import in_turn, stored

WORTH_A_CORE = 32  # points
_ACCELERATOR_SHARES = 256, 4096, 65536
_CPU_SHARE = 128
_CPU_SHARE_NUMBERS = 2**15  # so that a lone point with a long spectrum is not mostly padding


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
        """Where each leaf lies. The first column is 1 for a point, and 0 for padding."""
        ends = np.cumsum([1, *map(math.prod, self.shapes)]).tolist()
        return list(map(slice, ends, ends[1:]))

    def point(self, row: Array) -> Any:
        leaves = (row[at].reshape(own) for at, own in zip(self.columns(), self.shapes, strict=True))
        return self.structure.unflatten(leaves)


def chunking(count: int, job: Job, layout: Layout) -> tuple[int, int]:
    """A device's share of a chunk, and how many devices take one. A small batch stays on one."""
    if on_cpu():
        devices = jax.device_count() if count > 2 * WORTH_A_CORE else 1
        share = max(_CPU_SHARE_NUMBERS // layout.columns()[-1].stop, 1)
        return min(share, _CPU_SHARE if devices == 1 else WORTH_A_CORE), devices
    shares = _ACCELERATOR_SHARES
    devices = jax.device_count() if count > shares[1] else 1
    share = next((share for share in shares if 4 * share * devices >= count), shares[-1])
    return max(share // job.cost, 1), devices


def run_chunk(function: Callable, carried: int, layout: Layout, devices: int, rows: Array) -> Array:
    """The function's vector for each of the `rows`."""

    def one(row: Array, carry: Array) -> Array:
        point = stored(layout.point(row))
        return function(point, carry) if carried else function(point)

    if on_cpu():
        run: Callable = jax.custom_batching.sequential_vmap(partial(in_turn, one, carried))
    else:
        run = jax.vmap(partial(one, carry=np.full(carried, np.nan)))
    if devices == 1:
        return run(rows)
    mesh, points = Mesh(np.array(jax.devices()), ("points",)), PartitionSpec("points")
    # The loops end at different times on different devices, which the default check forbids.
    spread = jax.shard_map(run, mesh=mesh, in_specs=points, out_specs=points, check_vma=False)
    return jax.lax.with_sharding_constraint(spread(rows), NamedSharding(mesh, PartitionSpec()))


@cache
def compiled_chunk() -> Callable[..., Array]:
    """`run_chunk` as a program of its own."""
    # On a CPU the higher levels take half as long again to compile, and run no faster.
    options = {"xla_backend_optimization_level": 1} if on_cpu() else None
    return jax.jit(run_chunk, static_argnums=(0, 1, 2, 3), compiler_options=options)
