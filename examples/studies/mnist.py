"""Saxe et al.'s MNIST network on the test images: the widest layer, and the late fall in the last narrow one.

After figure 4 of Khosla and Yu, "A Graph-Based Approach to Estimate Mutual Information". By default it takes
50 times the published rate for 60 epochs, in place of 10,000.
"""

from dataclasses import dataclass, replace

import pandas as pd
import torch

from examples import mnist
from examples.studies.command import begin, options, publish
from examples.studies.digits import digit_images
from examples.studies.training import accuracy, shuffled, train
from lightning_mi import (
    BinningEstimator,
    DBSCANEstimator,
    DBSCANSweepEstimator,
    DecoderEstimator,
    History,
    InformationPlaneCallback,
    KernelEstimator,
    figures,
)

LAYERS = ["net.1", "net.7"]
ESTIMATORS = [
    BinningEstimator(0.5),
    DBSCANEstimator(),
    DBSCANEstimator("percentile", name="percentile"),
    DBSCANSweepEstimator(),
    KernelEstimator(),
    DecoderEstimator(),
]


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    widths: tuple[int, ...] = mnist.WIDTHS
    epochs: int = 60
    rate: float = 0.05
    every_n_epochs: int | None = 4


QUICK = Settings(quick=True, widths=(64, 256, 20, 20, 20, 10), epochs=30, rate=0.3, every_n_epochs=5)


def summary(history: History) -> pd.DataFrame:
    """Where each series starts, peaks and ends, and the share of its values that are saturated."""
    frame = history.to_frame().query("quantity != 'i_ty_chance'").set_index("epoch")
    groups = frame.groupby(["layer", "estimator", "quantity"], sort=False)
    table = groups.value.agg(start="first", peak="max", peak_epoch="idxmax", end="last")
    return table.assign(saturated=groups.saturated.mean()).sort_index(level="layer", sort_remaining=False)


def main(argv: list[str] | None = None) -> None:
    parser = options("mnist", __doc__)
    parser.add_argument("--published", action="store_true", help="10,000 epochs at a rate of 0.001")
    arguments = parser.parse_args(argv)
    out, settings = arguments.out, QUICK if arguments.quick else Settings()
    if arguments.published:
        settings = replace(settings, epochs=mnist.EPOCHS, rate=mnist.RATE, every_n_epochs=None)
    begin(out, settings)

    torch.manual_seed(0)
    training, test = digit_images(settings.quick)
    network = mnist.MNISTNetwork(settings.rate, settings.widths)
    callback = InformationPlaneCallback(
        LAYERS,
        ESTIMATORS,
        data=(test.inputs, test.labels),
        num_samples=len(test),
        every_n_epochs=settings.every_n_epochs,
    )
    result = train(
        out / "run",
        network,
        shuffled(training, mnist.BATCH_SIZE, 0),
        [callback],
        lambda: {"train_accuracy": accuracy(network, training), "test_accuracy": accuracy(network, test)},
        epochs=settings.epochs,
        checkpoint_every=10,
    )
    history = History.load(out / "run")
    shown = ["binning/i_xt", "kernel/i_xt", "dbscan/log_clusters", "dbscan/cluster_entropy"]
    curves = figures.curves(history, [*shown, "percentile/log_clusters", "dbscan_sweep/log_clusters"])
    publish(out, runs=pd.DataFrame([result]), summary=summary(history), curves=curves)


if __name__ == "__main__":
    main()
