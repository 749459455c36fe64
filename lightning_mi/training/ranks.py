"""Agreement between processes. Every rank must make these calls, in the same order."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from torch import OutOfMemoryError, distributed

T = TypeVar("T")

_UNSUPPORTED = {
    "FSDPStrategy": "it wraps the LightningModule itself, whose step then cannot be replayed",
    "DeepSpeedStrategy": "its engine owns the weights and the forward pass",
    "XLAStrategy": "hooks that read activations break up XLA's graphs",
    "XLAFSDPStrategy": "hooks that read activations break up XLA's graphs",
}


def check_strategy(trainer: Trainer) -> None:
    """Refuse a strategy under which measuring would hang or change training."""
    for kind in type(trainer.strategy).__mro__:
        if kind.__name__ in _UNSUPPORTED:
            raise ValueError(
                f"InformationPlaneCallback does not support {kind.__name__}: {_UNSUPPORTED[kind.__name__]}. Use "
                "strategy='ddp' or ModelParallelStrategy, or measure checkpoints with capture() and measure()."
            )


class Ranks:
    """The processes of a run; one alone communicates nothing."""

    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.count = trainer.global_rank, trainer.world_size

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def share(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def attempt(self, work: Callable[[], T]) -> list[T | Exception]:
        """Every rank's result of `work`, or what it raised there, so that a failure leaves no rank waiting."""
        outcome: Any
        try:
            outcome = work()
            sent = pickle.dumps(outcome) if self.count > 1 else b""
        except Exception as error:
            outcome = error
            kind = OutOfMemoryError if isinstance(error, OutOfMemoryError) else RuntimeError
            sent = pickle.dumps(kind(f"{type(error).__name__} on rank {self.rank}: {error}"))
        return [outcome if rank == self.rank else pickle.loads(got) for rank, got in enumerate(self.gather(sent))]

    def everywhere(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it fails on any, all raise."""
        outcomes = self.attempt(work)
        for outcome in (outcomes[self.rank], *outcomes):
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes  # type: ignore[return-value]

    def from_first(self, work: Callable[[], T]) -> T:
        """The result of `work`, done on rank 0 alone. If it fails there, all raise."""
        return self.everywhere(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]
