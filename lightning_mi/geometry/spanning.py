"""Two ways to the exact minimum spanning tree: Prim's for narrow layers, Borůvka's for wide ones."""

import numpy as np
from numba import njit

from lightning_mi.geometry.arithmetic import as_columns, exact_square, exact_squares, squares_from
from lightning_mi.geometry.distances import Distances
from lightning_mi.geometry.neighbours import Neighbours, complete, shortlist
from lightning_mi.geometry.tree import Tree, join

_TILE = 1024


def prim(points: np.ndarray) -> Tree:
    """Grow the tree a point at a time, computing every distance once and exactly, in O(nd) memory."""
    return Tree.from_squares(*_prim(as_columns(points)))


def boruvka(distances: Distances, lists: Neighbours) -> Tree:
    """Join every component to its nearest one, round after round.

    Most edges are in the neighbour `lists`. A point whose list is used up searches again only if it
    might still beat its component's best edge.
    """
    points, count = distances.points, len(distances.points)
    roots = np.arange(count)
    # Each point's nearest one in another component, or −1 and a lower bound on its squared distance.
    targets, squares = np.full(count, -1), np.zeros(count)
    ends, lengths = [np.empty((0, 2), np.int64)], [np.empty(0)]
    while roots.any():
        _advance(points, lists.indices, lists.proven, lists.horizon, roots, targets, squares)
        best = np.full(count, np.inf)
        np.minimum.at(best, roots[targets >= 0], squares[targets >= 0])
        # The largest component need not search: the others will find it.
        active = roots != np.bincount(roots).argmax()
        unsure = np.flatnonzero(active & (targets < 0) & (squares < best[roots]))
        for found in complete(distances, shortlist(distances, unsure, roots, 4), roots, 1):
            targets[found.rows] = found.indices[:, 0]
            squares[found.rows] = exact_squares(points, found.rows, targets[found.rows])
        np.minimum.at(best, roots[unsure], squares[unsure])

        sources = np.flatnonzero(active & (targets >= 0) & (squares == best[roots]))
        edges = np.stack([sources, targets[sources]], axis=1)
        # Equal lengths can close a cycle. Taking short edges first drops one of its longest.
        edges = edges[np.argsort(squares[sources])]
        edges = edges[join(roots, edges)]
        ends.append(edges)
        lengths.append(squares[edges[:, 0]])
    return Tree.from_squares(np.concatenate(ends), np.concatenate(lengths))


@njit(cache=True)
def _advance(
    points: np.ndarray,
    indices: np.ndarray,
    proven: np.ndarray,
    horizon: np.ndarray,
    roots: np.ndarray,
    targets: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Replace each target that has joined its point's component by the next in the list, if there is one."""
    for point in range(len(roots)):
        if targets[point] >= 0 and roots[targets[point]] != roots[point]:
            continue
        targets[point], squares[point] = -1, max(squares[point], horizon[point])
        for other in indices[point, : proven[point]]:
            if roots[other] != roots[point]:
                targets[point], squares[point] = other, exact_square(points, point, other)
                break


@njit(cache=True)
def _prim(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points outside the tree are kept at the front of `columns`, so that every loop is dense."""
    count = columns.shape[1]
    names, sources = np.arange(count), np.zeros(count, np.int64)
    best, fresh = np.full(count, np.inf), np.empty(_TILE)
    ends, squares = np.empty((count - 1, 2), np.int64), np.empty(count - 1)
    # Non-negative floats order as their bits do, and an integer minimum vectorises.
    best_bits, fresh_bits = best.view(np.int64), fresh.view(np.int64)
    for newest in range(count - 1, 0, -1):
        name, least, winner = names[newest], np.iinfo(np.int64).max, 0
        for start in range(0, newest, _TILE):
            size = min(_TILE, newest - start)
            squares_from(columns, newest, start, fresh[:size])
            tile, tile_sources, tile_least = best_bits[start : start + size], sources[start:], least
            for j in range(size):
                old, new, source = tile[j], fresh_bits[j], tile_sources[j]
                tile_sources[j] = name if new < old else source
                tile[j] = min(old, new)
                tile_least = min(tile_least, min(old, new))
            if tile_least < least:
                least, winner = tile_least, start
        while best_bits[winner] != least:
            winner += 1
        last = newest - 1
        ends[last, 0], ends[last, 1], squares[last] = names[winner], sources[winner], best[winner]
        names[winner], names[last] = names[last], names[winner]
        best[winner], sources[winner] = best[last], sources[last]
        for unit in range(len(columns)):
            columns[unit, winner], columns[unit, last] = columns[unit, last], columns[unit, winner]
    return ends, squares
