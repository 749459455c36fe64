"""The information in a layer plus Gaussian noise, by Monte Carlo (Goldfeld et al.)."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lightning_mi.estimators.arguments import freeze, positive, whole
from lightning_mi.estimators.cells import at_ceiling
from lightning_mi.estimators.kernel import hangs_on_few_rows, labellings, noise_width
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.protocol import Estimator
from lightning_mi.geometry.gaussians import cross_squares

_CHUNK_CELLS = 1 << 23


@dataclass(frozen=True, init=False)
class NoisyChannelEstimator(Estimator):
    """`i_xt` = h(T + Z) − h(Z) in bits for Z ~ N(0, σ²I), and `i_ty` = h(T + Z) − h(T + Z | Y).

    T + Z is taken as the mixture of N(tᵢ, σ²I) over the samples. `i_xt` lies between the two bounds of
    `KernelEstimator`, up to the Monte Carlo error. In many dimensions each sample's own component
    dominates, so both quantities reach their ceilings, and so does `i_ty_chance`, which is `i_ty` for one shuffle
    of the labels.

    See [Goldfeld et al.](https://arxiv.org/abs/1810.05728).

    Args:
        sigma: The noise's width. None is a quarter of the layer's scale, as for `KernelEstimator`.
        draws: Noisy points in all, rounded up to the same number for each sample.
        name: "noisy_channel" if None.

    >>> from lightning_mi import measure
    >>> round(measure([-1, 1], estimators=NoisyChannelEstimator(1, draws=10**6))["noisy_channel"]["i_xt"], 2)
    0.49
    """

    sigma: float | None
    draws: int
    name: str

    def __init__(self, sigma: float | None = None, *, draws: int = 8192, name: str | None = None):
        sigma = None if sigma is None else positive("sigma", sigma)
        freeze(self, sigma=sigma, draws=whole("draws", draws, 1), name=name or "noisy_channel")

    def hangs(self, layer: Layer) -> bool:
        """Whether the values follow a scale that a few rows have set."""
        return self.sigma is None and hangs_on_few_rows(layer)

    def estimate(self, layer: Layer) -> dict[str, float]:
        """Time is O(max(draws, n) · nd). The noise is seeded, so the values repeat."""
        sigma, order = self.sigma or noise_width(layer), layer.canonical_order()
        t = layer.t[order]
        targets = {
            quantity: torch.from_numpy(np.asarray(labelled.y)[order]).to(layer.device or "cpu")
            for quantity, labelled in labellings(layer).items()
        }
        sources = np.tile(np.arange(len(t)), -(-self.draws // len(t)))
        generator, nats = np.random.default_rng(0), dict.fromkeys(["i_xt", *targets], 0.0)
        for chunk in np.array_split(sources, -(-len(sources) * t.shape[1] // _CHUNK_CELLS)):
            noisy = t[chunk] + sigma * generator.standard_normal((len(chunk), t.shape[1]))
            for start, squares in cross_squares(noisy, t, layer.device):
                own = torch.from_numpy(chunk[start : start + len(squares)]).to(squares.device)
                # Each component's density over the source's own, in which the noise's entropy cancels.
                ratios = (squares.gather(1, own[:, None]) - squares).div_(2 * sigma**2).clamp_(min=-80).exp_()
                total = ratios.mean(1).log()
                nats["i_xt"] -= float(total.sum())
                for quantity, labels in targets.items():
                    same = labels[own, None] == labels
                    nats[quantity] += float((((ratios * same).sum(1) / same.sum(1)).log() - total).sum())
        quantities = {quantity: max(0.0, found / len(sources) / math.log(2)) for quantity, found in nats.items()}
        return quantities | {"saturated": float(at_ceiling(quantities["i_xt"], layer))}
