"""A leave-one-out linear discriminant."""

import numpy as np
import torch

SHARPNESS = (0.25, 0.5, 0.75, 1.0, 1.5)
_CELLS = 1 << 20


def discriminant_chances(coordinates: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(len(SHARPNESS), n): the chance that Gaussian classes with one covariance give each row's own label.

    The model is fitted to all the other rows. Leaving a row out moves its class's mean and changes the
    scatter matrix by rank one, so the Sherman–Morrison formula gives all n fits for the price of one.
    Each sharpness multiplies the log-likelihoods.
    """
    x, y = torch.from_numpy(coordinates), torch.from_numpy(labels)
    x = x - x.mean(0)
    sizes = y.bincount().double()
    means = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, y, x) / sizes[:, None]
    residuals = x - means[y]
    scatter = residuals.T @ residuals
    scatter.diagonal().add_(1e-6 * float(x.square().sum()) / x.shape[1] + 1e-300)
    whitening = torch.linalg.inv(torch.linalg.cholesky(scatter)).T
    residuals, means = residuals @ whitening, means @ whitening
    freedom = max(len(y) - 1 - len(sizes), 1)

    chances = []
    height = max(_CELLS // len(sizes), 1)
    for own, residual in zip(y.split(height), residuals.split(height), strict=True):
        # Classes run down and rows across, which keeps the reductions vectorised when classes are few.
        points, index, others = residual + means[own], own[None], sizes[own] - 1
        growth, spread = sizes[own] / others.clamp(min=1), residual.square().sum(1)
        squares = points.square().sum(1) - 2 * means @ points.T + means.square().sum(1, keepdim=True)
        along = (points * residual).sum(1) - means @ residual.T
        squares.scatter_(0, index, (growth**2 * spread)[None])
        along.scatter_(0, index, (growth * spread)[None])
        squares += along.square() * growth / (1 - growth * spread).clamp(min=1e-12)
        log_priors = sizes.log()[:, None].repeat(1, len(own)).scatter_(0, index, others.log()[None])
        scores = (squares - squares.amin(0)) * (-freedom / 2)
        tempered = [(log_priors + sharpness * scores).softmax(0).gather(0, index) for sharpness in SHARPNESS]
        chances.append(torch.cat(tempered))
    return torch.cat(chances, dim=1).numpy()
