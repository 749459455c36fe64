"""Everything beside the callback's hooks that knows a Lightning Trainer."""

# First, since it must be the one to import Lightning.
from lightning_mi.integrations.lightning import packages

__all__ = ["packages"]
