"""Shwartz-Ziv and Tishby's 12-10-7-5-4-3-2 network, with its information plane in TensorBoard.

python examples/szt.py [--quick] [--logdir DIR]
"""

import argparse
from itertools import pairwise

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_mi import InformationPlaneCallback
from lightning_mi.datasets import szt

EPOCHS, BATCH_SIZE, RATE = 8000, 256, 4e-4


class SZTNetwork(LightningModule):
    """The published weights to start from: a truncated normal with deviation 1/√width, and no bias."""

    def __init__(self, rate: float = RATE, activation: type[nn.Module] = nn.Tanh) -> None:
        super().__init__()
        self.rate, self.net = rate, nn.Sequential()
        for before, width in pairwise((12, 10, 7, 5, 4, 3, 2)):
            linear, deviation = nn.Linear(before, width), width**-0.5
            nn.init.trunc_normal_(linear.weight, std=deviation, a=-2 * deviation, b=2 * deviation)
            nn.init.zeros_(linear.bias)
            self.net.extend([linear, activation()])
        del self.net[-1]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        if self.logger:
            self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("test_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.rate, fused=True)


class Rows(Dataset):
    """Hands out whole batches, for `collate_fn=tuple`. Row by row, loading would outlast training."""

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs, self.labels = inputs, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        index = torch.tensor(rows)
        return self.inputs[index], self.labels[index]


def split() -> tuple[Rows, Rows]:
    """A random 80% of the patterns for training, and the rest."""
    inputs, labels = szt()
    train, test = torch.randperm(len(labels)).split(int(0.8 * len(labels)))
    return Rows(inputs[train], labels[train]), Rows(inputs[test], labels[test])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="20 epochs at a rate of 0.01")
    parser.add_argument("--logdir", default="lightning_logs", metavar="DIR")
    arguments = parser.parse_args(argv)
    epochs, rate = (20, 0.01) if arguments.quick else (EPOCHS, RATE)

    seed_everything(0)
    train, test = split()
    trainer = Trainer(
        max_epochs=epochs,
        callbacks=[InformationPlaneCallback()],
        logger=TensorBoardLogger(arguments.logdir, name="szt"),
        accelerator="cpu",
        enable_checkpointing=False,
    )
    network = SZTNetwork(rate)
    trainer.fit(network, DataLoader(train, BATCH_SIZE, shuffle=True, collate_fn=tuple))
    trainer.test(network, DataLoader(test, len(test), collate_fn=tuple))
    print(f"Now run: tensorboard --logdir {arguments.logdir}")


if __name__ == "__main__":
    main()
