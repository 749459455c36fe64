"""The report: one HTML page that works offline."""

from lightning_mi.figures.page.writing import report

__all__ = ["report"]
