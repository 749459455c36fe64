"""What rows in groups are worth as evidence, and what it means to shuffle their labels."""

import numpy as np
from scipy import sparse

# With no more groups than this, a value says more about those groups than about new ones.
FEW_GROUPS = 10


def effective_groups(groups: np.ndarray) -> float:
    """The number of equal groups whose mean is as steady as that of these (Kish).

    >>> effective_groups(np.array([0, 0, 1, 1])), effective_groups(np.array([0, 0, 0, 1]))
    (2.0, 1.6)
    """
    return len(groups) ** 2 / float(np.square(np.bincount(groups)).sum())


def design_effect(labels: np.ndarray, groups: np.ndarray) -> float:
    """How many rows are worth one independent label: the groups' size if each has one label, and 1 if labels are mixed.

    It is the factor by which the groups raise the variance of the classes' counts.

    >>> design_effect(np.array([0, 0, 1, 1]), np.array([0, 0, 1, 1]))
    2.0
    """
    table = sparse.csr_array((np.ones(len(labels)), (groups, labels)))
    shares, sizes = np.bincount(labels) / len(labels), np.bincount(groups)
    between = np.square(table.data).sum() - 2 * sizes @ (table @ shares) + (sizes @ sizes) * (shares @ shares)
    return max(float(between / max(len(labels) * (1 - shares @ shares), 1e-9)), 1.0)


def sole_labels(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each group's label, or -1 if it has several."""
    found = np.empty(groups.max() + 1, np.int64)
    found[groups] = labels
    found[groups[labels != found[groups]]] = -1
    return found


def in_order_of_appearance(codes: np.ndarray) -> np.ndarray:
    """Codes from 0, numbered as they first appear, so that their names play no part."""
    _, firsts, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[inverse]


def shuffle_by_group(labels: np.ndarray, groups: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Labels that have nothing to do with their rows, and are as alike within each group as the true ones.

    Groups that have one label, as the frames of a video do, swap it among them. The others, like the tokens of a text,
    swap their whole bags of labels. Where sizes differ, a bag spills over into the next group.
    """
    groups = in_order_of_appearance(groups)
    sole, shuffled = sole_labels(labels, groups), np.empty_like(labels)
    sole[sole >= 0] = generator.permutation(sole[sole >= 0])
    shuffled[:], mixed = sole[groups], np.flatnonzero(sole[groups] < 0)
    takers, givers = (
        mixed[np.lexsort([generator.permutation(len(mixed)), generator.permutation(len(sole))[groups[mixed]]])]
        for _ in range(2)
    )
    shuffled[takers] = labels[givers]
    return np.unique(shuffled, return_inverse=True)[1]
