"""Where a measurement goes: monitors, loggers, TensorBoard's pictures and files."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from lightning_mi.observation import Observation
from lightning_mi.recording import SplitReading
from lightning_mi.snapshots import inherit_snapshots, save_snapshot
from lightning_mi.tracker.host import Host
from lightning_mi.tracker.messages import Messages
from lightning_mi.tracker.reporting.dashboard import Dashboard
from lightning_mi.tracker.reporting.folder import RunFolder
from lightning_mi.tracker.settings import Settings
from lightning_mi.tracker.state import RunState


class Reporter:
    """Monitors see the values on every rank, and the first process does the rest. No failure here ends the run.

    An evaluation names the split in each key and leaves the monitors and the layout to the fit.
    """

    def __init__(
        self, host: Host, settings: Settings, state: RunState, messages: Messages, *, evaluation: bool
    ) -> None:
        self._host, self._prefix, self._state, self._messages = host, settings.prefix, state, messages
        self._evaluation, self._names_splits = evaluation, evaluation or len(settings.data or ()) > 1
        self._snapshots, self._step = settings.snapshots, 0
        self._loggers = host.loggers() if host.is_first else []
        self._dashboard = Dashboard([logger.board for logger in self._loggers if logger.board], settings.prefix)
        self._savers: dict[str, Callable[[], None]] = {}
        self.folder = RunFolder(host.folder if host.is_first else None, state.folder, state.history, messages)
        if settings.snapshots and self.folder.earlier and host.is_first and host.folder:
            with messages.surviving(f"bring the earlier snapshots along from {self.folder.earlier}"):
                inherit_snapshots(self.folder.earlier, host.folder, len(state.history))
        state.folder = state.history.folder = host.folder
        self._shown: dict[str, float] = {}
        if len(state.history):
            series, values, _ = state.history.columns(len(state.history) - 1)
            latest = zip(series, values[0].tolist(), strict=True)
            self._show({self._key(*key[:4]): value for key, value in latest if not math.isnan(value)})
            self._save()

    def publish(self, readings: Mapping[str, SplitReading], step: int, *, keep_missing: bool) -> None:
        """Send out the measurement that has just been recorded.

        A value that has gone missing is NaN to a monitor, or a diverged model would keep its last good score. With
        `keep_missing`, as when memory ran out, it stays what it was.
        """
        scalars = {
            self._key(split, layer, *quantity): value.value
            for split, reading in readings.items()
            for layer, found in reading.layers.items()
            for quantity, value in found.values.items()
        }
        self._show((self._shown if keep_missing else dict.fromkeys(self._shown, math.nan)) | scalars)
        if not readings:
            return
        self._step = step
        for logger in self._loggers:
            with self._messages.surviving(f"log to {logger.name}"):
                logger.log(scalars, step)
        self._save()
        if not self._evaluation:
            with self._messages.surviving("update TensorBoard's layout and plane"):
                layers = [found for reading in readings.values() for found in reading.layers.values()]
                self._dashboard.lay_out(key for found in layers for key in found.values)
                self._dashboard.draw(self._state.history, step)

    def keep_snapshot(self, parts: Sequence[Observation]) -> None:
        """Store the activations of the measurement that is about to be recorded."""
        try:
            if self._snapshots and parts and (folder := self.folder.path()):
                layers = {name: t for part in parts for name, t in part.layers.items()}
                seconds = {name: t for part in parts for name, t in part.second_passes.items()}
                save_snapshot(folder, len(self._state.history), replace(parts[0], layers=layers, second_passes=seconds))
        except Exception as error:
            # Trying again would take the last free space from the user's checkpoints.
            self._snapshots = False
            self._messages.warn(f"Snapshots stop at step {parts[0].moment.step}, and the run goes on. {error}")

    def finish(self) -> None:
        """Make sure of the files, and draw the final figure."""
        if len(self._state.history):
            self._save()
        with self._messages.surviving("update TensorBoard's layout and plane"):
            self._dashboard.draw(self._state.history, self._step, final=True)

    def _key(self, split: str, layer: str, estimator: str, quantity: str) -> str:
        return f"{self._prefix}_{estimator}_{quantity}/{f'{split}/' if self._names_splits else ''}{layer}"

    def _show(self, scalars: dict[str, float]) -> None:
        self._shown = scalars
        if not self._evaluation:
            self._host.show_to_monitors(scalars)

    def _save(self) -> None:
        with self._messages.surviving(f"write the history to {self._state.folder}"):
            if folder := self.folder.path():
                self._state.folder = self._state.history.folder = folder
                self._savers.setdefault(folder, self._state.history.saver(folder))()
