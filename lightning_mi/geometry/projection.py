"""A layer's leading principal directions, found without labels."""

import numpy as np
import torch

from lightning_mi.geometry.distances import Distances
from lightning_mi.geometry.products import times

_FAR = 1.5
_KEPT_WHOLE = 64
_DIRECTIONS = 32


def principal_coordinates(distances: Distances) -> np.ndarray:
    """The points in float64 and at about unit size: whole up to 64 units, and else along 32 directions.

    Points over 1.5 times as far from the centre as the 95th percentile are drawn in to that radius, so
    that outliers do not set the directions. Those come from one round of subspace iteration.
    """
    centred, radii = distances.centred, np.sqrt(distances.norms)
    limit = far_limit(radii)
    if centred.shape[1] > _KEPT_WHOLE:
        shrink = torch.from_numpy(1 / np.maximum(radii, limit)).to(centred)[:, None]
        start = np.random.default_rng(0).standard_normal((centred.shape[1], _DIRECTIONS))
        sketch = times(centred, torch.from_numpy(start).to(centred)) * shrink
        directions = np.linalg.qr(times(((sketch - sketch.mean(0)) * shrink).T, centred).cpu().numpy().T)[0]
        centred = times(centred, torch.from_numpy(directions).to(centred))
    # About a mean of the points, so that drawing one in cannot lift it out of the space that they span.
    coordinates = centred.double().cpu().numpy()
    coordinates = coordinates - coordinates[radii <= limit].mean(0)
    radii = np.sqrt(np.einsum("ij,ij->i", coordinates, coordinates))
    return coordinates / np.maximum(radii, far_limit(radii))[:, None]


def far_limit(radii: np.ndarray) -> float:
    """The distance from the centre to which outliers are drawn in."""
    return _FAR * np.sort(radii)[int(0.95 * len(radii))] or 1.0
