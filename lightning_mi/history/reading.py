"""What one measurement of one layer gives."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Value(NamedTuple):
    """An estimate, and whether it sits at a limit of its estimator and so says nothing of the layer."""

    value: float
    saturated: bool = False


class Problem(NamedTuple):
    """Why values are missing: a sentence, and the estimator's name if only its values are."""

    text: str
    estimator: str | None = None


@dataclass
class LayerReading:
    """One layer at one moment.

    Attributes:
        values: By (estimator, quantity). The layer's scale is ("layer", "scale").
        width: Units after pooling; None for an entry that is not a layer of activations.
        random: Whether two passes of the same inputs differed.
        radii: For some cluster counts, the least DBSCAN radius that leaves no more clusters.
        calibrations: By estimator, what it has learnt from this layer so far.
        problems: Why values are missing.
        doubts: Why values are marked although their estimators saw no limit, and what to change.
    """

    values: dict[tuple[str, str], Value] = field(default_factory=dict)
    width: int | None = None
    random: bool = False
    radii: dict[int, float] = field(default_factory=dict)
    calibrations: dict[str, dict[str, float]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
