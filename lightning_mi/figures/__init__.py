"""Figures and the report page, from Histories."""

from lightning_mi.figures.clouds import points
from lightning_mi.figures.clusters import cluster_map
from lightning_mi.figures.depths import depth
from lightning_mi.figures.estimator_grid import grid
from lightning_mi.figures.experiments import seeds
from lightning_mi.figures.page import report
from lightning_mi.figures.planes import animate_plane, plane
from lightning_mi.figures.training_curves import curves

__all__ = ["animate_plane", "cluster_map", "curves", "depth", "grid", "plane", "points", "report", "seeds"]
