"""Radius rules for DBSCAN's I(T;Y), and the far-cluster rule of the scale, on trained networks.

`python -m benchmarks.radii`. Needs MNIST.
"""

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import pdist
from scipy.stats import entropy
from torch import nn

from benchmarks.networks import flat_mnist, perceptron, train
from benchmarks.tasks import TASKS
from benchmarks.timing import use_one_thread
from lightning_mi import DBSCANEstimator, DBSCANLocalEstimator, DecoderEstimator, Layer, capture

_WIDTHS = (784, 128, 32, 8, 10)
_SAMPLES = 2048


def rules(layer: Layer, first_radius: float) -> dict[str, float]:
    """I(T;Y) in bits by each rule. Those that search try 32 quantiles of the tree's edges."""
    geometry, estimator = layer.geometry, DBSCANEstimator()
    radii = np.quantile(geometry.tree.lengths, 1 - np.geomspace(0.9, 1 / len(layer), 32), method="lower")
    tried = [estimator.estimate(layer, radius) for radius in radii]
    sizes = [np.bincount(geometry.tree.cut(radius), geometry.weights).astype(int) for radius in radii]
    varied = int(np.argmax([entropy(np.bincount(counts) * np.arange(counts.max() + 1)) for counts in sizes]))
    return {
        "fixed at the first measurement": estimator.estimate(layer, first_radius)["i_ty"],
        "median edge, taken anew": estimator.estimate(layer, float(np.median(geometry.tree.lengths)))["i_ty"],
        "most varied cluster sizes": tried[varied]["i_ty"],
        "most above chance, less chance": max(values["i_ty"] - values["i_ty_chance"] for values in tried),
        "a radius for each cluster, less chance": DBSCANLocalEstimator().estimate(layer)["i_ty"],
    }


def on_network(activation: type[nn.Module]) -> tuple[pd.DataFrame, int]:
    """Each rule and the decoder for every layer over training, and how often a far cluster set the scale."""
    torch.manual_seed(0)
    (images, digits), (probe, labels) = flat_mnist(True), flat_mnist(False)
    net, first, rows, far = perceptron(_WIDTHS, activation), {}, [], 0
    for count in (0, 1280, 1280, 2560, 5120, 10_240, 20_480, 60_000, 60_000, 60_000):
        chosen = torch.randperm(len(images))[:count]
        train(net, images[chosen], digits[chosen], epochs=int(count > 0))
        for name, t in capture(net, probe[:_SAMPLES]).items():
            layer = Layer(t, labels[:_SAMPLES])
            first.setdefault(name, float(np.median(layer.geometry.tree.lengths)))
            rows.append({"decoder": DecoderEstimator().estimate(layer)["i_ty"], **rules(layer, first[name])})
            distances = pdist(layer.t)
            clipped = np.sqrt(np.mean(np.minimum(distances, np.percentile(distances, 95)) ** 2))
            far += not np.isclose(layer.geometry.scale, clipped, rtol=1e-4)
    return pd.DataFrame(rows), far


def main() -> None:
    """Print each rule's rank correlation with the decoder on networks, and its error on known tasks."""
    use_one_thread()
    table = {}
    for activation in nn.ReLU, nn.Tanh:
        frame, far = on_network(activation)
        decoder = frame.pop("decoder")
        table[f"{activation.__name__}, rank correlation"] = frame.corrwith(decoder, method="spearman")
        table[f"{activation.__name__}, mean gap"] = frame.sub(decoder, axis=0).mean()
        print(f"{activation.__name__}: a far cluster set the scale at {far} of {len(frame)} points")
    errors = []
    for task in TASKS.values():
        layer = Layer(*task.sample(_SAMPLES, np.random.default_rng(1)))
        found = rules(layer, float(np.median(layer.geometry.tree.lengths)))
        errors.append({"family": task.family, **{rule: value - task.i_ty for rule, value in found.items()}})
    by_family = pd.DataFrame(errors).groupby("family", sort=False).mean().T
    print(pd.DataFrame(table).round(2).to_string(), by_family.round(2).to_string(), sep="\n\nError in bits\n")


if __name__ == "__main__":
    main()
