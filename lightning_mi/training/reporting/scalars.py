"""Values as the keys that loggers and `monitor=` see."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_mi.history import History
from lightning_mi.training.packages import TENSORBOARD_LOGGERS


def latest_scalars(history: History, prefix: str, several_splits: bool) -> dict[str, float]:
    """The last measurement as {"prefix_estimator_quantity/layer": value}, with "/split" if there are several."""
    table = history.tables["history"]
    values = table.dense(len(history) - 1)[0][0].tolist()
    return {
        f"{prefix}_{estimator}_{quantity}/{f'{split}/' if several_splits else ''}{layer}": value
        for (split, layer, estimator, quantity), value in zip(table.series, values, strict=True)
        if not math.isnan(value)
    }


def offer_to_monitors(trainer: Trainer, scalars: Mapping[str, float]) -> None:
    """Make the values visible to `monitor=`. `self.log` would hold them back until the epoch's end."""
    values = torch.tensor(list(scalars.values()), dtype=torch.float64, device="cpu")
    trainer.callback_metrics.update({key: value.clone() for key, value in zip(scalars, values, strict=True)})


def log_scalars(logger: Any, scalars: Mapping[str, float], step: int, epoch: int) -> None:
    """Rows of a table need their epoch. In TensorBoard it would add points to the user's own curve."""
    extra = {} if isinstance(logger, TENSORBOARD_LOGGERS) else {"epoch": epoch}
    logger.log_metrics({**scalars, **extra}, step=step)
