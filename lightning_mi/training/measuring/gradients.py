"""Weight norms, and the signal-to-noise ratio of each layer's gradient (Shwartz-Ziv and Tishby)."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from lightning_mi.activations.batches import Batch
from lightning_mi.activations.modules import named_modules
from lightning_mi.activations.sandbox import Sandbox
from lightning_mi.history import Value
from lightning_mi.training.measuring.replay import Backward, Replay


def gradient_values(runner: Replay, batches: Sequence[Batch], seed: int) -> dict[str, dict[tuple[str, str], Value]]:
    """For each module with weight matrices: their `norm`; and over the probe's batches, the norm of the mean
    gradient (`mean_norm`), the norm of its standard deviation (`std_norm`), and the ratio (`snr`).

    The gradients are those of `training_step`'s loss in training mode, and never reach `.grad`.
    """
    layers = {
        name: weights
        for name, module in named_modules(runner.model).items()
        if name and (weights := [p for p in module.parameters(recurse=False) if p.dim() > 1])
    }
    values = {name: {("weights", "norm"): Value(_norm(weights))} for name, weights in layers.items()}
    means: dict[torch.Tensor, torch.Tensor] = {}
    spreads: dict[torch.Tensor, float] = {}
    count = 0
    for count, gradients in enumerate(_batch_gradients(runner, batches, layers, seed), start=1):
        for weight, gradient in gradients.items():
            # Welford's update: a difference of two sums of squares would lose a high ratio to rounding.
            mean = means.setdefault(weight, torch.zeros_like(gradient))
            gap = gradient - mean
            mean += gap / count
            spreads[weight] = spreads.get(weight, 0.0) + _norm([gap]) ** 2 * (count - 1) / count
    for name, weights in layers.items():
        trained = [weight for weight in weights if weight in means]
        if trained and count > 1:
            signal = _norm([means[weight] for weight in trained])
            noise = math.sqrt(sum(spreads[weight] for weight in trained) / (count - 1))
            values[name] |= {("gradient", "mean_norm"): Value(signal), ("gradient", "std_norm"): Value(noise)}
            if noise > 0:
                values[name]["gradient", "snr"] = Value(signal / noise)
    return {name: {k: v for k, v in found.items() if math.isfinite(v.value)} for name, found in values.items()}


def _batch_gradients(
    runner: Replay, batches: Sequence[Batch], layers: Mapping[str, Sequence[torch.Tensor]], seed: int
) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    # A short last batch is noisier than the rest.
    full = [batch for batch in batches if batch.size == batches[0].size]
    with Sandbox(runner.model, runner.others) as sandbox:
        sandbox.rewind()
        with runner.running(training=True):
            for index, batch in enumerate(full):
                sandbox.random.seed(seed, index)
                with torch.enable_grad():
                    try:
                        loss = runner.run(runner.prepare(batch.data), index)
                    except Backward as backward:
                        loss = backward.args[0]
                    loss = loss["loss"] if isinstance(loss, Mapping) else loss
                    weights = list({w: None for some in layers.values() for w in some if w.requires_grad})
                    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
                yield {w: g.to_dense().float() for w, g in zip(weights, gradients, strict=True) if g is not None}


def _norm(tensors: Sequence[torch.Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor.detach().float())) for tensor in tensors))
