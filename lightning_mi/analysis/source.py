"""What an analysis reads: stored activations, moment by moment."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_mi.snapshots import Activations


@dataclass(frozen=True)
class Stored:
    """One split at one moment, whose tensors are read only when they are measured."""

    epoch: float
    step: int
    split: str
    layers: tuple[str, ...]
    load: Callable[[], Activations]
