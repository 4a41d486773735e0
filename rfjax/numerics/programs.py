"""Check JAX before a solve: its precision, and its room for compiled code.

On a CPU, XLA maps memory for each kernel: hundreds of times for a user's function, a Hessian or a
size of fit. Linux allows a process some 65,000 mappings and JAX never drops a program, so a
long-lived process would abort.
"""

import gc
import sys
from functools import lru_cache
from pathlib import Path

import jax
from jax.extend.backend import get_backend

_FULL = 0.6  # of the limit, which leaves room for the largest programs, Hessians


def _make_room() -> None:
    """Drop JAX's compiled programs if they near the limit. Those still in use compile again."""
    if sys.platform == "linux" and _crowded(len(get_backend().live_executables())):
        jax.clear_caches()
        gc.collect()


@lru_cache(maxsize=1)
def _crowded(programs: int) -> bool:
    """Counting takes milliseconds, so it is done only when the number of `programs` changes."""
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    return Path("/proc/self/maps").read_bytes().count(b"\n") > _FULL * limit


def prepare_jax() -> None:
    """What every solver begins with. Its tolerances would mean nothing in single precision."""
    if not jax.config.read("jax_enable_x64"):
        raise RuntimeError(
            "rfjax needs 64-bit floats, and JAX has them turned off. Unset JAX_ENABLE_X64, "
            "or call jax.config.update('jax_enable_x64', True)."
        )
    _make_room()
