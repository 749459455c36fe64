"""Putting features in order. Nothing here checks its input."""

import numpy as np
from scipy.special import gammaln

from lightning_mi.discrete.columns import entropy_costs, split_scores
from lightning_mi.discrete.counting import pair_codes

# Equal scores summed in different orders differ in their last digits; they must still tie.
_TIE = 1e-12


def best_first(scores: np.ndarray) -> np.ndarray:
    """Indices from the highest score to the lowest; ties go to the lower index.

    >>> best_first(np.array([0.3, 0.9, 0.1 + 0.2])).tolist()
    [1, 0, 2]
    """
    order = np.argsort(-scores)
    level = np.cumsum(np.diff(scores[order], prepend=np.inf) < -_TIE)
    return order[np.lexsort((order, level))]


def greedy_order(codes: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """`count` of the (d, n) `codes`, each the one that most raises the joint information so far.

    Where none raises it, the one that says most by itself is taken.
    """
    costs, groups = entropy_costs(len(labels)), np.zeros_like(labels)
    alone = best_first(-split_scores(codes, labels, groups, costs)[0])
    chosen: list[int] = []
    free = np.ones(len(codes), bool)
    while len(chosen) < count and (groups >= 0).any():
        best = _best_split(codes, labels, groups, costs, free)
        chosen.append(int(alone[free[alone]][0]) if best is None else best)
        free[chosen[-1]] = False
        groups = _mixed_parts(groups, codes[chosen[-1]], labels)
    return np.concatenate([np.array(chosen, np.int64), alone[free[alone]]])[:count]


def evidence_order(codes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """All the (d, n) `codes`, greedily by the labels' marginal likelihood under a Dirichlet prior.

    Plug-in information would put a column of identifiers first, though it says nothing of a new sample.
    The marginal likelihood charges for every part that a column makes.
    """
    count, classes = len(labels), labels.max() + 1
    sizes = np.arange(count + 1)
    costs = gammaln(sizes + 1) / count, (gammaln(sizes + 1 / classes) - gammaln(1 / classes)) / count
    groups = np.zeros_like(labels)
    alone = best_first(-split_scores(codes, labels, groups, costs)[0])
    chosen: list[int] = []
    free = np.ones(len(codes), bool)
    while free.any() and (best := _best_split(codes, labels, groups, costs, free)) is not None:
        chosen.append(best)
        free[best] = False
        groups = _mixed_parts(groups, codes[best], labels)
    return np.concatenate([np.array(chosen, np.int64), alone[free[alone]]])


def _best_split(
    codes: np.ndarray, labels: np.ndarray, groups: np.ndarray, costs: tuple[np.ndarray, np.ndarray], free: np.ndarray
) -> int | None:
    unsplit = split_scores(np.zeros_like(codes[:1]), labels, groups, costs)[0]
    gains = np.where(free, unsplit - split_scores(codes, labels, groups, costs)[0], 0.0)
    return int(best_first(gains)[0]) if gains.max() > _TIE else None


def _mixed_parts(groups: np.ndarray, column: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The groups split by `column`, with −1 for parts of a single label, which have nothing left to learn."""
    parts = pair_codes(groups + 1, column.astype(np.int64))
    some_label = np.empty(parts.max() + 1, labels.dtype)
    some_label[parts] = labels
    mixed = np.bincount(parts, labels != some_label[parts]) > 0
    return np.where(mixed[parts] & (groups >= 0), parts, -1)
