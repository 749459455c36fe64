"""Each cluster's largest distance. Only points far from its centre can be its ends."""

import numpy as np
import torch

from lightning_mi.compiling import compiled
from lightning_mi.geometry.arithmetic import NARROW, as_columns, exact_square, exact_squares, squares_from
from lightning_mi.geometry.distances import STRIP_CELLS

_SAFETY = 1 + 1e-9
_STRIP_ROWS = 128


def diameters(points: np.ndarray, clusters: np.ndarray, device: torch.device | None) -> np.ndarray:
    """The diameter of each cluster of (n, d) points; 0 for a lone point."""
    members, bounds, radii, squares = _outskirts(points, clusters)
    if device is None and points.shape[1] <= NARROW:
        _search(as_columns(points[members]), bounds, radii, squares)
    elif len(members):
        partners = _farthest(points, members, bounds, squares, device or torch.device("cpu"))
        np.maximum.at(squares, clusters[members], exact_squares(points, members, partners))
    return np.sqrt(squares)


@compiled(fastmath={"reassoc", "contract"})
def _outskirts(points: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, ...]:
    """The points that could beat a first guess at their cluster's diameter.

    Returns them by cluster and then farthest from its centre first, where each cluster's begin, their
    distances from the centre, and the guesses squared.
    """
    sizes = np.bincount(clusters)
    stops = np.cumsum(sizes)
    order, free = np.empty(len(clusters), np.int64), stops - sizes
    for point in range(len(clusters)):
        order[free[clusters[point]]] = point
        free[clusters[point]] += 1

    members, radii = np.empty(len(clusters), np.int64), np.empty(len(clusters))
    bounds, squares = np.zeros(len(sizes) + 1, np.int64), np.zeros(len(sizes))
    for cluster in range(len(sizes)):
        kept = bounds[cluster]
        if sizes[cluster] > 1:
            inside = order[stops[cluster] - sizes[cluster] : stops[cluster]]
            centre = np.zeros(points.shape[1])
            for point in inside:
                for unit in range(len(centre)):
                    centre[unit] += points[point, unit]
            reach = _lengths(points, inside, centre / len(inside))
            end = inside[reach.argmax()]
            other_end = inside[_lengths(points, inside, points[end].astype(np.float64)).argmax()]
            squares[cluster] = exact_square(points, end, other_end)
            if len(inside) > 2:
                far = np.nonzero((reach + reach.max()) * _SAFETY > np.sqrt(squares[cluster]))[0]
                for place in far[np.argsort(-reach[far])]:
                    members[kept], radii[kept] = inside[place], reach[place]
                    kept += 1
        bounds[cluster + 1] = kept
    return members[: bounds[-1]], bounds, radii[: bounds[-1]], squares


@compiled(fastmath={"reassoc", "contract"})
def _lengths(points: np.ndarray, rows: np.ndarray, origin: np.ndarray) -> np.ndarray:
    lengths = np.empty(len(rows))
    for place in range(len(rows)):
        row, total = points[rows[place]], 0.0
        for unit in range(len(origin)):
            gap = row[unit] - origin[unit]
            total += gap * gap
        lengths[place] = np.sqrt(total)
    return lengths


@compiled()
def _search(columns: np.ndarray, bounds: np.ndarray, radii: np.ndarray, squares: np.ndarray) -> None:
    """Raise `squares` to the truth, trying only pairs whose radii add up to more than the best so far."""
    fresh = np.empty(len(radii))
    fresh_bits, square_bits = fresh.view(np.int64), squares.view(np.int64)
    for cluster in range(len(squares)):
        point, stop = bounds[cluster], bounds[cluster + 1]
        while point + 1 < stop:
            needed = np.sqrt(squares[cluster]) / _SAFETY - radii[point]
            while stop > point + 1 and radii[stop - 1] < needed:
                stop -= 1
            squares_from(columns, point, point + 1, fresh[: stop - point - 1])
            most = square_bits[cluster]
            for j in range(stop - point - 1):
                most = max(most, fresh_bits[j])
            square_bits[cluster] = most
            point += 1


def _farthest(
    points: np.ndarray, members: np.ndarray, bounds: np.ndarray, squares: np.ndarray, device: torch.device
) -> np.ndarray:
    """For each member, the farthest later one of its cluster, by products along the diagonal band.

    Each cluster is moved to the origin and brought to unit size first, so that rounding is relative to its
    own diameter, however tight it is.
    """
    clusters = np.repeat(np.arange(len(squares)), np.diff(bounds))
    local = np.empty((len(members), points.shape[1]), np.float32 if device.type == "cpu" else np.float64)
    _localise(points, members, members[bounds[clusters]], np.sqrt(squares[clusters]), local)
    moved, groups = torch.from_numpy(local).to(device), torch.from_numpy(clusters).to(device)
    norms = torch.linalg.vector_norm(moved, dim=1).square()
    height = _STRIP_ROWS if device.type == "cpu" else max(STRIP_CELLS // len(members), 1)
    partners = []
    for start in range(0, len(members), height):
        rows = slice(start, start + height)
        band = slice(start, int(bounds[clusters[rows][-1] + 1]))
        scores = torch.addmm(norms[band], moved[rows], moved[band].T, alpha=-2)
        partners.append(start + scores.masked_fill_(groups[rows, None] != groups[band], -torch.inf).argmax(1))
    return members[torch.cat(partners).cpu().numpy()]


@compiled()
def _localise(points: np.ndarray, members: np.ndarray, origins: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    for place in range(len(members)):
        row, origin, shrink = points[members[place]], points[origins[place]], 1 / sizes[place]
        for unit in range(len(row)):
            out[place, unit] = (np.float64(row[unit]) - np.float64(origin[unit])) * shrink
