"""What the callback costs a training run: `python -m benchmarks.overhead`. Needs MNIST."""

import statistics
import tempfile
import time
from typing import Any

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.networks import MNIST_WIDTHS, flat_mnist, perceptron
from benchmarks.timing import use_one_thread
from lightning_mi import InformationPlaneCallback


class Network(pl.LightningModule):
    """The MNIST network, trained with Adam."""

    def __init__(self) -> None:
        super().__init__()
        self.net = perceptron(MNIST_WIDTHS)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


class Timed(InformationPlaneCallback):
    """Keeps the seconds of each hook that measured, and of the training between two such hooks."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.measuring: list[float] = []
        self.training: list[float] = []
        self._since = time.process_time()

    def on_train_batch_end(self, *args: Any) -> None:
        start, before = time.process_time(), len(self.history)
        super().on_train_batch_end(*args)
        if len(self.history) > before:
            self.training.append(start - self._since)
            self._since = time.process_time()
            self.measuring.append(self._since - start)


def fit(callback: Timed, loader: DataLoader, **options: Any) -> None:
    """Train with a TensorBoard logger and the callback's files."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
        pl.Trainer(default_root_dir=folder, callbacks=[callback], accelerator="cpu", **quiet, **options).fit(
            Network(), loader
        )


def main() -> None:
    """Print the median measurement against the median epoch, and late measurements against early ones."""
    use_one_thread()
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(*flat_mnist(True)), batch_size=128, shuffle=True)
    fit(callback := Timed(every_n_epochs=1), loader, max_epochs=8)
    measuring, epoch = (statistics.median(times[1:]) for times in (callback.measuring, callback.training))
    print(f"One measurement {measuring:.3f} s, one epoch {epoch:.2f} s: {measuring / epoch:.1%}")

    # So few samples that logging and saving are much of the cost.
    fit(callback := Timed(every_n_steps=1, num_samples=16, layers="net.7"), loader, max_steps=2000)
    early, late = statistics.median(callback.measuring[:200]), statistics.median(callback.measuring[-200:])
    print(f"The last 200 of 2,000 small measurements take {late / early:.2f}× as long as the first 200")


if __name__ == "__main__":
    main()
