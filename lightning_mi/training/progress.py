"""How far training has come, and what a checkpoint keeps of a run beside its History."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer

# Stands in for the length of a first epoch that nothing else gives.
_NOMINAL_BATCHES = 1000


@dataclass(frozen=True)
class Moment:
    """A point in training.

    Attributes:
        epoch: Lightning's index of the running epoch.
        batches: How many of its batches are done; None if all are.
        step: `global_step`.
        logger_step: Where loggers have the loss of the last batch.
    """

    epoch: int
    batches: int | None
    step: int
    logger_step: int


@dataclass
class Memory:
    """What a continued run needs.

    Attributes:
        probes: By split, the probe's indices, or None for a stream's.
        folder: Where the run's files are.
        epoch_batches: The length of the last whole epoch.
        waiting: The measurements that wait for a stream's probe; see `Backlog`.
        loss_sum: The training losses since the last measurement, and `loss_count` how many they are.
    """

    probes: dict[str, list[int] | None] = field(default_factory=dict)
    folder: str | None = None
    epoch_batches: int | None = None
    waiting: list[list[Any]] = field(default_factory=list)
    loss_sum: Any = 0.0
    loss_count: int = 0

    def add_loss(self, outputs: Any, trainer: Trainer) -> None:
        """Count a step's loss. It stays a tensor, since reading it would stall a GPU at every batch."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            wide = loss.detach().float() if loss.is_mps else loss.detach().double()
            # Lightning has divided the loss among the accumulated batches.
            self.loss_sum = self.loss_sum + wide * trainer.accumulate_grad_batches
            self.loss_count += 1

    def take_loss(self) -> float | None:
        """The mean loss since the last call, if there was a finite one."""
        mean = float(self.loss_sum) / self.loss_count if self.loss_count else math.nan
        self.loss_sum, self.loss_count = 0.0, 0
        return mean if math.isfinite(mean) else None

    def epochs_done(self, moment: Moment, trainer: Trainer) -> float:
        """Finished epochs, with the fraction of the running one.

        For a stream without a length that is of the epoch before, or else of `max_steps`.
        """
        if moment.batches is None:
            return moment.epoch + 1.0
        length = trainer.num_training_batches
        if not math.isfinite(length):
            by_steps = max(trainer.max_steps, 0) * trainer.accumulate_grad_batches
            length = self.epoch_batches or by_steps or moment.batches + _NOMINAL_BATCHES
        return moment.epoch + moment.batches / max(length, moment.batches + 1)

    def state(self) -> dict[str, Any]:
        """Built-in types and tensors only."""
        probes = {
            split: None if indices is None else torch.tensor(indices, device="cpu")
            for split, indices in self.probes.items()
        }
        return {**vars(self), "probes": probes, "loss_sum": float(self.loss_sum)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Memory":
        """The inverse of `state`."""
        probes = {split: None if kept is None else kept.tolist() for split, kept in state["probes"].items()}
        return cls(**{**state, "probes": probes})
