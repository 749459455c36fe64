"""A layer's leading principal directions, found without labels."""

import numpy as np
import torch

from lightning_mi.geometry.distances import Distances

_FAR = 1.5
_KEPT_WHOLE = 64
_DIRECTIONS = 32


def principal_coordinates(distances: Distances) -> np.ndarray:
    """The points in float64 and at about unit size: whole up to 64 units, and else along 32 directions.

    Points over 1.5 times as far from the centre as the 95th percentile are drawn in to that radius, so
    that outliers do not set the directions. Those come from one round of subspace iteration.
    """
    centred, radii = distances.centred, np.sqrt(distances.norms)
    limit = _FAR * np.sort(radii)[int(0.95 * len(radii))]
    shrink = torch.from_numpy(1 / np.maximum(radii, limit)).to(centred)[:, None]
    if centred.shape[1] <= _KEPT_WHOLE:
        return (centred * shrink).double().cpu().numpy()
    start = np.random.default_rng(0).standard_normal((centred.shape[1], _DIRECTIONS))
    coordinates = centred @ torch.from_numpy(start).to(centred) * shrink
    directions = ((coordinates - coordinates.mean(0)) * shrink).T @ centred
    return (centred @ torch.linalg.qr(directions.T).Q * shrink).double().cpu().numpy()
