"""From a model and its batches to one vector a sample and layer, in torch alone."""

from lightning_mi.activations.capturing import capture

__all__ = ["capture"]
