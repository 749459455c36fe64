"""I(X;T|Y), the part of a layer's information that is not about the label (Kawaguchi et al.)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from lightning_mi.estimators.arguments import freeze
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.protocol import Estimator


@dataclass(frozen=True, init=False)
class ConditionalEstimator(Estimator):
    """`i_xt_given_y` = Σ p(y) · `i_xt` within class y, in bits, for any estimator of `i_xt`.

    Radius, σ and bin edges are the whole layer's, so a class that has collapsed reads 0. The value is
    saturated when it is above 95% of its ceiling Σ p(y) log n(y), and absent without labels.

    Args:
        base: The estimator of `i_xt`.
        name: The base's name and "_conditional" if None.

    >>> from lightning_mi import BinningEstimator, measure
    >>> estimator = ConditionalEstimator(BinningEstimator())
    >>> measure([0, 0, 1, 2], [0, 0, 1, 1], estimator)["binning_conditional"]["i_xt_given_y"]
    0.5
    """

    base: Estimator
    name: str

    def __init__(self, base: Estimator, *, name: str | None = None):
        freeze(self, base=base, name=name or f"{base.name}_conditional")
        freeze(self, handles_noise=getattr(base, "handles_noise", False))

    def calibrate(self, layer: Layer) -> Mapping[str, float] | None:
        """The base's calibration, on the whole layer."""
        return self.base.calibrate(layer) if hasattr(self.base, "calibrate") else None

    def hangs(self, layer: Layer) -> bool:
        """Whether the values follow a scale that a few rows have set."""
        return hasattr(self.base, "hangs") and self.base.hangs(layer)

    def estimate(self, layer: Layer, **calibration: float) -> dict[str, float]:
        """A class with a single sample holds no information."""
        if layer.y is None:
            return {}
        total = ceiling = 0.0
        for part in layer.classes():
            if len(part) > 1:
                quantities = self.base.estimate(part, **calibration)
                if "i_xt" not in quantities:
                    raise ValueError(f"{self.base.name} gives no i_xt to condition. Use KernelEstimator().")
                total += len(part) / len(layer) * quantities["i_xt"]
                ceiling += len(part) / len(layer) * math.log2(len(part))
        return {"i_xt_given_y": total, "saturated": float(total > 0.95 * ceiling or ceiling == 0)}
