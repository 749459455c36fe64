"""Figures and the report page, from Histories."""

from lightning_mi.figures.planes import animate_plane, plane
from lightning_mi.figures.training_curves import curves

__all__ = ["animate_plane", "curves", "plane"]
