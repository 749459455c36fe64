"""`feature_information` against scikit-learn's `mutual_info_classif`, in one process.

python -m benchmarks.discrete [--mnist FOLDER]
"""

import argparse
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_selection import mutual_info_classif

from lightning_mi.datasets import mnist
from lightning_mi.discrete import feature_information


def inputs(pixels: np.ndarray) -> Iterator[tuple[str, Any]]:
    for dtype in ("bool", "uint8", "float32", "int64"):
        yield f"binary, {dtype}", (pixels > 0).astype(dtype)
    yield "binary, bool DataFrame", pd.DataFrame(pixels > 0)
    yield "binary, int64 DataFrame", pd.DataFrame((pixels > 0).astype(np.int64))
    yield "256 grey levels, uint8", np.rint(pixels * 255).astype(np.uint8)


def timed(call: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    start = time.process_time()
    values = call()
    return time.process_time() - start, values


def peak_bytes(call: Callable[[], np.ndarray]) -> int:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", metavar="FOLDER", help="MNIST's idx files; downloaded if missing")
    parser.add_argument("--samples", type=int, default=60_000)
    arguments = parser.parse_args(argv)
    images, labels = (tensor[: arguments.samples].numpy() for tensor in mnist(arguments.mnist))

    print(f"{len(images):,} × 784 pixels; CPU time; ours is the median of five calls after a first one\n")
    print("| Input | scikit-learn | Ours | Ratio | Largest difference, bits | Extra memory / input |")
    print("|---|---|---|---|---|---|")
    for name, x in inputs(images.reshape(len(images), -1)):
        ours = partial(feature_information, x, labels)
        values = ours()
        seconds = statistics.median(timed(ours)[0] for _ in range(5))
        reference, nats = timed(partial(mutual_info_classif, x, labels, discrete_features=True))
        memory = peak_bytes(ours) / np.asarray(x).nbytes
        print(
            f"| {name} | {reference:.1f} s | {1000 * seconds:.0f} ms | {reference / seconds:.0f}× "
            f"| {np.abs(values - nats / np.log(2)).max():.0e} | {memory:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
