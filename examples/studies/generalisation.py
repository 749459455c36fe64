"""Does the last hidden layer's I(X;T), or its I(X;T|Y), predict the generalisation gap?

Small MLPs on MNIST vary label noise, training-set size, weight decay and activation, and one more memorises
random labels.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

from examples.mnist import MNISTNetwork
from examples.studies.command import begin, options, publish
from examples.studies.correlation import rank_correlation
from examples.studies.digits import digit_images
from examples.studies.training import accuracy, shuffled, train
from examples.szt import Rows
from lightning_mi import (
    BinningEstimator,
    ConditionalEstimator,
    DBSCANSweepEstimator,
    DecoderEstimator,
    History,
    InformationPlaneCallback,
    KernelEstimator,
    MatrixEntropyEstimator,
    NoisyChannelEstimator,
)

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
HIDDEN, LAST_HIDDEN, BATCH_SIZE = (256, 64, 16), "net.5", 125
# DBSCAN's default radius is each run's own, so its values cannot be compared between runs.
BASES = [
    DBSCANSweepEstimator(),
    BinningEstimator(),
    BinningEstimator(0.5, name="binning_0.5"),
    KernelEstimator(),
    NoisyChannelEstimator(),
    MatrixEntropyEstimator(),
]


@dataclass(frozen=True)
class Settings:
    """The smallest size is every run's sample size too, since estimates depend on it."""

    quick: bool = False
    side: int = 14
    noises: tuple[float, ...] = (0.0, 0.2, 0.5)
    sizes: tuple[int, ...] = (1000, 2000, 4000)
    decays: tuple[float, ...] = (0.0, 1e-3)
    steps: int = 2400
    rate: float = 2e-3


QUICK = Settings(quick=True, side=8, noises=(0.0, 0.5), sizes=(125,), decays=(0.0,), steps=150, rate=5e-3)


@dataclass(frozen=True)
class Condition:
    """`noise` is the share of labels that are drawn again at random."""

    noise: float
    size: int
    decay: float
    activation: str


class Network(MNISTNetwork):
    """Adam, since SGD would take far longer to memorise."""

    def __init__(self, condition: Condition, settings: Settings) -> None:
        super().__init__(
            settings.rate, (settings.side**2, *HIDDEN, 10), ACTIVATIONS[condition.activation], glorot=False
        )
        self.decay = condition.decay

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.rate, weight_decay=self.decay, fused=True)


def noisy_sample(rows: Rows, size: int, noise: float, side: int) -> Rows:
    """`size` random images, shrunk to `side` and standardised, with a share of their labels drawn again."""
    images, labels = rows.__getitems__(torch.randperm(len(rows))[:size].tolist())
    images = nn.functional.adaptive_avg_pool2d(images, side).flatten(1)
    labels = torch.where(torch.rand(len(labels)) < noise, torch.randint_like(labels, 10), labels)
    return Rows(nn.functional.layer_norm(images, images.shape[1:]), labels)


def run(folder: Path, condition: Condition, seed: int, settings: Settings, images: Sequence[Rows]) -> dict[str, float]:
    """The test labels are as noisy as the training labels, so the gap is over one distribution."""
    torch.manual_seed(seed)
    training = noisy_sample(images[0], condition.size, condition.noise, settings.side)
    test = noisy_sample(images[1], len(images[1]), condition.noise, settings.side)
    network, epochs = Network(condition, settings), settings.steps * BATCH_SIZE // condition.size
    callback = InformationPlaneCallback(
        LAST_HIDDEN,
        [*BASES, *map(ConditionalEstimator, BASES), DecoderEstimator()],
        data={"train": "train", "test": (test.inputs, test.labels)},
        num_samples=min(settings.sizes),
        every_n_epochs=epochs,
    )
    return train(
        folder,
        network,
        shuffled(training, BATCH_SIZE, seed),
        [callback],
        lambda: {"train_accuracy": accuracy(network, training), "test_accuracy": accuracy(network, test)},
        epochs=epochs,
        checkpoint_every=epochs // 2,
    )


def final_values(history: History) -> pd.DataFrame:
    """The last measurement's value and flag, by split, estimator and quantity."""
    frame = history.to_frame().query("step == step.max()")
    frame["estimator"] = frame.estimator.str.removesuffix("_conditional")
    return frame.set_index(["split", "estimator", "quantity"])[["value", "saturated"]]


def correlations(runs: pd.DataFrame, finals: pd.DataFrame) -> pd.DataFrame:
    """Each estimate's rank correlation with the gap: over all runs, and among runs of one noise level."""
    rows = {}
    about_input = finals.query("quantity in ['i_xt', 'i_xt_given_y']")
    for key, group in about_input.groupby(["split", "quantity", "estimator"]):
        values = group.value.droplevel(["split", "estimator", "quantity"])
        gap, noise = runs.gap[values.index], runs.noise[values.index]
        rows[key] = {
            **rank_correlation(values, gap),
            **rank_correlation(values, gap, noise).add_prefix("same_noise_"),
            "runs": len(values),
            "saturated": group.saturated.sum(),
        }
    return pd.DataFrame.from_dict(rows, "index").rename_axis(["split", "quantity", "estimator"])


def draw_runs(runs: pd.DataFrame, finals: pd.DataFrame) -> Figure:
    """Where each run ends on the plane, for both splits, and I(X;T|Y) against the gap."""
    values = finals.value.unstack(["split", "estimator", "quantity"])
    figure = Figure((10.5, 3.5), layout="constrained")
    plane = "Kernel I(X;T) (bits)", "Decoder I(T;Y) (bits)"
    panels = [
        ("Training images", values["train", "kernel", "i_xt"], values["train", "decoder", "i_ty"], *plane),
        ("Test images", values["test", "kernel", "i_xt"], values["test", "decoder", "i_ty"], *plane),
        (
            "Training images",
            values["train", "kernel", "i_xt_given_y"],
            runs.gap,
            "Kernel I(X;T|Y) (bits)",
            "Training less test accuracy",
        ),
    ]
    colours = dict(zip(runs.noise.unique(), ("#0072B2", "#009E73", "#E69F00"), strict=False)) | {1: "#D55E00"}
    axes = figure.subplots(1, 3)
    axes[1].sharex(axes[0])
    axes[1].sharey(axes[0])
    for panel, (title, x, y, across, up) in zip(axes, panels, strict=True):
        for (noise, activation), group in runs.groupby(["noise", "activation"]):
            look = {"color": colours[noise], "marker": "o" if activation == "tanh" else "^", "s": 20}
            label = f"{noise:.0%} noise, {activation}"
            if noise == 1:
                look, label = look | {"marker": "*", "s": 160}, f"random labels, {activation}"
            panel.scatter(x[group.index], y[group.index], label=label, **look)
        panel.set(title=title, xlabel=across, ylabel=up)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=8)
    return figure


def main(argv: list[str] | None = None) -> None:
    arguments = options("generalisation", __doc__).parse_args(argv)
    out, settings = arguments.out, QUICK if arguments.quick else Settings()
    begin(out, settings)
    grid = product(settings.noises, settings.sizes, settings.decays, ACTIVATIONS)
    conditions = [*(Condition(*values) for values in grid), Condition(1.0, min(settings.sizes), 0.0, "relu")]
    images, rows = digit_images(settings.quick), {}
    for seed, condition in enumerate(conditions):
        name = "_".join(f"{key}={value}" for key, value in asdict(condition).items())
        rows[name] = asdict(condition) | run(out / name, condition, seed, settings, images)
    runs = pd.DataFrame.from_dict(rows, "index").rename_axis("run")
    runs["gap"] = runs.train_accuracy - runs.test_accuracy
    finals = pd.concat({name: final_values(History.load(out / name)) for name in rows}, names=["run"])
    finals.to_csv(out / "final_values.csv")
    publish(out, runs=runs, correlations=correlations(runs, finals), plane=draw_runs(runs, finals))


if __name__ == "__main__":
    main()
