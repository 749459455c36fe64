"""A run's measurements, as tables and as files."""

from lightning_mi.history.history import History, SplitFacts
from lightning_mi.history.reading import Ladder, LayerReading, Problem, Value

__all__ = ["History", "Ladder", "LayerReading", "Problem", "SplitFacts", "Value"]
