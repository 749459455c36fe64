"""One codebook of the patch classifier: symbols compressed by the deterministic bottleneck."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import csr_array

from lightning_mi.discrete.bottleneck.hard import reassign
from lightning_mi.discrete.bottleneck.joint import pool, table_information
from lightning_mi.discrete.counting import entropy_of_counts

# Most symbols are rare, and without a pseudo-count one empty cell would bar them from a cluster.
_SMOOTHING = 0.1


@dataclass(frozen=True, eq=False)
class Codebook:
    """A map from symbols to codes T, the same at every place in the image.

    Attributes:
        symbols: How many distinct symbols training showed.
        clusters: How many codes they were compressed to.
        entropy: H(T) in bits.
        information: I(T; label and region) in bits, on the training images.
        converged: Whether the bottleneck settled within `max_iter` rounds.
        codes: Each possible symbol's code; `clusters` itself for one that training never showed.
    """

    symbols: int
    clusters: int
    entropy: float
    information: float
    converged: bool
    codes: np.ndarray = field(repr=False)


def learn_codebook(
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
    shape: tuple[int, int],
    clusters: int,
    beta: float,
    max_iter: int,
    random: np.random.RandomState,
) -> Codebook:
    """Compress the symbols of (symbol, relevant value) batches, which index a table of this `shape`."""
    table = csr_array(shape, dtype=np.int64)
    for symbols, relevant in batches:
        cells, counts = np.unique(symbols.astype(np.int64) * shape[1] + relevant, return_counts=True)
        table += csr_array((counts, np.divmod(cells, shape[1])), shape)
    mass = table.sum(axis=1)
    seen = np.flatnonzero(mass)
    table, weights = table[seen], mass[seen] ** 0.75
    seeds = random.choice(len(seen), min(clusters, len(seen)), replace=False, p=weights / weights.sum())
    start = table[seeds].toarray()
    assignment, _, converged = reassign(table.astype(np.float32), start, beta, max_iter, _SMOOTHING)
    pooled = pool(table, assignment).toarray()
    codes = np.full(shape[0], len(pooled), np.uint16)
    codes[seen] = assignment
    entropy = entropy_of_counts(pooled.sum(axis=1))
    return Codebook(len(seen), len(pooled), entropy, table_information(pooled), converged, codes)
