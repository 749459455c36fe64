"""Kolchinsky and Tracey's pairwise bounds on the information left after Gaussian noise."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lightning_mi.estimators.arguments import freeze, positive
from lightning_mi.estimators.cells import at_ceiling
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.protocol import Estimator
from lightning_mi.geometry.gaussians import cross_squares

# Multiples of σ that two passes try. Beyond them lies σ = ∞, which scores 0.
_WIDENINGS = (1, 1.2, 1.45, 1.75, 2.1, 2.6, 3.3, 4.5, 7, 12)


@dataclass(frozen=True, init=False)
class KernelEstimator(Estimator):
    """`i_xt` = −meanᵢ log meanⱼ k(tᵢ, tⱼ) in bits, with k = exp(−‖tᵢ − tⱼ‖² / 2σ²) and j = i included.

    That is an upper bound on what T plus noise of width σ keeps of X. With `sigma` given there are also
    `i_xt_lower`, the same with 2σ, and `i_ty` = `i_xt` − Σ p(y) · `i_xt` within class y.

    A random layer has noise of its own. Its only quantity is the lower bound from two passes t and t′,
    `i_xt` = meanᵢ log[k(tᵢ, t′ᵢ) / meanⱼ k(tᵢ, t′ⱼ)], at the best width from σ upwards.

    Args:
        sigma: The noise's width. None is a quarter of the layer's scale, taken anew each time.
        name: "kernel" if None.

    >>> from lightning_mi import measure
    >>> values = measure([-1, 1], estimators=KernelEstimator(1))["kernel"]
    >>> round(values["i_xt_lower"], 6), round(values["i_xt"], 6)
    (0.316051, 0.816882)
    """

    sigma: float | None
    name: str
    handles_noise = True

    def __init__(self, sigma: float | None = None, *, name: str | None = None):
        freeze(self, sigma=None if sigma is None else positive("sigma", sigma), name=name or "kernel")

    def estimate(self, layer: Layer) -> dict[str, float]:
        """Time is O(n²d) and memory O(nd)."""
        sigma = self.sigma or noise_width(layer)
        if layer.second_pass is not None:
            quantities = {"i_xt": _two_pass_bound(layer, layer.second_pass, sigma)}
        else:
            quantities = {"i_xt": _bound(layer, sigma)}
            if self.sigma is not None:
                quantities["i_xt_lower"] = _bound(layer, 2 * sigma)
                if layer.y is not None:
                    within = sum(len(part) / len(layer) * _bound(part, sigma) for part in layer.classes())
                    quantities["i_ty"] = quantities["i_xt"] - within
        return quantities | {"saturated": float(at_ceiling(quantities["i_xt"], layer))}


def noise_width(layer: Layer) -> float:
    """The default σ, a quarter of the scale. Any width serves a constant layer."""
    return layer.whole.geometry.scale / 4 or 1.0


def _bound(layer: Layer, sigma: float) -> float:
    geometry = layer.geometry
    return max(0.0, -float(np.average(np.log2(geometry.kernel_means(sigma)), weights=geometry.weights)))


def _two_pass_bound(layer: Layer, second_pass: np.ndarray, sigma: float) -> float:
    totals = np.zeros(len(_WIDENINGS))
    for start, squares in cross_squares(layer.t, second_pass, layer.device):
        nearest = squares.amin(1, keepdim=True)
        gaps = ((squares - nearest) / (-2 * math.log(2) * sigma**2)).float()
        for place, widening in enumerate(_WIDENINGS):
            logs = gaps / widening**2
            own = logs.diagonal(start).sum(dtype=torch.float64)
            totals[place] += float(own - logs.clamp_(min=-100).exp2_().mean(1).double().log2().sum())
    return max(0.0, float(totals.max()) / len(layer))
