"""Percentiles of all pairwise distances without holding them: a radix selection on their float32 bits."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from numba import njit

from lightning_mi.geometry.distances import Distances

_BINS = 1 << 16
_COARSE_SHIFT = 15


class Percentile(NamedTuple):
    """A percentile of the pairwise distances, and their root mean square when clipped there."""

    distance: float
    clipped_rms: float


def percentile(distances: Distances, weights: np.ndarray, percent: float) -> Percentile:
    """As `np.percentile(pdist(t), percent)`, to seven digits, where point i stands `weights[i]` times in t."""
    pairs, ranks, fraction = _ranks(weights, percent)
    coarse = np.cumsum(_tally(distances, weights, 0, _COARSE_SHIFT)[0])
    bins = np.searchsorted(coarse, ranks, side="right").tolist()
    low, total = _select(distances, weights, coarse, bins[0], ranks)
    high = low[1] if bins[1] <= bins[0] + 1 else _select(distances, weights, coarse, bins[1], ranks)[0][1]

    cap = np.sqrt(low[0]) + fraction * (np.sqrt(high) - np.sqrt(low[0]))
    mean_square = (total + (pairs - 1 - ranks[0]) * cap**2) / pairs
    found = Percentile(float(cap / np.sqrt(distances.factor)), float(np.sqrt(mean_square / distances.factor)))
    # Outliers can leave the bulk's distances below the rounding error. Copies are at exactly 0.
    if ranks[1] >= _copies(weights) and distances.resolving(found.clipped_rms / 4) is not distances:
        return percentile(distances.finer, weights, percent)
    return found


def exact_percentile(exact: Distances, weights: np.ndarray, percent: float, guess: float) -> float:
    """The percentile to the last bit, given level 2 distances and a `guess` that is right to six digits."""
    _, ranks, fraction = _ranks(weights, percent)
    low, high = (guess**2 * exact.factor * share for share in (1 - 1e-5, 1 + 1e-5))
    below, near = _copies(weights), Counter[float]()
    for start, strip in exact.upper():
        squares = strip.numpy()
        pairs = np.triu(np.outer(weights[start : start + len(strip)], weights[start:]), 1)
        below += pairs[squares < low].sum()
        inside = (low <= squares) & (squares <= high)
        values, places = np.unique(squares[inside], return_inverse=True)
        near.update(dict(zip(values.tolist(), np.bincount(places, pairs[inside]).tolist(), strict=True)))
    values = np.array(sorted(near))
    places = np.searchsorted(below + np.cumsum([near[value] for value in values]), ranks, side="right")
    if below > ranks[0] or places[1] == len(values):
        return guess
    return float(np.quantile(np.sqrt(values[places] / exact.factor), fraction))


def _ranks(weights: np.ndarray, percent: float) -> tuple[int, tuple[int, int], float]:
    """The number of pairs, the two ranks between which the percentile lies, and how far between."""
    count = int(weights.sum())
    pairs = count * (count - 1) // 2
    place = percent / 100 * (pairs - 1)
    return pairs, (int(place), min(int(place) + 1, pairs - 1)), place - int(place)


def _copies(weights: np.ndarray) -> float:
    return float((weights * (weights - 1) / 2).sum())


def _select(
    distances: Distances, weights: np.ndarray, coarse: np.ndarray, first_bin: int, ranks: tuple[int, int]
) -> tuple[np.ndarray, float]:
    """The squares at `ranks`, looked for in two coarse bins, and the sum of all squares up to the first."""
    floor = first_bin << _COARSE_SHIFT
    counts, total = _tally(distances, weights, floor, 0)
    filled = np.flatnonzero(counts)
    squares = (floor + filled).astype(np.int32).view(np.float32).astype(np.float64)
    ends = (coarse[first_bin - 1] if first_bin else 0) + np.cumsum(counts[filled])
    taken = np.clip(ranks[0] + 1 - (ends - counts[filled]), 0, counts[filled])
    found = np.minimum(np.searchsorted(ends, ranks, side="right"), len(filled) - 1)
    return squares[found], total + float((taken * squares).sum())


def _tally(distances: Distances, weights: np.ndarray, floor: int, shift: int) -> tuple[np.ndarray, float]:
    """Pairs counted by (bits − floor) >> shift, and the sum of the squares below the floor."""
    counts, total = np.zeros(_BINS), 0.0
    if floor == 0:
        counts[0] = _copies(weights)
    for start, strip in distances.upper():
        if distances.device is None:
            total += _tally_strip(strip.float().numpy(), weights[start:], floor, shift, counts)
        else:
            total += _tally_strip_in_torch(strip.float(), weights[start:], floor, shift, counts)
    return counts, total


@njit(cache=True, fastmath={"reassoc", "contract"})
def _tally_strip(strip: np.ndarray, weights: np.ndarray, floor: int, shift: int, counts: np.ndarray) -> float:
    total = 0.0
    for i in range(len(strip)):
        row, others = np.ascontiguousarray(strip[i, i + 1 :]), weights[i + 1 :]
        bits, own = row.view(np.int32), weights[i]
        below = 0.0
        if floor:
            for j in range(len(row)):
                below += others[j] * (row[j] if bits[j] < floor else np.float32(0))
        total += own * below
        for j in range(len(row)):
            slot = np.uint64((bits[j] - floor) >> shift)
            if slot < _BINS:
                counts[slot] += own * others[j]
    return total


def _tally_strip_in_torch(
    strip: torch.Tensor, weights: np.ndarray, floor: int, shift: int, counts: np.ndarray
) -> float:
    on_device = torch.from_numpy(weights).to(strip.device)
    pairs = torch.outer(on_device[: len(strip)], on_device).triu_(1)
    slots = (strip.view(torch.int32) - floor) >> shift
    inside = (slots >= 0) & (slots < _BINS)
    # Whole numbers in float64 add exactly, so the order of a GPU's atomic additions does not matter.
    tallied = on_device.new_zeros(_BINS).index_add_(0, slots[inside], pairs[inside])
    counts += tallied.cpu().numpy()
    return float(pairs.mul_(strip).masked_fill_(slots >= 0, 0).sum())
