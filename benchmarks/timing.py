"""Timing that is fair to both sides: the same threads, the same clock, the best of a few runs."""

import time
from collections.abc import Callable
from typing import Any

import torch
from threadpoolctl import threadpool_limits


def use_one_thread() -> None:
    """Give every library one thread."""
    torch.set_num_threads(1)
    threadpool_limits(1)


def seconds(work: Callable[[], Any], budget: float = 1.0) -> float:
    """The least processor time of at least two runs, and of as many more as fit in `budget` seconds."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < budget:
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)
