"""Measuring stored activations, without training again."""

from lightning_mi.analysis.running import analyze

__all__ = ["analyze"]
