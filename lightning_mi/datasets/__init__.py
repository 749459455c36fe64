"""The data of the published experiments."""

from lightning_mi.datasets.icosahedron import szt
from lightning_mi.datasets.idx import mnist

__all__ = ["mnist", "szt"]
