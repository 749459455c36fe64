"""Euclidean geometry of a layer: distances, scale, neighbours, spanning tree and diameters.

Fast arithmetic only shortlists. Whatever decides a cluster or a tie is a float64 sum of squared
differences on the host, so results do not depend on the device or on its precision settings.
"""

from lightning_mi.geometry.arithmetic import strict_arithmetic
from lightning_mi.geometry.geometry import Geometry

__all__ = ["Geometry", "strict_arithmetic"]
