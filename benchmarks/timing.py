"""What every benchmark shares: how to time, and the form of a row."""

import time
from collections.abc import Callable

import jax
import numpy as np


def row(work: str, ours: float, peer: float, peer_name: str, target: float, accuracy: str) -> dict:
    """Seconds for us and for the peer, the least ratio peer/ours wanted, and the check made."""
    return dict(locals())


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def race(*works: Callable[[], object], laps: int = 5) -> np.ndarray:
    """The best time of each, taken in turns so that all see the same load."""
    return np.min([[seconds(work) for work in works] for _ in range(laps)], axis=0)
