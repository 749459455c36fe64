"""Every private name of Lightning that this package uses. A test pins each."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer


def logger_step(trainer: Trainer) -> int:
    """The step at which loggers get this batch's loss. Unlike `global_step`, it ignores extra optimisers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def request_val_loaders(trainer: Trainer) -> Any:
    """What the user's `val_dataloader` gives, for when the Trainer has not asked for it yet."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if source.is_defined() else None


def before_transfer(module: LightningModule, data: Any, loader_index: int) -> Any:
    """`on_before_batch_transfer` of the datamodule or the module, whichever Lightning would call."""
    return module._on_before_batch_transfer(data, dataloader_idx=loader_index)


def wrapped_sampler(sampler: Any) -> Any:
    """The user's own sampler, if Lightning has wrapped it to share it out among ranks."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", None)


def checkpoint_interval(callback: Any) -> int:
    """A ModelCheckpoint's `every_n_train_steps`, or 0."""
    return getattr(callback, "_every_n_train_steps", 0)


def stepping_optimizers(trainer: Trainer) -> list[Any]:
    """The wrappers that `self.optimizers()` gives, whose `step` advances `global_step`."""
    return trainer.strategy._lightning_optimizers
