"""What the first minute after an install costs: `python -m benchmarks.first_use [compiling | demo]`.

Each part runs in a new process with an empty cache of compiled loops.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lightning_mi import History

_IMPORT = "import time; start = time.process_time(); import torch; print(time.process_time() - start)"
_FIRST_MEASUREMENT = """
import time, torch
from benchmarks.networks import MNIST_WIDTHS, perceptron
from lightning_mi import profile
net, data = perceptron(MNIST_WIDTHS), (torch.randn(2048, 784), torch.arange(2048) % 10)
start = time.process_time()
profile(net, data)
print(time.process_time() - start)
"""
_DEMO = "from lightning_mi.cli import main; main()"


def _python(script: str, cache: str, *arguments: str) -> str:
    """The last word that a script prints."""
    environment = os.environ | {"NUMBA_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
    return subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, text=True).split()[-1]


def compiling() -> None:
    """A first measurement of wide and narrow layers, less the same in a process that finds the loops compiled."""
    imports, costs = [], []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            imports.append(float(_python(_IMPORT, cache)))
            costs.append([float(_python(_FIRST_MEASUREMENT, cache)) for _ in range(2)])
    cold, warm = map(min, zip(*costs, strict=True))
    print(f"Compiling takes {cold - warm:.1f} s, or {(cold - warm) / min(imports):.1f} imports of torch")


def demo() -> None:
    """The whole command, and the course of the last layer's I(X;T)."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as logs:
        start, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        _python(_DEMO, cache, "demo", "--logdir", logs)
        waited, worked = time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        frame = History.load(Path(logs, "version_0")).to_frame()
    imports = worked / min(float(_python(_IMPORT, cache)) for _ in range(2))
    print(f"The demo takes {waited:.0f} s, and {worked:.0f} s of processor time, or {imports:.0f} imports of torch")
    bits = frame.query("layer == 'net.10' and estimator == 'binning' and quantity == 'i_xt'").value
    print(
        f"The last layer's binned I(X;T) goes from {bits.iloc[0]:.1f} to {bits.max():.1f} to {bits.iloc[-1]:.1f} bits"
    )


def main() -> None:
    """Print both parts, or the one that is named."""
    parts = {"compiling": compiling, "demo": demo}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("part", nargs="?", choices=parts)
    chosen = options.parse_args().part
    for name in [chosen] if chosen else parts:
        parts[name]()


if __name__ == "__main__":
    main()
