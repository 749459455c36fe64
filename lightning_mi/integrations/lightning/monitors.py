"""Who reads our keys through `monitor=`, and when."""

import math
from typing import Any

from lightning.pytorch import Trainer

from lightning_mi.integrations.lightning import internals
from lightning_mi.tracker.ranks import Ranks
from lightning_mi.tracker.schedule import crossed

# A timer that ends this soon may be over by the time that its owner looks at it.
_SOON_SECONDS = 0.5


def readers_of(trainer: Trainer) -> list[Any]:
    """The callbacks and schedulers that have a `monitor`."""
    every = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
    return [one for one in every if hasattr(one, "monitor")]


class Monitors:
    """The checkpoints, early stops and schedulers that monitor a key with our prefix.

    They must never see a stale value: early stopping would take it for a plateau.
    """

    def __init__(self, trainer: Trainer, prefix: str) -> None:
        self._readers = [reader for reader in readers_of(trainer) if str(reader.monitor).startswith(f"{prefix}_")]

    def __bool__(self) -> bool:
        return bool(self._readers)

    def __contains__(self, callback: Any) -> bool:
        return any(callback is reader for reader in self._readers)

    def read_after_batch(self, trainer: Trainer, batch_index: int, step_before: int, ranks: Ranks) -> bool:
        """Whether one of them looks before the next batch, inside an epoch."""
        if not self._readers:
            return False
        by_epoch = trainer.check_val_every_n_epoch is not None
        batches = batch_index + 1 if by_epoch else trainer.fit_loop.total_batch_idx + 1
        if trainer.enable_validation and batches % (trainer.val_check_batch or math.inf) == 0:
            return True
        intervals = filter(None, map(internals.checkpoint_interval, self._readers))
        if any(crossed(step_before, trainer.global_step, interval) for interval in intervals):
            return True
        wait = min(internals.seconds_to_validation(trainer), *map(internals.seconds_to_checkpoint, self._readers))
        return math.isfinite(wait) and any(ranks.gather(wait < _SOON_SECONDS))
