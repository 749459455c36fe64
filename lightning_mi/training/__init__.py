"""Everything beside the callback's hooks that knows a Trainer."""

# First, since it must be the one to import Lightning.
from lightning_mi.training import packages

__all__ = ["packages"]
