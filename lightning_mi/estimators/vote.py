"""A leave-one-out vote of nearest neighbours."""

import numpy as np

from lightning_mi.compiling import compiled
from lightning_mi.geometry import Geometry

NEIGHBOUR_COUNTS = np.array([3, 5, 10, 20, 40])


def vote_shares(geometry: Geometry, labels: np.ndarray) -> np.ndarray:
    """(len(NEIGHBOUR_COUNTS), n): the share of each row's k nearest other rows that have its label.

    Rows tied at the k-th distance share the votes that are left, so row order cannot leak in.
    """
    order = np.lexsort([labels, geometry.inverse])
    bounds = np.concatenate([[0], np.cumsum(geometry.weights)]).astype(np.int64)
    counts = np.minimum(NEIGHBOUR_COUNTS, len(labels) - 1)
    shares = np.empty((len(labels), len(counts)))
    for lists in geometry.neighbours(int(counts[-1])):
        _vote(lists.rows, lists.indices, lists.keys, lists.proven, bounds, labels[order], counts, shares)
    unsorted = np.empty((len(counts), len(labels)))
    unsorted[:, order] = shares.T
    return unsorted


@compiled()
def _vote(
    points: np.ndarray,
    indices: np.ndarray,
    keys: np.ndarray,
    proven: np.ndarray,
    bounds: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Point p's rows are `bounds[p]:bounds[p + 1]`, sorted by label. Voters come in rings of one distance."""
    for i in range(len(points)):
        start, stop = bounds[points[i]], bounds[points[i] + 1]
        for row in range(start, stop):
            label = labels[row]
            ring, ring_hits = stop - start - 1, _matches(labels, start, stop, label) - 1
            seen = hits = place = done = 0
            while True:
                while done < len(counts) and seen + ring >= counts[done]:
                    shares[row, done] = (hits + ring_hits * (counts[done] - seen) / ring) / counts[done]
                    done += 1
                if done == len(counts):
                    break
                seen, hits, ring, ring_hits, key = seen + ring, hits + ring_hits, 0, 0, keys[i, place]
                while place < proven[i] and keys[i, place] == key:
                    first, last = bounds[indices[i, place]], bounds[indices[i, place] + 1]
                    ring += last - first
                    if last - first == 1:
                        ring_hits += labels[first] == label
                    else:
                        ring_hits += _matches(labels, first, last, label)
                    place += 1


@compiled()
def _matches(labels: np.ndarray, start: int, stop: int, label: int) -> int:
    part = labels[start:stop]
    return int(np.searchsorted(part, label + 1) - np.searchsorted(part, label))
