"""Nearest neighbours in their exact order, with exact ties."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numba import njit

from lightning_mi.geometry.arithmetic import exact_square
from lightning_mi.geometry.distances import Distances

_LIST_CELLS = 1 << 22


class Neighbours(NamedTuple):
    """For each of `rows`, a list of other points, nearest first.

    Attributes:
        rows: (m,) the points asked about.
        indices: (m, k) their neighbours.
        keys: (m, k) numbers that order and tie as the exact distances do.
        proven: (m,) how much of each list is certain. No tie reaches past it.
        horizon: (m,) no point past the proven ones has a smaller squared distance; infinite if none is left.
    """

    rows: np.ndarray
    indices: np.ndarray
    keys: np.ndarray
    proven: np.ndarray
    horizon: np.ndarray


def shortlist(distances: Distances, rows: np.ndarray, groups: np.ndarray, length: int) -> Neighbours:
    """Lists of `length` for `rows`, among the points outside each one's own group."""
    length = min(length, len(groups))
    indices, keys = np.empty((len(rows), length), np.int32), np.empty((len(rows), length))
    groups, done = groups.astype(np.int32), 0
    for some, strip in distances.rows(rows):
        part = slice(done, done := done + len(some))
        if distances.device is None:
            _least(strip.numpy(), groups[some], groups, indices[part], keys[part])
        else:
            on_device = torch.from_numpy(groups).to(strip.device)
            own = on_device[torch.from_numpy(some), None] == on_device
            least = strip.masked_fill(own, torch.inf).topk(length, largest=False)
            indices[part], keys[part] = least.indices.cpu().numpy(), least.values.cpu().numpy()
    bounds = distances.slack, distances.relative, distances.factor
    return Neighbours(rows, indices, keys, *_settle(distances.points, rows, indices, keys, *bounds))


def complete(distances: Distances, lists: Neighbours, groups: np.ndarray, least: int) -> Iterator[Neighbours]:
    """`lists` in parts, each row once, with those that prove fewer than `least` neighbours made longer."""
    short = (lists.proven < least) & np.isfinite(lists.horizon)
    yield Neighbours(*(field[~short] for field in lists)) if short.any() else lists
    rows, length = lists.rows[short], 4 * lists.indices.shape[1]
    if len(rows) and distances.dtype == np.float32:
        distances = distances.finer
    height = max(_LIST_CELLS // length, 1)
    for start in range(0, len(rows), height):
        longer = shortlist(distances, rows[start : start + height], groups, length)
        yield from complete(distances, longer, groups, least)


@njit(cache=True)
def _least(
    strip: np.ndarray, own: np.ndarray, groups: np.ndarray, indices: np.ndarray, keys: np.ndarray
) -> None:
    """The k least of each row outside its own group, sorted and padded with infinity.

    A row is folded into lanes. The k-th least of the lanes' minima bounds the row's k-th least, so only
    about k lanes need a second look.
    """
    count, length = len(groups), indices.shape[1]
    lanes = (4 * length + 63) // 64 * 64
    minima, infinity = np.empty(lanes, strip.dtype), strip.dtype.type(np.inf)
    found, values = np.empty(count + 1, np.int32), np.empty(count + 1, strip.dtype)
    for i in range(len(strip)):
        row, group = strip[i], own[i]
        minima[:] = infinity
        for start in range(0, count, lanes):
            part, part_groups = row[start : start + lanes], groups[start : start + lanes]
            for j in range(len(part)):
                value = part[j]
                value = infinity if part_groups[j] == group else value
                minima[j] = value if value < minima[j] else minima[j]
        bound, size = _bound(minima, length), 0
        for lane in range(lanes):
            if minima[lane] <= bound:
                for j in range(lane, count, lanes):
                    found[size], values[size] = j, row[j]
                    size += (row[j] <= bound) & (groups[j] != group)
        _sort(values[:size], found[:size])
        for place in range(length):
            indices[i, place] = found[place] if place < size else 0
            keys[i, place] = values[place] if place < size else np.inf


@njit(cache=True)
def _bound(values: np.ndarray, least: int) -> float:
    """A value that `least` of `values`, or only a few more, do not exceed; found by bisecting float32 bits."""
    bits = values.astype(np.float32).view(np.int32)
    low, high = np.int32(0), np.int32(0x7F800000)
    while low < high:
        middle, under = np.int32(low + (high - low) // 2), np.int32(0)
        for j in range(len(bits)):
            under = np.int32(under + (bits[j] <= middle))
        if under < least:
            low = np.int32(middle + 1)
        else:
            high = middle
            if under <= least + 2:
                break
    # One step up covers float64 values that were rounded down.
    return np.int32(min(high + 1, 0x7F800000)).view(np.float32)


@njit(cache=True)
def _sort(keys: np.ndarray, items: np.ndarray) -> None:
    if len(keys) > 128:
        order = np.argsort(keys, kind="mergesort")
        keys[:], items[:] = keys[order], items[order]
        return
    for i in range(1, len(keys)):
        key, item, place = keys[i], items[i], np.uint64(i)
        while place > 0 and keys[place - np.uint64(1)] > key:
            keys[place], items[place] = keys[place - np.uint64(1)], items[place - np.uint64(1)]
            place -= np.uint64(1)
        keys[place], items[place] = key, item


@njit(cache=True)
def _settle(
    points: np.ndarray,
    rows: np.ndarray,
    indices: np.ndarray,
    keys: np.ndarray,
    slack: np.ndarray,
    relative: float,
    factor: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Put exact keys in every run of entries whose error bounds overlap. A list's last run may go on
    beyond the list, so it is not proven."""
    proven, horizon = np.zeros(len(rows), np.int64), np.empty(len(rows))
    for i in range(len(rows)):
        key, index, margin, start = keys[i], indices[i], slack[rows[i]], 0
        for stop in range(1, len(key)):
            if key[start] == np.inf:
                break
            if key[stop] * (1 - relative) - margin > key[stop - 1] * (1 + relative) + margin:
                if stop - start > 1:
                    for place in range(start, stop):
                        key[place] = exact_square(points, rows[i], index[place]) * factor
                    _sort(key[start:stop], index[start:stop])
                start = stop
        proven[i], horizon[i] = start, max(key[start] * (1 - relative) - margin, 0.0) / factor
    return proven, horizon
