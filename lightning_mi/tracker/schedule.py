"""When to measure."""

import math
from dataclasses import dataclass

from lightning_mi.estimators.arguments import whole

_EVERY_EPOCH_UNTIL = 100
_GROWTH = 1.03


@dataclass
class Schedule:
    """The moments between the untrained model and the end of training, which are always measured.

    By default those are steps 2, 4, 8, … of the first epoch, every epoch up to 100, and then epochs about
    3% apart. Step 1 is left out because a logger files it at the same step as the untrained model.

    >>> [epoch for epoch in range(98, 112) if Schedule().after_epoch(epoch)]
    [98, 99, 100, 101, 104, 107, 110]
    """

    every_n_epochs: int | None = None
    every_n_steps: int | None = None

    def __post_init__(self) -> None:
        if self.every_n_epochs is not None:
            self.every_n_epochs = whole("every_n_epochs", self.every_n_epochs, 1)
        if self.every_n_steps is not None:
            self.every_n_steps = whole("every_n_steps", self.every_n_steps, 1)

    @property
    def is_default(self) -> bool:
        """Whether the user left the choice to us."""
        return self.every_n_epochs is None and self.every_n_steps is None

    def after_epoch(self, finished: int) -> bool:
        """Whether to measure when `finished` epochs are done."""
        if not self.is_default:
            return self.every_n_epochs is not None and finished % self.every_n_epochs == 0
        return finished <= _EVERY_EPOCH_UNTIL or _rung(finished) > _rung(finished - 1)

    def after_step(self, before: int, now: int, updates: int, epoch: int) -> bool:
        """Whether to measure after the batch that took `global_step` from `before` to `now`.

        `updates` counts the batches that have stepped, and `epoch` the finished epochs.
        """
        if not self.is_default:
            return self.every_n_steps is not None and crossed(before, now, self.every_n_steps)
        return epoch == 0 and now > before and updates > 1 and updates.bit_count() == 1

    def count(self, epochs: float, steps_an_epoch: float, steps: float) -> int | None:
        """About how many measurements a run makes that ends after `epochs` or `steps`; None if that is not known."""
        steps = min(epochs * steps_an_epoch, steps)
        epochs = min(epochs, steps / steps_an_epoch) if math.isfinite(steps_an_epoch) else epochs
        if not math.isfinite(steps if self.every_n_steps else epochs):
            return None
        count = 1 + sum(self.after_epoch(epoch) for epoch in range(1, int(min(epochs, 1e5)) + 1))
        if self.every_n_steps:
            return count + int(steps // self.every_n_steps)
        return count + int(math.log2(max(min(steps_an_epoch, steps, 2**20), 1))) * self.is_default


def crossed(before: int, now: int, interval: int) -> bool:
    """Whether a multiple of `interval` lies in (before, now]. Two optimisers step over some."""
    return now // interval > before // interval


def _rung(epoch: int) -> int:
    return math.floor(math.log(epoch, _GROWTH))
