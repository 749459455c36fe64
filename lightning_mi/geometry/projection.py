"""A layer's leading principal directions, found without labels."""

import numpy as np
import torch

from lightning_mi.geometry.distances import Distances

_FAR = 3.0


def principal_coordinates(distances: Distances, count: int) -> np.ndarray:
    """The points in at most `count` float64 coordinates of about unit size.

    Points over three times as far from the centre as the 95th percentile are drawn in to that radius, so
    that outliers do not set the directions. Wide layers take two rounds of subspace iteration.
    """
    centred, radii = distances.centred, np.sqrt(distances.norms)
    limit = _FAR * np.sort(radii)[int(0.95 * len(radii))]
    shrink = torch.from_numpy(1 / np.maximum(radii, limit)).to(centred)[:, None]
    if centred.shape[1] <= count:
        return (centred * shrink).double().cpu().numpy()
    start = np.random.default_rng(0).standard_normal((centred.shape[1], count))
    coordinates = centred @ torch.from_numpy(start).to(centred) * shrink
    for _ in range(2):
        directions = ((coordinates - coordinates.mean(0)) * shrink).T @ centred
        coordinates = centred @ torch.linalg.qr(directions.T).Q * shrink
    return coordinates.double().cpu().numpy()
