"""How many directions a layer uses: the effective rank (Roy and Vetterli; RankMe, Garrido et al.)."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_mi.estimators.arguments import freeze
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.protocol import Estimator
from lightning_mi.estimators.sinks import is_outweighed


@dataclass(frozen=True, init=False)
class SpectrumEstimator(Estimator):
    """`effective_rank` = exp(−Σ pᵢ ln pᵢ) in dimensions, where p is the singular values divided by their sum.

    The activations are not centred, so a constant layer reads 1, and a layer of zeros 0. The value is at most the
    smaller of n and d. It is saturated above 95% of n, where it shows the sample size, and where a few rows of huge
    norm outweigh the rest.

    See [Garrido et al.](https://arxiv.org/abs/2210.02885).

    Args:
        name: "spectrum" if None.

    >>> from lightning_mi import measure
    >>> t = [[2, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]
    >>> round(measure(t, estimators=SpectrumEstimator())["spectrum"]["effective_rank"], 3)
    2.828
    """

    name: str

    def __init__(self, *, name: str | None = None):
        freeze(self, name=name or "spectrum")

    def hangs(self, layer: Layer) -> bool:
        """Whether the value is that of a few rows of huge norm."""
        return is_outweighed(layer)

    def estimate(self, layer: Layer) -> dict[str, float]:
        """Time is O(nd · min(n, d))."""
        shares = layer.geometry.singular_shares
        rank = math.exp(-shares @ np.log(shares)) if len(shares) else 0.0
        return {"effective_rank": rank, "saturated": float(rank > 0.95 * len(layer))}
