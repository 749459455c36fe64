"""What every counting estimator reports of its cells, and when that is saturated."""

import math

import numpy as np

from lightning_mi.discrete.counting import chance_information, code_information, entropy_of_counts
from lightning_mi.estimators.layer import Layer


def at_ceiling(i_xt: float, layer: Layer) -> bool:
    """Whether an estimate is above 95% of log n, where it shows the sample size and not the layer."""
    return i_xt > 0.95 * math.log2(len(layer))


def is_saturated(i_xt: float, largest: int, layer: Layer, varies: bool) -> bool:
    """Whether nearly every row is alone, or one cell has swallowed a layer that is not constant."""
    return at_ceiling(i_xt, layer) or (varies and largest > 0.95 * len(layer))


def cell_quantities(cells: np.ndarray, layer: Layer) -> dict[str, float]:
    """`i_xt`, `saturated` and, with labels, `i_ty` and `i_ty_chance`, from each row's cell."""
    counts = np.bincount(cells)
    i_xt = entropy_of_counts(counts)
    varies = len(counts) > 1 or bool((layer.t != layer.t[0]).any())
    quantities = {"i_xt": i_xt}
    if layer.y is not None:
        quantities["i_ty"] = code_information(cells, layer.y)
        quantities["i_ty_chance"] = chance_information(cells, layer.y)
    return quantities | {"saturated": float(is_saturated(i_xt, counts.max(), layer, varies))}
