"""Where a measurement goes: monitors, loggers, files, and words for the user."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_mi.history import History
from lightning_mi.history.saving import FolderWriter
from lightning_mi.snapshots import save_snapshot
from lightning_mi.training.measuring.measurement import Measurement
from lightning_mi.training.measuring.split import Split
from lightning_mi.training.messages import Messages
from lightning_mi.training.packages import TENSORBOARD_LOGGERS
from lightning_mi.training.reporting import scalars
from lightning_mi.training.reporting.dashboard import Dashboard
from lightning_mi.training.settings import Settings


class Outlets:
    """Monitors see the values on every rank, and rank 0 does the rest. No failure here ends the run."""

    def __init__(
        self, trainer: Trainer, settings: Settings, history: History, messages: Messages, folder: str | None
    ) -> None:
        self._trainer, self._settings, self._history, self._messages = trainer, settings, history, messages
        self._folder = folder if trainer.is_global_zero else None
        self._writer = FolderWriter(self._folder) if self._folder else None
        self._loggers: list[Any] = list(trainer.loggers) if trainer.is_global_zero else []
        boards = [logger.experiment for logger in self._loggers if isinstance(logger, TENSORBOARD_LOGGERS)]
        self._dashboard = Dashboard(boards, settings.prefix)
        self._snapshots = settings.snapshots
        self._logger_step = 0
        if len(history):
            scalars.offer_to_monitors(trainer, self._latest())
            self._save()

    def publish(self, measured: Mapping[Split, Measurement], logger_step: int, logger_epoch: int) -> None:
        """Send out the History's last measurement."""
        latest, self._logger_step = self._latest(), logger_step
        scalars.offer_to_monitors(self._trainer, latest)
        for logger in self._loggers:
            with self._messages.surviving(f"log to {type(logger).__name__}"):
                scalars.log_scalars(logger, latest, logger_step, logger_epoch)
        for split, measurement in measured.items():
            self._snapshot(split, measurement)
        self._save()
        with self._messages.surviving("update TensorBoard's layout and plane"):
            readings = [reading for one in measured.values() for reading in one.readings.values()]
            self._dashboard.lay_out(key for reading in readings for key in reading.values)
            self._dashboard.draw(self._history, logger_step)

    def finish(self) -> None:
        """Draw the final plane."""
        with self._messages.surviving("update TensorBoard's layout and plane"):
            self._dashboard.draw(self._history, self._logger_step, final=True)

    def _latest(self) -> dict[str, float]:
        several = len(self._settings.data or ()) > 1
        return scalars.latest_scalars(self._history, self._settings.prefix, several)

    def _save(self) -> None:
        if self._writer is not None:
            with self._messages.surviving(f"write the history to {self._folder}"):
                self._writer.write(self._history.meta, self._history.tables)

    def _snapshot(self, split: Split, measurement: Measurement) -> None:
        found, history = measurement.activations, self._history
        if not self._snapshots or self._folder is None or found is None:
            return
        epoch, step = history.tables["history"].moments[-1]
        try:
            arrays = found.layers, split.labels, found.second_passes
            save_snapshot(self._folder, len(history) - 1, epoch, step, measurement.name, *arrays)
        except Exception as error:
            # Trying again would take the last free space from the user's checkpoints.
            self._snapshots = False
            self._messages.warn(f"Snapshots stop at step {step}, and training goes on. {error}")
