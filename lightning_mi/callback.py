"""The callback: when to measure, and what a checkpoint keeps."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_mi.activations.batches import copy_batch
from lightning_mi.activations.sandbox import sharded_modules, waiting_lazy_modules
from lightning_mi.activations.selection import check_layers
from lightning_mi.estimators import Estimator
from lightning_mi.estimators.suite import Suite
from lightning_mi.history import History
from lightning_mi.history.loading import check_version
from lightning_mi.history.saving import FORMAT_VERSION
from lightning_mi.training.internals import logger_step
from lightning_mi.training.monitors import Monitors
from lightning_mi.training.packages import CALLBACKS
from lightning_mi.training.progress import Memory, Moment
from lightning_mi.training.ranks import check_strategy
from lightning_mi.training.reporting.mailbox import Mailbox
from lightning_mi.training.run import Run
from lightning_mi.training.sampling.sources import by_split
from lightning_mi.training.schedule import Schedule
from lightning_mi.training.settings import Settings


class InformationPlaneCallback(*CALLBACKS):  # type: ignore[misc]
    """Logs how much each layer keeps of the input, I(X;T), and of the label, I(T;Y), in bits.

    It replays the module's own step on a fixed random probe, and leaves training as it was, bit for bit.
    A mistake that can be seen at the start raises before the first update. After that it never ends a run.

    Args:
        layers: Globs over `named_modules()`, or a predicate on (name, module). None picks and prints them.
        estimators: None for the five defaults.
        data: "val", "train", a Dataset, a DataLoader, (inputs, labels), or {split name: any of these}.
            None is the first validation loader if there is one, and else the training loader.
        num_samples: The probe's size. Values depend on it, so compare runs at one size.
        every_n_epochs: Measure at these epochs' ends. With neither interval, it measures at doubling steps
            of the first epoch, at each epoch up to 100, and then at epochs 3% apart. The untrained model
            and the final one are always measured.
        every_n_steps: Measure at multiples of this `global_step`.
        pool: How a conv map or sequence becomes one vector: "flatten", "mean", "first", "last", or a function
            from a batch's tensor to (samples, d). None averages maps to 4×4 and sequences over real positions.
        labels: A key, index or function of the batch; False for none. None finds and prints them.
        forward: `forward(module, batch)` runs the model. None replays `validation_step` or `training_step`.
        snapshots: Keep the pooled activations on disk, for `lightning-mi analyze`.
        subsamples: If not 0, add a 95% interval to each quantity from this many random halves of the probe.
        shuffles: If not 0, add `i_ty_shuffled`, the mean I(T;Y) over this many shuffles of the labels.
        gradients: Add each weight layer's norm and its gradient's signal-to-noise ratio.
        seed: Chooses the probe.
        prefix: Begins each logged key. Two callbacks in one Trainer need two prefixes.
    """

    def __init__(
        self,
        layers: str | Sequence[str] | Callable[[str, nn.Module], bool] | None = None,
        estimators: Sequence[Estimator] | Estimator | None = None,
        *,
        data: Any = None,
        num_samples: int = 2048,
        every_n_epochs: int | None = None,
        every_n_steps: int | None = None,
        pool: str | Callable[[Tensor], Tensor] | None = None,
        labels: bool | int | str | Callable[[Any], Any] | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
        snapshots: bool = False,
        subsamples: int = 0,
        shuffles: int = 0,
        gradients: bool = False,
        seed: int = 0,
        prefix: str = "mi",
    ) -> None:
        self._settings = Settings(
            layers=layers if layers is None or callable(layers) or isinstance(layers, str) else list(layers),
            suite=Suite(estimators, subsamples, shuffles),
            data=by_split(data),
            num_samples=num_samples,
            schedule=Schedule(every_n_epochs, every_n_steps),
            pool=pool,
            labels=labels,
            forward=forward,
            snapshots=snapshots,
            gradients=gradients,
            seed=seed,
            prefix=prefix,
        )
        self._history, self._memory, self._mailbox = History(self._settings.as_json()), Memory(), Mailbox()
        self._evaluating = self._resumed = False
        self._last_trainer: int | None = None
        self._sanity_batches: dict[tuple[str, int], Any] = {}
        self._run: Run

    @property
    def history(self) -> History:
        """Every measurement so far. After `ddp_spawn`, the parent process reads it from the run's files."""
        if folder := self._mailbox.collect():
            self._history = History.load(folder)
        return self._history

    @property
    def state_key(self) -> str:
        """Tells two callbacks' states apart."""
        return f"InformationPlaneCallback{{'prefix': {self._settings.prefix!r}}}"

    def state_dict(self) -> dict[str, Any]:
        """The History, with its radii, and the probe's indices: built-in types and tensors only."""
        if hasattr(self, "_run"):
            self._run.before_checkpoint()
        return {"format_version": FORMAT_VERSION, "history": self.history.state_dict(), **self._memory.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue a run. Evaluating an earlier checkpoint, or a tuner's round trip inside a fit, rewinds nothing."""
        state = dict(state_dict)
        check_version(state.pop("format_version"), "The checkpoint's information plane")
        if not hasattr(self, "_run") and not (self._evaluating and len(self.history)):
            self._history = History.from_state_dict(state.pop("history"))
            self._memory = Memory.from_state(state)
            self._resumed = not self._evaluating

    def __getstate__(self) -> dict[str, Any]:
        """Without the running fit and Lightning's bound `log`, which would drag the model into a pickle."""
        return {key: value for key, value in vars(self).items() if key not in ("_run", "_monitors", "log", "log_dict")}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._evaluating = stage != "fit"
        # A fit that raised had no teardown.
        self.__dict__.pop("_run", None)
        if stage == "fit":
            check_strategy(trainer)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        check_layers(pl_module, self._settings.layers)
        if self._settings.gradients and sharded_modules(pl_module):
            raise ValueError("gradients=True needs whole weights, and this model is sharded. Leave it out.")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        continues = self._resumed or self._last_trainer == id(trainer)
        if not continues or (trainer.global_step, trainer.current_epoch) == (0, 0):
            self._history, self._memory = History(self._settings.as_json()), Memory()
        self._settings.check_continues(self._history.meta["settings"])
        self._resumed, self._last_trainer = False, id(trainer)
        self._monitors = Monitors(trainer, self._settings.prefix)
        self._run = Run(trainer, self._settings, self._history, self._memory, self._folder_suffix(trainer))
        self._needs_start, self._first_batch = not (len(self._history) or self._memory.waiting), True
        # The present, if it is later than the last measurement.
        self._unmeasured: Moment | None = None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._step_before = trainer.global_step
        self._run.offer("train", 0, batch)
        if self._first_batch:
            self._first_batch = False
            self._start = Moment(trainer.current_epoch, batch_idx, trainer.global_step, logger_step(trainer))
            if not waiting_lazy_modules(pl_module):
                self._run.probes.check({("train", 0): batch, **self._sanity_batches})
                self._measure_start()
            self._sanity_batches = {}

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        """Lazy modules have drawn their weights by now, and nothing has been updated yet."""
        self._measure_start()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._run.updated = self._run.updated or trainer.global_step > self._step_before
        self._memory.add_loss(outputs, trainer)
        now = self._unmeasured = Moment(trainer.current_epoch, batch_idx + 1, trainer.global_step, logger_step(trainer))
        schedule = self._settings.schedule
        read_soon = self._monitors.read_after_batch(trainer, batch_idx, self._step_before)
        if read_soon:
            self._run.probes.close("train")
        due = schedule.after_step(self._step_before, now.step, now.logger_step + 1, now.epoch)
        if trainer.is_last_batch:
            self._end_epoch(now, due)
        elif due or (read_soon and schedule.is_default):
            self._measure()
        self._run.catch_up()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._validating_in_fit(trainer):
            self._run.offer("val", dataloader_idx, batch)
        elif trainer.sanity_checking and batch_idx == 0:
            # A batch that cannot be copied is reported when a stream needs it.
            with suppress(Exception):
                self._sanity_batches["val", dataloader_idx] = copy_batch(batch, "cpu")

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._validating_in_fit(trainer):
            self._run.probes.close("val")
            self._run.catch_up()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """For epochs that end before their announced last batch."""
        now = self._unmeasured
        if now is not None and now.batches is not None:
            if trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step:
                self._measure()
            else:
                self._end_epoch(now, False)
        self._run.probes.settle()
        self._run.catch_up()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._measure()
        self._run.finish()
        if trainer.is_global_zero and self._memory.folder and len(self._history):
            self._mailbox.post(self._memory.folder)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._evaluating = False
        self.__dict__.pop("_run", None)

    def _measure_start(self) -> None:
        if self._needs_start:
            self._needs_start = False
            self._run.measure(self._start)

    def _measure(self) -> None:
        moment, self._unmeasured = self._unmeasured, None
        if moment is not None:
            self._run.measure(moment)

    def _end_epoch(self, now: Moment, due: bool) -> None:
        self._memory.epoch_batches, self._unmeasured = now.batches, replace(now, batches=None)
        self._run.probes.close("train")
        schedule = self._settings.schedule
        if due or schedule.after_epoch(now.epoch + 1) or (self._monitors and schedule.is_default):
            self._measure()

    def _validating_in_fit(self, trainer: Any) -> bool:
        return not self._evaluating and not trainer.sanity_checking and hasattr(self, "_run")

    def _folder_suffix(self, trainer: Any) -> str:
        """Of several callbacks, the one with the default prefix, or else the first, has the plain folder."""
        prefixes = [one._settings.prefix for one in trainer.callbacks if isinstance(one, InformationPlaneCallback)]
        own = self._settings.prefix
        return "" if own == ("mi" if "mi" in prefixes else prefixes[0]) else f"_{own}"
