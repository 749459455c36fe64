"""Who reads our keys through `monitor=`, and when."""

from lightning.pytorch import Trainer

from lightning_mi.training.internals import checkpoint_interval
from lightning_mi.training.schedule import crossed


class Monitors:
    """The checkpoints, early stops and schedulers that monitor a key with our prefix.

    They must never see a stale value: early stopping would take it for a plateau.
    """

    def __init__(self, trainer: Trainer, prefix: str) -> None:
        readers = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
        self._readers = [r for r in readers if str(getattr(r, "monitor", "")).startswith(f"{prefix}_")]

    def __bool__(self) -> bool:
        return bool(self._readers)

    def read_after_batch(self, trainer: Trainer, batch_index: int, step_before: int) -> bool:
        """Whether one of them looks before the next batch, inside an epoch."""
        if not self._readers:
            return False
        by_epoch = trainer.check_val_every_n_epoch is not None
        batches = batch_index + 1 if by_epoch else trainer.fit_loop.total_batch_idx + 1
        if trainer.enable_validation and batches % (trainer.val_check_batch or float("inf")) == 0:
            return True
        intervals = filter(None, map(checkpoint_interval, self._readers))
        return any(crossed(step_before, trainer.global_step, interval) for interval in intervals)
