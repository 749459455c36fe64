"""Rényi entropy of a kernel matrix's spectrum (Giraldo et al.; Wickstrøm et al.)."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lightning_mi.discrete.counting import entropy_of_counts
from lightning_mi.estimators.arguments import freeze, positive
from lightning_mi.estimators.cells import at_ceiling
from lightning_mi.estimators.kernel import hangs_on_few_rows, labellings, noise_width
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.protocol import Estimator

MAX_SAMPLES = 5_000


@dataclass(frozen=True, init=False)
class MatrixEntropyEstimator(Estimator):
    """S(A) = log(Σ λᵅ) / (1 − α) in bits, over the eigenvalues of a Gaussian kernel matrix of trace 1.

    `i_xt` is S(T), since distinct inputs have the identity as their matrix. `i_ty` is S(T) + S(Y) − S(T, Y),
    where Y's matrix says whether two labels are equal, and the joint one is the elementwise product.
    `i_ty_chance` is `i_ty` for one shuffle of the labels.
    These are not Shannon information. Time is O(n³) and memory O(n²), so n is limited to 5,000.

    See [Giraldo et al.](https://arxiv.org/abs/1211.2459) and
    [Wickstrøm et al.](https://arxiv.org/abs/1909.11396).

    Args:
        sigma: The kernel is exp(−distance² / 2σ²). None is a quarter of the layer's scale.
        alpha: The order. 1 is the limit, −Σ λ log λ.
        name: "matrix_entropy" if None.

    >>> from lightning_mi import measure
    >>> gap = math.sqrt(2 * math.log(2))  # where the kernel is 0.5
    >>> round(measure([0, gap], estimators=MatrixEntropyEstimator(1))["matrix_entropy"]["i_xt"], 6)
    0.811278
    """

    sigma: float | None
    alpha: float
    name: str

    def __init__(self, sigma: float | None = None, *, alpha: float = 1.0, name: str | None = None):
        sigma = None if sigma is None else positive("sigma", sigma)
        freeze(self, sigma=sigma, alpha=positive("alpha", alpha), name=name or "matrix_entropy")

    def hangs(self, layer: Layer) -> bool:
        """Whether the values follow a scale that a few rows have set."""
        return self.sigma is None and hangs_on_few_rows(layer)

    def estimate(self, layer: Layer) -> dict[str, float]:
        """The joint matrix has a block for each class, so its spectrum is that of the classes together."""
        if len(layer) > MAX_SAMPLES:
            raise ValueError(
                f"Matrix entropy takes at most {MAX_SAMPLES:,} samples, not {len(layer):,}, since its time "
                "grows as n³. Measure a random subset."
            )
        sigma = self.sigma or noise_width(layer)
        quantities = {"i_xt": self._entropy(_spectrum(layer, sigma))}
        for quantity, labelled in labellings(layer).items():
            parts = list(labelled.classes())
            joint = self._entropy(np.concatenate([_spectrum(part, sigma) for part in parts]))
            quantities[quantity] = quantities["i_xt"] + self._entropy(np.array([len(part) for part in parts])) - joint
        return quantities | {"saturated": float(at_ceiling(quantities["i_xt"], layer))}

    def _entropy(self, spectrum: np.ndarray) -> float:
        if self.alpha == 1:
            return entropy_of_counts(spectrum)
        relative = spectrum / spectrum.max()
        log_sum = math.log2((relative**self.alpha).sum()) - self.alpha * math.log2(relative.sum())
        return log_sum / (1 - self.alpha) + 0.0


def _spectrum(layer: Layer, sigma: float) -> np.ndarray:
    """The kernel matrix's eigenvalues that rounding cannot explain. Copies of a row become a weight."""
    geometry = layer.geometry
    distances = geometry.distances.resolving(sigma / 1000)
    squares = torch.cat([strip for _, strip in distances.rows(np.arange(len(geometry.points)))]).double()
    roots = torch.from_numpy(np.sqrt(geometry.weights)).to(squares.device)
    kernel = squares.div_(-2 * sigma**2 * distances.factor).clamp_(min=-100).exp_()
    spectrum = torch.linalg.eigvalsh(kernel.mul_(roots).mul_(roots[:, None])).cpu().numpy()
    return spectrum[spectrum > 1e-12 * spectrum.max()]
