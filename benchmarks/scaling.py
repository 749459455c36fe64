"""Time and memory of all default estimators as n and d grow: `python -m benchmarks.scaling [--device cuda]`."""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import torch

from benchmarks.timing import use_one_thread
from lightning_mi import DBSCANEstimator, default_estimators, measure

CASES = [(2048, 100), (20_480, 100), (2048, 1000), (2048, 10_000), (50_000, 64)]


def layer(count: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Ten classes in 16 dimensions, through random weights and a tanh, made with no large temporary."""
    labels = torch.arange(count) % 10
    hidden = 3 * torch.eye(10, 16)[labels] + torch.randn(count, 16)
    return (hidden @ (torch.randn(16, width) / 4)).tanh_(), labels


def run(count: int, width: int, radius: float | None, device: str) -> dict[str, float]:
    """One case in a process of its own, whose peak memory is then its own too."""
    use_one_thread()
    torch.manual_seed(0)
    estimators = [DBSCANEstimator(radius), *default_estimators()[1:]]
    t, labels = layer(600, 40)
    measure(t.to(device), labels, estimators)
    t, labels = layer(count, width)
    t, before, start = t.to(device), _peak_megabytes(), time.perf_counter()
    measure(t, labels, estimators)
    return {"seconds": time.perf_counter() - start, "MB beyond the input": _peak_megabytes() - before}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    """Print a row for each case. Memory is the host's."""
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--device", default="cpu")
    device = options.parse_args().device
    cases = [(count, width, None) for count, width in CASES] + [(20_000, 64, 1e3)]
    cases += [] if device == "cpu" else [(50_000, 1024, None)]
    table = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for count, width, radius in cases:
            name = f"{count:,} × {width:,}" + (", inside one radius" if radius else "")
            table[name] = pool.submit(run, count, width, radius, device).result()
    print(pd.DataFrame(table).T.round(2).to_string())


if __name__ == "__main__":
    main()
