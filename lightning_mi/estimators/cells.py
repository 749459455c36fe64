"""What every counting estimator reports of its cells, and when that is saturated."""

import math
from typing import Any

import numpy as np

from lightning_mi.discrete.counting import chance_information, code_information, entropy_of_counts, pair_codes
from lightning_mi.estimators.grouping import sole_labels
from lightning_mi.estimators.layer import Layer

_SHUFFLES = 4


def at_ceiling(i_xt: float, layer: Layer) -> bool:
    """Whether an estimate is above 95% of log n, where it shows the sample size and not the layer."""
    return i_xt > 0.95 * math.log2(len(layer))


def is_saturated(i_xt: float, largest: int, layer: Layer, varies: bool) -> bool:
    """Whether nearly every row is alone, or one cell has swallowed a layer that is not constant."""
    return at_ceiling(i_xt, layer) or (varies and largest > 0.95 * len(layer))


def chance_level(cells: np.ndarray, layer: Layer) -> float:
    """The I(T;Y) that cells would score by chance: its mean over shuffles of the labels.

    With groups it is at least what the cells inside one group contribute, since they say nothing of new groups.
    """
    assert layer.y is not None
    if layer.groups is None:
        return chance_information(cells, layer.y)
    shuffled = np.mean([code_information(cells, y) for y in group_shuffles(layer)])
    return max(float(shuffled), inside_groups(cells, layer.y, layer.groups))


def inside_groups(cells: np.ndarray, y: np.ndarray, groups: np.ndarray) -> float:
    """The bits of the cells' I(T;Y) that come from cells whose rows are all of one group."""
    pairs, inside = pair_codes(cells, y), sole_labels(groups, cells)[cells] >= 0
    ratios = np.bincount(pairs)[pairs] / np.bincount(cells)[cells] / np.bincount(y)[y] * len(y)
    return float(np.log2(ratios[inside]).sum() / len(y))


def group_shuffles(layer: Layer) -> list[Any]:
    """A few shuffles of the labels. There is no formula for their mean when rows are in groups."""
    generator = np.random.default_rng(0)
    return [layer.shuffled(generator).y for _ in range(_SHUFFLES)]


def cell_quantities(cells: np.ndarray, layer: Layer) -> dict[str, float]:
    """`i_xt`, `saturated` and, with labels, `i_ty` and `i_ty_chance`, from each row's cell."""
    counts = np.bincount(cells)
    i_xt = entropy_of_counts(counts)
    varies = len(counts) > 1 or bool((layer.t != layer.t[0]).any())
    quantities = {"i_xt": i_xt}
    if layer.y is not None:
        quantities["i_ty"] = code_information(cells, layer.y)
        quantities["i_ty_chance"] = chance_level(cells, layer)
    return quantities | {"saturated": float(is_saturated(i_xt, counts.max(), layer, varies))}
