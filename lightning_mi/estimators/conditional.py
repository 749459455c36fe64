"""I(X;T|Y), the part of a layer's information that is not about the label (Kawaguchi et al.)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_mi.estimators.arguments import freeze
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.protocol import Estimator


@dataclass(frozen=True, init=False)
class ConditionalEstimator(Estimator):
    """`i_xt_given_y` = Σ p(y) · `i_xt` within class y, in bits, for any estimator of `i_xt`.

    Radius, σ and bin edges are the whole layer's, so a class that has collapsed reads 0. The value is
    saturated when it is above 95% of its ceiling Σ p(y) log n(y), and absent without labels.

    See [Kawaguchi et al.](https://arxiv.org/abs/2305.18887).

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

        def i_xt(part: Layer) -> float:
            quantities = self.base.estimate(part, **calibration)
            if "i_xt" not in quantities:
                raise ValueError(f"{self.base.name} gives no i_xt to condition. Use KernelEstimator().")
            return quantities["i_xt"]

        total, saturated = within_classes(layer, i_xt)
        return {"i_xt_given_y": total, "saturated": float(saturated)}


def within_classes(layer: Layer, i_xt: Callable[[Layer], Any]) -> tuple[Any, Any]:
    """Σ p(y) · `i_xt` of class y, which may be an array of estimates, and whether that is saturated."""
    total = ceiling = 0.0
    for part in layer.classes():
        if len(part) > 1:
            total += len(part) / len(layer) * i_xt(part)
            ceiling += len(part) / len(layer) * math.log2(len(part))
    return total, (total > 0.95 * ceiling) | (ceiling == 0)
