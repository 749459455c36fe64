"""Nearest neighbours in their exact order, with exact ties."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from lightning_mi.compiling import compiled
from lightning_mi.geometry.arithmetic import close_square, exact_square
from lightning_mi.geometry.distances import Distances

_LIST_CELLS = 1 << 22
_FEW_ROWS = 64
_RANKED = 64
_SHORT_RUN = 4
_INFINITY_BITS = 0x7F800000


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
    # Many short lists mean clusters too tight for float32. A few are cheaper to settle one pair at a time.
    if len(rows) > _FEW_ROWS and distances.dtype == np.float32:
        distances = distances.finer
    height = max(_LIST_CELLS // length, 1)
    for start in range(0, len(rows), height):
        longer = shortlist(distances, rows[start : start + height], groups, length)
        yield from complete(distances, longer, groups, least)


@compiled()
def _least(strip: np.ndarray, own: np.ndarray, groups: np.ndarray, indices: np.ndarray, keys: np.ndarray) -> None:
    """The k least of each row outside its own group, sorted and padded with infinity.

    A row is folded into lanes. The k-th least of the lanes' minima bounds the row's k-th least, so only
    about k lanes need a second look.
    """
    count, length = len(groups), indices.shape[1]
    lanes = (4 * length + 63) // 64 * 64
    minima, infinity = np.empty(lanes, strip.dtype), strip.dtype.type(np.inf)
    rounded, chosen = np.empty(lanes, np.float32), np.empty(lanes + 1, np.uint32)
    found, values = np.empty(count + 1, np.int32), np.empty(count + _RANKED, strip.dtype)
    ranks, one = np.empty(_RANKED, np.int32), np.uint64(1)
    for i in range(len(strip)):
        row, group = strip[i], own[i]
        minima[:] = infinity
        for start in range(0, count, lanes):
            part, part_groups = row[start : start + lanes], groups[start : start + lanes]
            for j in range(len(part)):
                value = part[j]
                value = infinity if part_groups[j] == group else value
                minima[j] = value if value < minima[j] else minima[j]
        for lane in range(lanes):
            rounded[lane] = minima[lane]
        # Unsigned counters that advance by a comparison keep these loops free of branches.
        bound, hits, size = _bound(rounded.view(np.int32), length), np.uint64(0), np.uint64(0)
        for lane in range(lanes):
            chosen[hits] = lane
            hits += np.uint64(minima[lane] <= bound)
        for start in range(0, count, lanes):
            for hit in range(hits):
                at = np.uint64(start) + chosen[hit]
                if at >= count:
                    break
                found[size] = at
                size += np.uint64(row[at] <= bound)
        kept = np.uint64(0)
        for place in range(size):
            at = np.uint64(found[place])
            found[kept], values[kept] = at, row[at]
            kept += one if groups[at] != group else np.uint64(0)
        _take_sorted(values, found, np.int64(kept), ranks, keys[i], indices[i])


@compiled(inline="always")
def _bound(bits: np.ndarray, least: int) -> np.float32:
    """A number that `least` float32 values, or only a few more, do not exceed; by bisecting their bits."""
    low, high = np.int32(_INFINITY_BITS), np.int32(0)
    for j in range(len(bits)):
        low, high = min(low, bits[j]), max(high, bits[j])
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
    return np.int32(min(int(high) + 1, _INFINITY_BITS)).view(np.float32)


@compiled(inline="always")
def _take_sorted(
    values: np.ndarray, items: np.ndarray, size: np.int64, ranks: np.ndarray, keys: np.ndarray, out: np.ndarray
) -> None:
    """Fill `keys` and `out` with the least of the first `size` values and their items.

    A few values are placed by counting the smaller ones, which vectorises where sorting would mispredict.
    """
    keys[:], out[:] = np.inf, 0
    if size > len(ranks):
        order = np.argsort(values[:size])[: len(keys)]
        keys[: len(order)], out[: len(order)] = values[order], items[order]
        return
    ranks[:] = 0
    for other in range(size):
        value = values[other]
        for j in range(_RANKED):
            ranks[j] += values[j] > value
    for j in range(size):
        place = ranks[j]
        while place < len(keys) and keys[place] != np.inf:
            place += 1
        if place < len(keys):
            keys[place], out[place] = values[j], items[j]


@compiled()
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
    beyond the list, so it is proven only up to the least that a point beyond the list can have."""
    proven, horizon = np.zeros(len(rows), np.int64), np.empty(len(rows))
    for i in range(len(rows)):
        key, index, margin, start = keys[i], indices[i], slack[rows[i]], 0
        for stop in range(1, len(key)):
            if key[start] == np.inf:
                break
            if key[stop] * (1 - relative) - margin > key[stop - 1] * (1 + relative) + margin:
                if stop - start > 1:
                    _order_exactly(points, rows[i], index[start:stop], key[start:stop], factor)
                start = stop
        beyond = key[start] * (1 - relative) - margin
        if len(key) - start > _SHORT_RUN and key[start] < np.inf:
            beyond = key[-1] * (1 - relative) - margin
            _order_exactly(points, rows[i], index[start:], key[start:], factor)
            while start < len(key) - 1 and key[start] < beyond:
                start += 1
        proven[i], horizon[i] = start, max(beyond, 0.0) / factor
    return proven, horizon


@compiled()
def _order_exactly(points: np.ndarray, point: int, others: np.ndarray, keys: np.ndarray, factor: float) -> None:
    for place in range(len(others)):
        keys[place] = close_square(points, point, others[place]) * factor
    _sort(keys, others)
    apart = 1 + (points.shape[1] + 2) * 2.0**-50
    for second in range(1, len(keys)):
        if keys[second] <= keys[second - 1] * apart:
            for place in range(len(others)):
                keys[place] = exact_square(points, point, others[place]) * factor
            _sort(keys, others)
            return


@compiled()
def _sort(keys: np.ndarray, items: np.ndarray) -> None:
    """By insertion, since the keys are nearly in order."""
    for i in range(1, len(keys)):
        key, item, place = keys[i], items[i], i
        while place > 0 and keys[place - 1] > key:
            keys[place], items[place] = keys[place - 1], items[place - 1]
            place -= 1
        keys[place], items[place] = key, item
