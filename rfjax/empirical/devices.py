"""Run functions of one trial on a stack of trials, over every device and host."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache, partial, wraps
from threading import Event
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from threadpoolctl import ThreadpoolController

from rfjax.numerics.arrays import Array, on_cpu
from rfjax.numerics.batching import cores

T = TypeVar("T")

# Below these sizes in bytes, a device takes several trials in one call.
_CPU_STACK_BYTES = 2**22
_ACCELERATOR_STACK_BYTES = 2**34
# BLAS uses several threads on a fit above the first size in bytes, and gains above the second.
_TINY_BYTES, _THREADED_BYTES = 2**19, 2**29
_ALIGNMENT, _RECYCLED_BYTES = 64, 31 * 2**20
# Python's share of a fit, which threads cannot overlap, limits how many are of use.
_MOST_THREADS = 8


@cache
def _sharding(stack: int) -> NamedSharding | None:
    """How a stack is split over this host's devices, unless it stays on the first."""
    devices = jax.local_devices()[: math.gcd(stack, jax.local_device_count())]
    if len(devices) == 1:
        return None
    return NamedSharding(Mesh(np.array(devices), ("trials",)), PartitionSpec("trials"))


def put(stack: Array, shape: tuple[int, ...] | None = None) -> Array:
    """Place a stack once, for many calls to share, with zeros to fill it up to `shape`."""
    shape, sharding = shape or stack.shape, _sharding(len(stack))
    if on_cpu():
        # A CPU reads an aligned array in place. NumPy's fresh memory is also the faster to touch.
        room = np.zeros(math.prod(shape) + _ALIGNMENT // 8)
        held = room[-room.ctypes.data % _ALIGNMENT // 8 :][: math.prod(shape)].reshape(shape)
        held[tuple(map(slice, stack.shape))] = stack
        return held if sharding is None else jax.device_put(held, sharding)
    if shape != stack.shape:
        margins = [(0, full - size) for full, size in zip(shape, stack.shape, strict=True)]
        stack = stack.__array_namespace__().pad(stack, margins)
    return jax.device_put(stack, sharding)


def per_trial(function: Callable[..., T], reuse: tuple[int, ...] = ()) -> Callable[..., T]:
    """Compile `function` for arguments stacked on a leading axis. Keywords are static.

    Its results overwrite the arguments at the positions `reuse`.
    """

    @cache
    def compiled(stack: int, **options: Any) -> Callable[..., T]:
        def on_device(*arguments: Any) -> T:
            one = partial(function, **options)
            # A CPU gains nothing from vmap, and under it would wait for the slowest fit.
            if on_cpu():
                return jax.lax.map(lambda trial: one(*trial), arguments)
            with jax.default_matmul_precision("highest"):
                return jax.vmap(one)(*arguments)

        on_device.__name__ = function.__name__
        jit = partial(jax.jit, donate_argnums=reuse)
        if (sharding := _sharding(stack)) is None:
            return jit(on_device)
        mesh, spec = sharding.mesh, sharding.spec
        sharded = jit(
            jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        )
        return lambda *arguments: sharded(*jax.device_put(arguments, sharding))

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> T:
        return compiled(len(jax.tree.leaves(arguments[0])[0]), **options)(*arguments)

    return call


def repeat(tree: T, stack: int) -> T:
    """The same numbers for every trial of a stack."""
    return jax.tree.map(lambda x: np.repeat(np.asarray(x)[None], stack, 0), tree)


def _memory() -> int:
    """The bytes that one device may use."""
    if stats := jax.local_devices()[0].memory_stats():  # which a CPU does not keep
        return stats["bytes_limit"]
    if sys.platform == "win32":  # where Python does not know
        return 2**36
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // jax.local_device_count()


def require_memory(needed: float, what: str, remedy: str) -> None:
    """Refuse work that cannot fit on one device."""
    if needed > 2**26 and needed > (available := _memory()):
        raise ValueError(
            f"{what} needs about {needed / 2**30:,.1f} GiB of memory, but a device here has "
            f"{available / 2**30:,.1f} GiB. {remedy}"
        )


def stack_size(count: int, trial_bytes: float) -> int:
    """How many of `count` trials to solve in one call. Few sizes occur, since each compiles."""
    local = jax.local_device_count()
    devices = next(d for d in range(min(local, count), local + 1) if local % d == 0)
    share = math.ceil(count / devices)
    if on_cpu():
        return devices * (4 if share >= 16 and 4 * trial_bytes <= _CPU_STACK_BYTES else 1)
    most = max(1, min(_ACCELERATOR_STACK_BYTES, _memory() // 4) // trial_bytes)
    return devices * math.ceil(share / math.ceil(share / most))


def check(stop: Event) -> None:
    """End a job whose caller has been interrupted."""
    if stop.is_set():
        raise CancelledError


@cache
def _blas() -> ThreadpoolController:
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1))  # which loads the LAPACK that JAX calls
    return ThreadpoolController().select(user_api="blas")


@cache
def _recycle_memory() -> None:
    """Free one large block, from which glibc learns to keep blocks up to that size for reuse.

    Otherwise it hands each result back to the system, and touching fresh memory takes a tenth of
    a simulation's time.
    """
    np.empty(_RECYCLED_BYTES, np.uint8)


def run_jobs(work: Callable[[T, Event], None], jobs: Sequence[T], job_bytes: float) -> None:
    """Call `work(job, stop)` for each job. `stop` is set when the caller is interrupted.

    Jobs run side by side, since one fit cannot keep several cores busy, nor an accelerator while
    the host draws data.
    """
    if len(jobs) == 1 and job_bytes <= _TINY_BYTES:
        return work(jobs[0], Event())
    _recycle_memory()
    most = min(cores() if on_cpu() else 2, _MOST_THREADS, _memory() // (2 * job_bytes))
    workers, stop = int(max(1, min(most, len(jobs)))), Event()
    # BLAS threads spin while they wait. With more of them than cores, a fit takes ten times longer.
    with _blas().limit(limits=max(1, cores() // workers) if job_bytes > _THREADED_BYTES else 1):
        if workers == 1:
            for job in jobs:
                work(job, stop)
            return
        with ThreadPoolExecutor(workers) as pool:
            try:
                for _ in pool.map(lambda job: work(job, stop), jobs):
                    pass
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
