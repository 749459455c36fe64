"""The exact minimum spanning tree of a narrow layer, by Prim's algorithm in O(nd) memory."""

import numpy as np

from lightning_mi.compiling import compiled
from lightning_mi.geometry.arithmetic import as_columns, exact_square, exact_squares, squares_from
from lightning_mi.geometry.tree import Tree

_TILE = 512


def prim(points: np.ndarray) -> Tree:
    """Grow the tree a point at a time, computing each distance once, in the points' own precision.

    Non-negative floats order as their bits do, so distances are compared as integers, which vectorises.
    Two that are within their rounding error of each other are compared exactly.
    """
    fresh = np.empty(_TILE, points.dtype)
    integer = np.dtype(f"i{points.itemsize}")
    doubt = 2 * (points.shape[1] + 8)
    # Squares near underflow have lost digits, so they are raised to one floor, where all are in doubt.
    floor = (np.finfo(points.dtype).tiny * points.dtype.type(2**40)).view(integer)
    best = np.full(len(points), np.iinfo(integer).max - 4 * doubt, integer)
    columns = as_columns(points, points.dtype.type)
    ends = _grow(points, columns, best, fresh, fresh.view(integer), floor, integer.type(doubt))
    return Tree.from_squares(ends, exact_squares(points, *np.ascontiguousarray(ends.T)))


@compiled(fastmath={"contract"})
def _grow(
    points: np.ndarray,
    columns: np.ndarray,
    best: np.ndarray,
    fresh: np.ndarray,
    fresh_bits: np.ndarray,
    floor: int,
    doubt: int,
) -> np.ndarray:
    """Points outside the tree stay at the front of `columns`, with their `best` distance to a source in it."""
    count, bits, unreached = len(points), best.dtype.type, best[0]
    names, sources = np.arange(count).astype(np.int32), np.zeros(count, np.int32)
    ends, leasts = np.empty((count - 1, 2), np.int64), np.empty(count // _TILE + 1, best.dtype)
    known_sources, known_squares = np.full(count, -1), np.empty(count)
    for newest in range(count - 1, 0, -1):
        name, tiles = names[newest], (newest + _TILE - 1) // _TILE
        for tile in range(tiles):
            start = tile * _TILE
            size = min(_TILE, newest - start)
            squares_from(columns, newest, start, fresh[:size])
            olds, old_sources, least, doubts = best[start:], sources[start:], unreached, bits(0)
            for j in range(size):
                old, new, source = olds[j], max(fresh_bits[j], floor), old_sources[j]
                better = bits(new + doubt) < old
                doubts = bits(doubts + (better != (bits(new - doubt) <= old)))
                olds[j], old_sources[j] = (new if better else old), (name if better else source)
                least = min(least, min(old, new))
            leasts[tile] = least
            for j in range(size if doubts else 0):
                new, point = max(fresh_bits[j], floor), names[start + j]
                if old_sources[j] != name and new - doubt <= olds[j]:
                    old_square = _known(points, point, old_sources[j], known_sources, known_squares)
                    if exact_square(points, point, name) < old_square:
                        olds[j], old_sources[j] = new, name

        limit, winner = bits(leasts[:tiles].min() + 2 * doubt), -1
        for tile in range(tiles):
            for j in range(tile * _TILE, min((tile + 1) * _TILE, newest) if leasts[tile] <= limit else 0):
                if best[np.uint64(j)] <= limit and (
                    winner < 0
                    or _known(points, names[j], sources[j], known_sources, known_squares)
                    < _known(points, names[winner], sources[winner], known_sources, known_squares)
                ):
                    winner = j
        last = newest - 1
        ends[last, 0], ends[last, 1] = names[winner], sources[winner]
        names[winner], names[last] = names[last], names[winner]
        best[winner], sources[winner] = best[last], sources[last]
        for unit in range(len(columns)):
            columns[unit, winner], columns[unit, last] = columns[unit, last], columns[unit, winner]
    return ends


@compiled(inline="always")
def _known(points: np.ndarray, point: int, source: int, sources: np.ndarray, squares: np.ndarray) -> float:
    """`exact_square`, remembered: on a lattice the same candidates tie at every step."""
    if sources[point] != source:
        sources[point], squares[point] = source, exact_square(points, point, source)
    return squares[point]
