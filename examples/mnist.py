"""Saxe et al.'s 784-1024-20-20-20-10 network on MNIST, with its information plane in TensorBoard.

python examples/mnist.py [--quick] [--logdir DIR]

MNIST is read from $MNIST_DIR, or else downloaded. The published 10,000 epochs take hours on a CPU.
"""

import argparse
from collections.abc import Sequence
from itertools import pairwise

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mi import InformationPlaneCallback
from lightning_mi.datasets import mnist

EPOCHS, BATCH_SIZE, RATE = 10_000, 128, 1e-3
WIDTHS = (784, 1024, 20, 20, 20, 10)


class MNISTNetwork(LightningModule):
    """Fully connected layers, trained by plain SGD. They start from Glorot's weights, as in Keras, or from torch's."""

    def __init__(
        self,
        rate: float = RATE,
        widths: Sequence[int] = WIDTHS,
        activation: type[nn.Module] = nn.Tanh,
        *,
        glorot: bool = True,
    ) -> None:
        super().__init__()
        self.rate, self.net = rate, nn.Sequential()
        for before, width in pairwise(widths):
            linear = nn.Linear(before, width)
            if glorot:
                nn.init.xavier_uniform_(linear.weight)
                nn.init.zeros_(linear.bias)
            self.net.extend([linear, activation()])
        del self.net[-1]

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images.flatten(1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        if self.logger:
            self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.rate)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one epoch at a rate of 0.1")
    parser.add_argument("--logdir", default="lightning_logs", metavar="DIR")
    arguments = parser.parse_args(argv)
    epochs, rate = (1, 0.1) if arguments.quick else (EPOCHS, RATE)

    seed_everything(0)
    train = DataLoader(TensorDataset(*mnist()), BATCH_SIZE, shuffle=True)
    test = DataLoader(TensorDataset(*mnist(train=False)), batch_size=1000)
    trainer = Trainer(
        max_epochs=epochs,
        callbacks=[InformationPlaneCallback()],
        logger=TensorBoardLogger(arguments.logdir, name="mnist"),
        enable_checkpointing=False,
    )
    trainer.fit(MNISTNetwork(rate), train, test)
    print(f"Now run: tensorboard --logdir {arguments.logdir}")


if __name__ == "__main__":
    main()
