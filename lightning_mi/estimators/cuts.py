"""The DBSCAN proxies at many radii, each for one scan of the dendrogram."""

import numpy as np
from scipy.special import gammaln

from lightning_mi.compiling import compiled
from lightning_mi.discrete.counting import expected_information
from lightning_mi.estimators.cells import is_saturated
from lightning_mi.estimators.layer import Layer

_QUANTITIES = ("log_clusters", "cluster_entropy", "i_xt", "i_ty", "i_ty_chance")


def cut_quantities(layer: Layer, radii: np.ndarray, *, labels: bool = True) -> list[dict[str, float]]:
    """What `DBSCANEstimator.estimate` gives at each of some radii above 0."""
    geometry, y = layer.geometry, layer.y if labels else None
    dendrogram = geometry.dendrogram
    places = dendrogram.places[geometry.inverse]
    table, largest = _scan(
        radii,
        dendrogram.gaps,
        dendrogram.spans,
        np.cumsum(np.bincount(places)),
        np.zeros(len(layer), np.int64) if y is None else y[np.argsort(places)].astype(np.int64),
        gammaln(np.arange(1, len(layer) + 2)),
    )
    names, varies = _QUANTITIES[: 3 if y is None else 5], len(geometry.points) > 1
    return [
        dict(zip(names, row, strict=False)) | {"saturated": float(is_saturated(row[2], most, layer, varies))}
        for row, most in zip(table.tolist(), largest.tolist(), strict=True)
    ]


@compiled()
def _scan(
    radii: np.ndarray, gaps: np.ndarray, spans: np.ndarray, stops: np.ndarray, y: np.ndarray, log_factorials: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The quantities and the largest cluster at each radius. `y` is in line, and a point's rows end at its `stops`."""
    n, in_class = len(y), np.bincount(y)
    shares = np.maximum(np.arange(n + 1), 1) / n
    bits = -shares * np.log2(shares)
    label_entropy, classes = bits[in_class].sum(), np.bincount(in_class)
    chances, seen = np.full(n + 1, np.nan), np.zeros(len(in_class), np.int64)
    table, largest = np.zeros((len(radii), 5)), np.zeros(len(radii), np.int64)
    for rung, radius in enumerate(radii):
        count = first = 0
        # Diameters are in units of the radius, so that a lone point's is 1.
        diameter = total = weighted = i_xt = joint = chance = 0.0
        for place in range(1, len(gaps) + 1):
            if place < len(gaps) and gaps[place] <= radius:
                diameter = max(diameter, spans[place] / radius)
                continue
            stop = stops[place - 1]
            size = stop - first
            if np.isnan(chances[size]):
                one_cell = np.zeros(size + 1, np.int64)
                one_cell[size] = 1
                chances[size] = expected_information(one_cell, classes, log_factorials)
            for row in range(first, stop):
                seen[y[row]] += 1
            for row in range(first, stop):
                joint += bits[seen[y[row]]] if seen[y[row]] else 0.0
                seen[y[row]] = 0
            total += diameter or 1.0
            weighted += diameter * np.log2(diameter) if diameter else 0.0
            i_xt += bits[size]
            chance += chances[size]
            largest[rung] = max(largest[rung], size)
            count, first, diameter = count + 1, stop, 0.0
        table[rung, 0] = np.log2(count)
        table[rung, 1] = max(np.log2(total) - weighted / total, 0.0) if count > 1 else 0.0
        table[rung, 2] = i_xt
        table[rung, 3] = max(min(i_xt + label_entropy - joint, i_xt, label_entropy), 0.0)
        table[rung, 4] = max(chance, 0.0) if count > 1 else 0.0
    return table, largest
