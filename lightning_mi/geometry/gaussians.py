"""Sums of Gaussian kernels over all pairs, a strip at a time."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from lightning_mi.geometry.distances import Distances

_CROSS_CELLS = 1 << 20


def kernel_sums(distances: Distances, weights: np.ndarray, sigma: float) -> np.ndarray:
    """Σⱼ weightsⱼ · exp(−‖tᵢ − tⱼ‖² / 2σ²) for every i, with j = i included."""
    distances = distances.resolving(sigma)
    rate = max(-math.log2(math.e) / 2 / sigma / sigma / distances.factor, -np.finfo(distances.dtype).max)
    masses = torch.from_numpy(weights.astype(distances.dtype)).to(distances.device or "cpu")
    sums = torch.zeros_like(masses, dtype=torch.float64)
    for start, strip in distances.upper():
        stop = start + len(strip)
        # Terms below 2⁻¹⁰⁰ count for nothing, and denormal ones are slow.
        kernel = (strip * float(rate)).clamp_(min=-100).exp2_()
        sums[start:stop] += kernel @ masses[start:]
        sums[stop:] += masses[start:stop] @ kernel[:, len(strip) :]
    return sums.cpu().numpy()


def cross_squares(
    first: np.ndarray, second: np.ndarray, device: torch.device | None
) -> Iterator[tuple[int, torch.Tensor]]:
    """(start, float64 squared distances from `first[start:stop]` to all of `second`), down all of `first`."""
    centre = np.median(second[:: max(len(second) // 32, 1)], axis=0).astype(np.float64)
    columns = torch.from_numpy(second - centre).to(device or "cpu")
    norms = torch.linalg.vector_norm(columns, dim=1).square()
    height = max(_CROSS_CELLS // len(second), 16)
    for start in range(0, len(first), height):
        rows = torch.from_numpy(first[start : start + height] - centre).to(columns.device)
        squares = torch.addmm(norms, rows, columns.T, alpha=-2).add_(rows.square().sum(1, keepdim=True))
        yield start, squares.clamp_(min=0)
