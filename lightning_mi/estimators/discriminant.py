"""Gaussian classifiers, each row scored by a fit to all the other rows.

Leaving a row out moves its class's mean and changes a scatter matrix by rank one, so the Sherman–Morrison
formula gives all n fits for the price of one. Each function returns (len(SHARPNESS), n): the chance given
to each row's own label, with the log-likelihoods multiplied by each sharpness.
"""

from collections.abc import Callable

import numpy as np
import torch

SHARPNESS = (0.3, 0.6, 1.0, 1.7)
QUADRATIC_DIRECTIONS = 12
_CELLS = 1 << 20


def linear_chances(coordinates: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For classes that share one covariance."""
    x, y = torch.from_numpy(coordinates - coordinates.mean(0)), torch.from_numpy(labels)
    sizes, means = _class_means(x, y)
    residuals = x - means[y]
    scatter = residuals.T @ residuals
    scatter.diagonal().add_(1e-6 * float(x.square().sum()) / x.shape[1] + 1e-300)
    whitening = torch.linalg.inv(torch.linalg.cholesky(scatter)).T
    residuals, means = residuals @ whitening, means @ whitening
    freedom = max(len(y) - 1 - len(sizes), 1)

    def log_likelihoods(rows: slice) -> torch.Tensor:
        own, residual = y[rows], residuals[rows]
        points, spread = residual + means[own], residual.square().sum(1)
        growth = sizes[own] / (sizes[own] - 1).clamp(min=1)
        squares = points.square().sum(1) - 2 * means @ points.T + means.square().sum(1, keepdim=True)
        along = (points * residual).sum(1) - means @ residual.T
        squares.scatter_(0, own[None], (growth**2 * spread)[None])
        along.scatter_(0, own[None], (growth * spread)[None])
        return (squares + along.square() * (growth / (1 - growth * spread).clamp(min=1e-12))) * (-freedom / 2)

    return _chances(log_likelihoods, y, sizes, _CELLS // len(sizes))


def quadratic_chances(coordinates: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For classes with a covariance each, along the leading principal directions.

    Each class's scatter begins at that of one typical row, which keeps small classes regular.
    """
    x, y = torch.from_numpy(coordinates - coordinates.mean(0)), torch.from_numpy(labels)
    variances, directions = (part[..., -QUADRATIC_DIRECTIONS:] for part in torch.linalg.eigh(x.T @ x / len(x)))
    spanned = variances > 1e-8 * variances[-1]
    x = x @ (directions[:, spanned] / variances[spanned].sqrt())
    width = x.shape[1]
    sizes, means = _class_means(x, y)
    by_class = (x - means[y])[y.argsort(stable=True)].split(sizes.long().tolist())
    factors = torch.linalg.cholesky(torch.stack([part.T @ part for part in by_class]) + torch.eye(width).to(x))
    whitening = torch.linalg.inv(factors)
    shifts, log_volumes = (whitening @ means[..., None], factors.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True))

    def density(squares: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        return (count.log() * width - squares * count) / 2

    def log_likelihoods(rows: slice) -> torch.Tensor:
        own = y[rows]
        gaps = (whitening.flatten(0, 1) @ x[rows].T).unflatten(0, (-1, width)).sub_(shifts)
        squares = gaps.square_().sum(1)
        others = (sizes[own] - 1).clamp(min=1)
        growth, spread = sizes[own] / others, squares.gather(0, own[None])
        left = (1 - growth * spread).clamp(min=1e-12)
        without = density(growth**2 * spread / left, others) - left.log() / 2
        return density(squares, sizes[:, None]).scatter_(0, own[None], without) - log_volumes

    return _chances(log_likelihoods, y, sizes, _CELLS // (len(sizes) * max(width, 1)))


def _class_means(x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    sizes = y.bincount().double()
    return sizes, x.new_zeros(len(sizes), x.shape[1]).index_add_(0, y, x) / sizes[:, None]


def _chances(
    log_likelihoods: Callable[[slice], torch.Tensor], y: torch.Tensor, sizes: torch.Tensor, height: int
) -> np.ndarray:
    """Classes run down and rows across, which keeps the sums vectorised when classes are few."""
    chances, sharpness = [], torch.tensor(SHARPNESS, dtype=torch.float32, device="cpu")[:, None, None]
    for start in range(0, len(y), max(height, 1)):
        rows = slice(start, start + max(height, 1))
        logs, own = log_likelihoods(rows), y[rows][None]
        weights = (sharpness * (logs - logs.amax(0)).float()).clamp_(min=-60).exp_()
        priors = sizes.float()[:, None].repeat(1, own.shape[1]).scatter_(0, own, (sizes[own] - 1).float())
        weights *= priors
        chances.append(weights.gather(1, own.expand(len(SHARPNESS), 1, -1))[:, 0] / weights.sum(1))
    return torch.cat(chances, dim=1).double().numpy()
