"""The host memory that the callback adds to training: `python -m benchmarks.memory [--threads N] [CASE…]`.

Each case trains for two steps in a process of its own, once without the callback and once with no arguments to it.
The difference of the two peaks includes the libraries that the callback loads. The largest case needs 13 GB.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import resource
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import lightning.pytorch as pl
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

SAMPLES = 2048


class Generated(Dataset):
    """Samples that are made when they are asked for, as images are read from disk."""

    def __init__(self, make: Callable[[int], torch.Tensor]) -> None:
        self.make = make

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.make(index % 10), index % 10


class Streamed(IterableDataset):
    def __init__(self, rows: Generated) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        return (self.rows[index] for index in range(SAMPLES))


class Classifier(pl.LightningModule):
    def __init__(self, *parts: nn.Module) -> None:
        super().__init__()
        self.net = nn.Sequential(*parts)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], 0.01)


def images(streamed: bool) -> tuple[Classifier, Dataset]:
    rows = Generated(lambda label: torch.rand(3, 320, 320) + label / 10)
    convolutions = nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 64, 4, 4), nn.ReLU()
    return Classifier(*convolutions, nn.Flatten(), nn.Linear(6400, 10)), Streamed(rows) if streamed else rows


def frozen(weights: float) -> tuple[Classifier, Dataset]:
    """The weights are a table, so that the case takes memory and little time."""
    table = nn.EmbeddingBag.from_pretrained(torch.empty(int(weights) // 1000, 1000).fill_(0.01))
    table.weight[:1000].normal_()
    rows = Generated(lambda label: torch.randint(100, (8,)) + 100 * label)
    return Classifier(table, nn.Linear(1000, 256), nn.ReLU(), nn.Linear(256, 10)), rows


def widths(*units: int) -> tuple[Classifier, Dataset]:
    """Each hidden layer is followed by a narrow one, which keeps the weights few."""
    parts = [part for width in units for part in (nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 16))]
    return Classifier(*parts[: -2 if len(units) == 1 else None]), Generated(lambda label: torch.randn(16) + label)


CASES: dict[str, Callable[[], tuple[Classifier, Dataset]]] = {
    "small": lambda: widths(32, 32),
    "images": lambda: images(streamed=False),
    "image-stream": lambda: images(streamed=True),
    "300M-weights": lambda: frozen(3e8),
    "3B-weights": lambda: frozen(3e9),
    "50000-logits": lambda: widths(50_000),
    "wide-layers": lambda: widths(*[8192] * 6),
    # With several threads, the narrower ones are estimated side by side.
    "mixed-layers": lambda: widths(8192, 1024, 1024, 512, 512, 64, 64, 64),
    # The largest probe that is kept in memory, beside as many wide layers as are held at once.
    "all-at-once": lambda: (
        Classifier(nn.AdaptiveAvgPool1d(16), *widths(*[8192] * 6)[0].net),
        Generated(lambda label: torch.randn(7_200) + label),
    ),
}


def peak(case: str, measured: bool, threads: int) -> float:
    """The peak of this process in MB, after training."""
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.set_num_threads(threads)
    (model, rows), callbacks = CASES[case](), []
    if measured:
        from lightning_mi import InformationPlaneCallback

        callbacks = [InformationPlaneCallback()]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        # A stream needs a few more steps to fill its probe.
        options = {"max_steps": 8 if isinstance(rows, Streamed) else 2, "enable_checkpointing": False}
        pl.Trainer(accelerator="cpu", default_root_dir=folder, callbacks=callbacks, **options).fit(
            model, DataLoader(rows, 32)
        )
    if measured and not len(callbacks[0].history):
        raise RuntimeError(f"Nothing was measured in the case {case}.")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    """Print a row for each case."""
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    options.add_argument("--threads", type=int, default=1, help="how many torch is allowed")
    arguments, table = options.parse_args(), {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in arguments.cases:
            plain, measured = (pool.submit(peak, case, added, arguments.threads).result() for added in (False, True))
            table[case] = {"MB of training alone": plain, "MB added": measured - plain, "ratio": measured / plain}
    print(pd.DataFrame(table).T.round(2).to_string())


if __name__ == "__main__":
    main()
