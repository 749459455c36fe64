"""DBSCAN's clusters and their diameters at every radius, from one pass over the distances."""

from dataclasses import dataclass

import numpy as np

from lightning_mi.compiling import compiled
from lightning_mi.geometry.arithmetic import close_square
from lightning_mi.geometry.distances import Distances
from lightning_mi.geometry.tree import Tree

# A distance whose error bound is a smaller share of it is trusted to name the farthest pair.
_SHARP = 1e-3


@dataclass(frozen=True)
class Dendrogram:
    """The points in a line, such that every cluster at every radius is a stretch of it.

    Attributes:
        places: (m,) each point's place in the line.
        gaps: (m,) at each place, the radius that joins it to the place before; infinite at the first.
        spans: (m,) at each place, the largest distance between the two clusters that this radius joins.

    >>> from lightning_mi.geometry import Geometry
    >>> clusters, diameters = Geometry(np.array([[0.0], [1.0], [3.0], [9.0]])).dendrogram.cut(2)
    >>> sorted(zip(np.bincount(clusters).tolist(), diameters.tolist()))
    [(1, 0.0), (3, 3.0)]
    """

    places: np.ndarray
    gaps: np.ndarray
    spans: np.ndarray

    @classmethod
    def of(cls, tree: Tree, distances: Distances) -> "Dendrogram":
        """Each pair of points is looked at once, under the edge that first puts them in one cluster."""
        count = len(distances.points)
        line, edges, sizes = _line_up(tree.ends, count)
        places = np.argsort(line)
        rough, pairs, squares = np.zeros(count), np.zeros((count, 2), np.int64), np.zeros(count)
        errors = distances.slack, distances.relative, distances.factor
        for rows, strip in distances.rows(np.arange(count)):
            _scan(strip.cpu().numpy(), rows, line, places, sizes, distances.points, errors, rough, pairs, squares)
        _settle(distances.points, pairs, squares)
        return cls(places, np.append(tree.lengths, np.inf)[edges], np.sqrt(squares))

    def cut(self, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Each point's cluster, numbered from 0, and each cluster's diameter."""
        apart = self.gaps > radius
        diameters = np.maximum.reduceat(np.where(apart, 0, self.spans), np.flatnonzero(apart))
        return (np.cumsum(apart) - 1)[self.places], diameters


@compiled()
def _line_up(ends: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The line, and at each place the edge that joins it to the one before and the size of the cluster it begins.

    The smaller cluster goes first, so that what follows any point falls into at most log₂ m such clusters.
    """
    heads, tails, following = np.arange(count), np.arange(count), np.full(count, -1)
    edges, sizes = np.full(count, count - 1), np.ones(count, np.int64)
    # A cluster is named for its last point, which stays the larger one's when two are joined.
    for edge in range(count - 1):
        small, large = tails[ends[edge, 0]], tails[ends[edge, 1]]
        if sizes[heads[small]] > sizes[heads[large]]:
            small, large = large, small
        point = heads[small]
        while point >= 0:
            tails[point], point = large, following[point]
        following[small], edges[heads[large]] = heads[large], edge
        sizes[heads[small]] += sizes[heads[large]]
        heads[large] = heads[small]
    line = np.empty(count, np.int64)
    line[0] = heads[tails[0]]
    for place in range(1, count):
        line[place] = following[line[place - 1]]
    return line, edges[line], sizes[line]


@compiled()
def _scan(
    strip: np.ndarray,
    rows: np.ndarray,
    line: np.ndarray,
    places: np.ndarray,
    sizes: np.ndarray,
    points: np.ndarray,
    errors: tuple[np.ndarray, float, float],
    rough: np.ndarray,
    pairs: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Note the farthest pair so far at each place: in `rough` and `pairs`, or exactly in `squares` if it is blurred."""
    slack, relative, factor = errors
    columns = line.astype(np.uint32)
    for number, point in enumerate(rows):
        row, start = strip[number], places[point] + 1
        while start < len(line):
            others = columns[start : start + sizes[start]]
            most = _largest(row, others)
            if slack[point] > _SHARP * most:
                for other in others:
                    if row[other] * (1 + relative) + slack[point] > squares[start] * factor:
                        squares[start] = max(squares[start], close_square(points, point, np.int64(other)))
            elif most > rough[start]:
                rough[start], pairs[start, 0] = most, point
                for other in others:
                    if row[other] == most:
                        pairs[start, 1] = other
                        break
            start += sizes[start]


@compiled(inline="always")
def _largest(row: np.ndarray, columns: np.ndarray) -> float:
    """Four running maxima, since one would make each comparison wait for the last."""
    a = b = c = d = row[columns[-1]]
    for k in range(0, len(columns) - 3, 4):
        a, b = max(a, row[columns[k]]), max(b, row[columns[k + 1]])
        c, d = max(c, row[columns[k + 2]]), max(d, row[columns[k + 3]])
    for column in columns[len(columns) // 4 * 4 :]:
        a = max(a, row[column])
    return max(a, b, c, d)


@compiled()
def _settle(points: np.ndarray, pairs: np.ndarray, squares: np.ndarray) -> None:
    for place in range(len(pairs)):
        squares[place] = max(squares[place], close_square(points, pairs[place, 0], pairs[place, 1]))
