"""A run's measurements, as tables and as files."""

from lightning_mi.history.history import History, SplitFacts
from lightning_mi.history.reading import LayerReading, Problem, Value

__all__ = ["History", "LayerReading", "Problem", "SplitFacts", "Value"]
