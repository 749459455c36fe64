"""A run's measurements, as tables and as files."""

from lightning_mi.history.history import History
from lightning_mi.history.reading import LayerReading, Value

__all__ = ["History", "LayerReading", "Value"]
