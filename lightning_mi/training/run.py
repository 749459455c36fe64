"""One `fit`: measuring when asked, or as soon as the probes allow."""

from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import OutOfMemoryError

from lightning_mi.activations.randomness import kept_random
from lightning_mi.history import History
from lightning_mi.snapshots import inherit_snapshots
from lightning_mi.training.measuring.backlog import Backlog
from lightning_mi.training.measuring.measurement import measure_split
from lightning_mi.training.measuring.probes import Probes
from lightning_mi.training.messages import Messages
from lightning_mi.training.progress import Memory, Moment
from lightning_mi.training.ranks import Ranks
from lightning_mi.training.reporting.commentary import comment, introduce
from lightning_mi.training.reporting.folder import make_room, run_folder
from lightning_mi.training.reporting.outlets import Outlets
from lightning_mi.training.settings import Settings

# Host memory for models that wait for a stream's probe. The first of them is always kept.
_WAITING_BYTES = 1 << 30


class Run:
    """Adds to a History and a Memory, which outlive it.

    Attributes:
        updated: Whether the first update has been made. Before it a failure raises, and after it warns.
    """

    def __init__(self, trainer: Trainer, settings: Settings, history: History, memory: Memory, suffix: str) -> None:
        self._trainer, self._model, self._settings = trainer, trainer.lightning_module, settings
        self._history, self._memory = history, memory
        self._ranks, self._messages = Ranks(trainer), Messages(trainer.is_global_zero)
        self._backlog = Backlog(self._model)
        self.updated = False
        with kept_random(self._model.device):
            memory.folder, earlier_folder = self._ranks.from_first(lambda: self._claim_folder(suffix))
            history.folder = memory.folder
            self._outlets = Outlets(trainer, settings, history, self._messages, memory.folder)
            self.probes = Probes(trainer, settings, self._messages, memory.probes, earlier_folder, memory.folder)
        memory.probes = self.probes.state()
        for entry in memory.waiting:
            with self._messages.surviving("take up the measurements that were waiting for a stream's probe"):
                self._backlog.add_stored(
                    entry, self._ranks.from_first(partial(Backlog.read, str(earlier_folder), entry))
                )

    def before_checkpoint(self) -> None:
        """Store what waits for a stream's probe, so that a run resumed from here has it too."""
        if self._memory.folder is not None and self._ranks.rank == 0:
            with self._messages.surviving("store the measurements that wait for a stream's probe"):
                self._backlog.store(self._memory.folder)
        self._memory.waiting = self._backlog.state()

    def measure(self, moment: Moment) -> None:
        """Measure the model as it is now. While a stream's probe is open, a copy of it waits."""
        loss = self._ranks.share(self._memory.take_loss())
        self.catch_up()
        if self.probes.closed:
            self._measure(moment, loss)
            return
        if self._ranks.share(self._backlog.nbytes) < _WAITING_BYTES:
            self._backlog.add(moment, loss)
        else:
            self._messages.warn(
                f"Measurements from step {moment.step} are skipped until the stream has been sampled, since "
                "each would hold a copy of the model. To measure them all, pass data= a Dataset.",
                "skipped",
            )

    def offer(self, loop: str, index: int, data: Any) -> None:
        """Show a batch of the Trainer's to the probes that are still open."""
        if not self.probes.closed:
            self.probes.offer(loop, index, data)

    def catch_up(self) -> None:
        """Measure the waiting models, if the probes have closed."""
        self._memory.probes = self.probes.state()
        if self._backlog and self.probes.closed:
            self._memory.waiting = []
            with self._backlog.revisiting() as moments:
                for moment, loss in moments:
                    self._measure(moment, loss)

    def finish(self) -> None:
        """Measure whatever still waits, and draw the final plane."""
        self.probes.settle(last_chance=True)
        self.catch_up()
        with kept_random(self._model.device):
            self._outlets.finish()

    def _measure(self, moment: Moment, loss: float | None) -> None:
        history, settings = self._history, self._settings
        with kept_random(self._model.device):
            measured = {
                split: measure_split(split, self._model, settings, history, self._ranks) for split in self.probes.splits
            }
            for split, measurement in measured.items():
                # A device that is short of memory is no mistake of the user's, and may have more next time.
                mistakes = [failure for failure in measurement.failures if not isinstance(failure, OutOfMemoryError)]
                if mistakes and not self.updated:
                    raise mistakes[0]
                introduce(self._messages, self._trainer, settings, split, measurement)
                comment(self._messages, split, measurement, moment.step)
            measured = {split: one for split, one in measured.items() if one.num_samples}
            if not measured:
                return
            for one in measured.values():
                history.describe(one.name, one.num_samples, one.label_entropy)
            readings = {one.name: one.readings for one in measured.values()}
            history.record(self._memory.epochs_done(moment, self._trainer), moment.step, readings, loss)
            self._outlets.publish(measured, moment.logger_step, moment.epoch)

    def _claim_folder(self, suffix: str) -> tuple[str | None, str | None]:
        """This run's folder, and where the files of the run that it continues are now."""
        folder, earlier = run_folder(self._trainer, suffix), self._memory.folder
        if folder is not None:
            if aside := make_room(folder, self._history):
                self._messages.note(f"{folder} held another history, which is now in {aside}")
                earlier = aside if earlier == folder else earlier
            if earlier is not None and self._settings.snapshots:
                with self._messages.surviving(f"bring the earlier snapshots along from {earlier}"):
                    inherit_snapshots(earlier, folder, len(self._history))
        return folder, earlier
