"""The information in a layer plus Gaussian noise, by Monte Carlo (Goldfeld et al.)."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lightning_mi.estimators.arguments import freeze, positive, whole
from lightning_mi.estimators.cells import at_ceiling
from lightning_mi.estimators.kernel import noise_width
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.protocol import Estimator
from lightning_mi.geometry.gaussians import cross_squares

_CHUNK_CELLS = 1 << 23


@dataclass(frozen=True, init=False)
class NoisyChannelEstimator(Estimator):
    """`i_xt` = h(T + Z) − h(Z) in bits for Z ~ N(0, σ²I), and `i_ty` = h(T + Z) − h(T + Z | Y).

    T + Z is taken as the mixture of N(tᵢ, σ²I) over the samples. `i_xt` lies between the two bounds of
    `KernelEstimator`, up to the Monte Carlo error. In many dimensions each sample's own component
    dominates, so both quantities reach their ceilings, for shuffled labels too.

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

    def estimate(self, layer: Layer) -> dict[str, float]:
        """Time is O(max(draws, n) · nd). The noise is seeded, so the values repeat."""
        sigma, order = self.sigma or noise_width(layer), layer.canonical_order()
        t = layer.t[order]
        labels = torch.from_numpy(np.zeros(len(t), np.int64) if layer.y is None else layer.y[order])
        labels = labels.to(layer.device or "cpu")
        log_shares = (labels.bincount().double() / len(t)).log()
        sources = np.tile(np.arange(len(t)), -(-self.draws // len(t)))
        generator, i_xt, i_ty = np.random.default_rng(0), 0.0, 0.0
        for chunk in np.array_split(sources, -(-len(sources) * t.shape[1] // _CHUNK_CELLS)):
            noisy = t[chunk] + sigma * generator.standard_normal((len(chunk), t.shape[1]))
            for start, squares in cross_squares(noisy, t, layer.device):
                own = torch.from_numpy(chunk[start : start + len(squares)]).to(squares.device)
                # Each component's density over the source's own, in which the noise's entropy cancels.
                ratios = (squares.gather(1, own[:, None]) - squares).div_(2 * sigma**2).clamp_(min=-80).exp_()
                total = ratios.mean(1).log()
                within = ratios.mul_(labels[own, None] == labels).mean(1).log() - log_shares[labels[own]]
                i_xt, i_ty = i_xt - float(total.sum()), i_ty + float((within - total).sum())
        i_xt, i_ty = (max(0.0, nats / len(sources) / math.log(2)) for nats in (i_xt, i_ty))
        quantities = {"i_xt": i_xt} if layer.y is None else {"i_xt": i_xt, "i_ty": i_ty}
        return quantities | {"saturated": float(at_ceiling(i_xt, layer))}
