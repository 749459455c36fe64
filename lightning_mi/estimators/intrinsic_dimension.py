"""The dimension of the surface that a layer's rows lie on, by TwoNN (Facco et al.; Ansuini et al.)."""

from dataclasses import dataclass

import numpy as np

from lightning_mi.estimators.arguments import freeze
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.protocol import Estimator

_KEPT_SHARE = 0.9
_MOST_TIED_SHARE = 0.1
_LEAST_POINTS = 20


@dataclass(frozen=True, init=False)
class IntrinsicDimensionEstimator(Estimator):
    """`dimension`: the slope through the origin of −log(1 − F(μ)) against log μ, on the lowest 90% of μ.

    μ is the distance to a point's second neighbour over that to its first, and F is the share of the points with a
    smaller μ. Copies of a row count once. Above about 20 dimensions the value is too low at any usual sample size. It
    is saturated with under 20 distinct rows, or where over a tenth of them have two nearest neighbours, as on a
    lattice.

    See [Facco et al.](https://doi.org/10.1038/s41598-017-11873-y) and
    [Ansuini et al.](https://arxiv.org/abs/1905.12784).

    Args:
        name: "intrinsic_dimension" if None.

    >>> from lightning_mi import measure
    >>> sheet = np.random.default_rng(0).random((1000, 2)) @ [[1, 2, 3], [3, 2, 1]]
    >>> round(measure(sheet, estimators=IntrinsicDimensionEstimator())["intrinsic_dimension"]["dimension"])
    2
    """

    name: str

    def __init__(self, *, name: str | None = None):
        freeze(self, name=name or "intrinsic_dimension")

    def estimate(self, layer: Layer) -> dict[str, float]:
        """The neighbours are the ones that the decoder and the tree use."""
        count = len(layer.geometry.points)
        if count < 3:
            return {"dimension": 0.0, "saturated": float(count > 1)}
        first, second = np.log(np.maximum(layer.geometry.nearest_squares(2), np.finfo(np.float64).tiny)).T
        ratios = np.sort(second - first)[: int(_KEPT_SHARE * count)] / 2
        heights = -np.log1p(-np.arange(len(ratios)) / count)
        # Rounding breaks a lattice's ties by a hair.
        tied = np.count_nonzero(ratios < 1e-5) > _MOST_TIED_SHARE * count
        slope = ratios @ heights / (ratios @ ratios) if ratios[-1] >= 1e-5 else 0.0
        return {"dimension": slope, "saturated": float(tied or count < _LEAST_POINTS)}
