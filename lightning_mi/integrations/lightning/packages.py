"""Lightning's classes under both of its package names, `lightning.pytorch` and `pytorch_lightning`."""

import importlib

from lightning_utilities.core import rank_zero

# Importing either package points the messages of both at its own logger, and so would undo the user's
# logging set-up. The package that was there first keeps them, or else `lightning.pytorch` gets them.
_logger = rank_zero.log
_PACKAGES = [importlib.import_module(name) for name in ("pytorch_lightning", "lightning.pytorch")]
if _logger.name.startswith(("lightning.pytorch", "pytorch_lightning")):
    rank_zero.log = _logger

CALLBACKS = tuple(package.Callback for package in _PACKAGES)
MODULES = tuple(package.LightningModule for package in _PACKAGES)
TENSORBOARD_LOGGERS = tuple(package.loggers.TensorBoardLogger for package in _PACKAGES)
