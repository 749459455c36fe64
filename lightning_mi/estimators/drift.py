"""How like its first measurement a layer still is: linear CKA (Kornblith et al.)."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_mi.estimators.arguments import freeze
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.protocol import Estimator
from lightning_mi.estimators.reference import Reference, centred_products
from lightning_mi.estimators.sinks import is_outweighed


@dataclass(frozen=True, init=False)
class DriftEstimator(Estimator):
    """`cka` = HSIC(T, R) / √(HSIC(T, T) · HSIC(R, R)) with linear kernels and the unbiased HSIC, a pure number.

    It is 1 if the layer T is the reference R turned, shifted or rescaled, about 0 if they are unrelated, and 0 if
    either is constant. In a run, R is the layer's first measurement that is not constant. R stays in memory and is
    never saved, so a resumed run says that it has lost it, and logs no more values. `measure` takes R as `reference=`.
    At most 2,048 evenly spaced rows are compared.

    See [Kornblith et al.](https://arxiv.org/abs/1905.00414).

    Args:
        name: "drift" if None.

    >>> from lightning_mi import measure
    >>> before = np.random.default_rng(0).normal(size=(100, 5))
    >>> round(measure(3 * before[:, ::-1], estimators=DriftEstimator(), reference=before)["drift"]["cka"], 6)
    1.0
    """

    name: str

    def __init__(self, *, name: str | None = None):
        freeze(self, name=name or "drift")

    def calibrate(self, layer: Layer) -> dict[str, float] | None:
        """Make the layer its own reference. Only one number, by which that can be recognised, is stored."""
        reference = _reference_of(layer)
        if not reference.given:
            reference.keep(layer.t, layer.device)
        return {"size": reference.size} if reference.size else None

    def hangs(self, layer: Layer) -> bool:
        """Whether the value is that of a few rows of huge norm."""
        return is_outweighed(layer)

    def estimate(self, layer: Layer, size: float = 0.0) -> dict[str, float]:
        """Time is O(n²d) up to 2,048 rows."""
        reference = _reference_of(layer)
        if not size:
            return {"cka": 0.0}
        if not math.isclose(reference.size or 0, size, rel_tol=1e-9):
            raise ValueError(
                "The layer's first measurement, with which drift compares it, is not here: it is never saved with a "
                "checkpoint. The curve ends. For a whole one, keep snapshots=True from the start and use analyze()."
            )
        now, _ = centred_products(layer.t, reference.rows, layer.device)
        return {"cka": float(np.vdot(now, reference.products(layer.device)))}


def _reference_of(layer: Layer) -> Reference:
    if layer.reference is None:
        raise ValueError("Drift compares a layer with an earlier state of it. Pass those activations as reference=.")
    return layer.reference
