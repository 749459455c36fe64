"""Every private name of Lightning that this package uses. A test pins each."""

import math
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer


def logger_step(trainer: Trainer) -> int:
    """The step at which loggers get this batch's loss. Unlike `global_step`, it ignores extra optimisers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def key_lead(logger: Any) -> str:
    """What one of Lightning's loggers puts before each key, if it was given `prefix=`."""
    return logger._prefix + logger.LOGGER_JOIN_CHAR if logger._prefix else ""


def request_val_loaders(trainer: Trainer) -> Any:
    """What the user's `val_dataloader` gives, for when the Trainer has not asked for it yet."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if source.is_defined() else None


def before_transfer(module: LightningModule, data: Any, loader_index: int) -> Any:
    """`on_before_batch_transfer` of the datamodule or the module, whichever Lightning would call."""
    return module._on_before_batch_transfer(data, dataloader_idx=loader_index)


def checkpoint_interval(callback: Any) -> int:
    """A ModelCheckpoint's `every_n_train_steps`, or 0."""
    return getattr(callback, "_every_n_train_steps", 0)


def seconds_to_checkpoint(callback: Any) -> float:
    """How long until a ModelCheckpoint's `train_time_interval` is over; infinite without one."""
    interval, last = getattr(callback, "_train_time_interval", None), getattr(callback, "_last_time_checked", None)
    return math.inf if interval is None or last is None else last + interval.total_seconds() - time.monotonic()


def seconds_to_validation(trainer: Trainer) -> float:
    """How long until a `val_check_interval` that is a time is over; infinite if it is not one."""
    interval = getattr(trainer, "_val_check_time_interval", None)
    return math.inf if interval is None else trainer._last_val_time + interval - time.monotonic()  # type: ignore[attr-defined]


def skips_backward(trainer: Trainer) -> bool:
    """Whether this is the epoch that SWA adds to give its averaged weights BatchNorm statistics."""
    return trainer.fit_loop._skip_backward


def stepping_optimizers(trainer: Trainer) -> list[Any]:
    """The wrappers that `self.optimizers()` gives, whose `step` advances `global_step`."""
    return trainer.strategy._lightning_optimizers
