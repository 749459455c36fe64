"""What a minimum spanning tree says of DBSCAN's clusters at every radius."""

from dataclasses import dataclass

import numpy as np

from lightning_mi.compiling import compiled


@dataclass(frozen=True)
class Tree:
    """A spanning tree's n − 1 edges, shortest first: `ends` is (n − 1, 2) and `lengths` is float64."""

    ends: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_squares(cls, ends: np.ndarray, squares: np.ndarray) -> "Tree":
        """From edges in any order, with their squared lengths."""
        order = np.argsort(squares)
        return cls(ends[order], np.sqrt(squares[order]))

    def cut(self, radius: float) -> np.ndarray:
        """Each point's cluster, numbered from 0, when points at most `radius` apart are joined."""
        return self._clusters(self.ends[: np.searchsorted(self.lengths, radius, side="right")])

    def cut_by_size(self, weights: np.ndarray, least: int) -> np.ndarray:
        """Each point's cluster, when an edge is skipped if both its clusters weigh `least` by then."""
        return self._clusters(self.ends[_growing(self.ends, weights.copy(), least)])

    def entropies(self, weights: np.ndarray) -> np.ndarray:
        """The entropy of the cluster label in bits, after 0, 1, … n − 1 merges of points with `weights`."""
        return _entropies(self.ends, weights.copy())

    def _clusters(self, ends: np.ndarray) -> np.ndarray:
        roots = np.arange(len(self.lengths) + 1)
        join(roots, ends)
        return (np.cumsum(roots == np.arange(len(roots))) - 1)[roots]


@compiled()
def join(roots: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Merge components along edges, leaving each point's root in `roots`. Says which edges merged two."""
    merged = np.zeros(len(ends), np.bool_)
    for edge in range(len(ends)):
        first, second = _root(roots, ends[edge, 0]), _root(roots, ends[edge, 1])
        roots[max(first, second)] = min(first, second)
        merged[edge] = first != second
    for point in range(len(roots)):
        roots[point] = roots[roots[point]]
    return merged


@compiled()
def _root(roots: np.ndarray, point: int) -> int:
    while roots[point] != point:
        roots[point] = roots[roots[point]]
        point = roots[point]
    return point


@compiled()
def _growing(ends: np.ndarray, sizes: np.ndarray, least: int) -> np.ndarray:
    roots, kept = np.arange(len(sizes)), np.zeros(len(ends), np.bool_)
    for edge in range(len(ends)):
        first, second = _root(roots, ends[edge, 0]), _root(roots, ends[edge, 1])
        if min(sizes[first], sizes[second]) < least:
            roots[second], kept[edge] = first, True
            sizes[first] += sizes[second]
    return kept


@compiled()
def _entropies(ends: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    roots, total = np.arange(len(sizes)), sizes.sum()
    terms = sizes / total * np.log2(total / sizes)
    entropies = np.zeros(len(sizes))
    entropy = terms.sum()
    for edge in range(len(ends)):
        entropies[edge] = entropy
        first, second = _root(roots, ends[edge, 0]), _root(roots, ends[edge, 1])
        roots[second] = first
        sizes[first] += sizes[second]
        term = sizes[first] / total * np.log2(total / sizes[first])
        entropy += term - terms[first] - terms[second]
        terms[first] = term
    return entropies
