"""One split's way from its source to activations: the probe, the plan and the labels."""

import copy
import hashlib
from contextlib import suppress

import numpy as np
from lightning.pytorch import Trainer
from torch import OutOfMemoryError

from lightning_mi.activations.batches import count_samples
from lightning_mi.activations.norms import Statistics
from lightning_mi.activations.observing import Activations, observe
from lightning_mi.activations.plan import Plan, make_plan
from lightning_mi.activations.sandbox import untouched
from lightning_mi.history import Value
from lightning_mi.labels import label_codes
from lightning_mi.training.measuring.gradients import gradient_values
from lightning_mi.training.measuring.replay import Replay, ways
from lightning_mi.training.sampling.probe import Probe, draw_probe
from lightning_mi.training.sampling.sources import Source
from lightning_mi.training.sampling.stream import Reservoir
from lightning_mi.training.settings import Settings


class Split:
    """A source, and what has been made of it so far.

    Attributes:
        probe: None while a stream is still being sampled into `reservoir`.
        plan: None until a step has been traced. Then `runner` runs the module, and `refusals` says why no
            earlier way did.
        labels: The probe's class codes or None, and `label_note` says from where or why; once observed.
    """

    def __init__(self, trainer: Trainer, settings: Settings, source: Source) -> None:
        self._trainer, self._settings = trainer, settings
        self.source, self.name = source, source.split
        self.reservoir = Reservoir(settings.num_samples, settings.seed, trainer.global_rank)
        self.probe: Probe | None = None
        self.plan: Plan | None = None
        self.labels: np.ndarray | None = None
        self.label_note = ""

    @property
    def is_watched(self) -> bool:
        """Whether its batches can only be sampled as the Trainer passes them."""
        return self.source.population is None and self.source.loop is not None

    @property
    def file_name(self) -> str:
        """Where a watched probe is stored. The split's name is the user's text, so it stays out of paths."""
        return f"probe_{hashlib.sha256(self.name.encode()).hexdigest()[:8]}.pt"

    def draw(self, earlier: list[int] | None) -> Probe:
        """The probe of a source that is not watched."""
        source, settings = self.source, self._settings
        if source.population is not None:
            probe = draw_probe(source.loader, source.population, settings.num_samples, settings.seed, earlier)
        else:
            with untouched(source.loader, getattr(source.loader, "__dict__", None), seed=settings.seed):
                for data in source.loader:
                    self.reservoir.offer(data)
                    if self.reservoir.offered >= self.reservoir.span:
                        break
            probe = Probe(self.reservoir.batches([self.reservoir.kept]))
        if sum(map(count_samples, probe.batches)) < 2:
            raise ValueError(f"Split {self.name!r} has fewer than 2 samples. Pass other data=.")
        return probe

    def begin(self, probe: Probe, statistics: Statistics | None = None) -> Activations:
        """Find the first way to run the module that yields layers, plan what to read, and read the labels."""
        settings, failures = self._settings, {}
        labels = settings.labels
        if labels is None and self.source.arrays:
            labels = 1 if len(probe.batches[0].data) > 1 else False
        traced = [*probe.batches[:1], *([probe.smaller] if probe.smaller else probe.batches[1:4])]
        for way in ways(self._trainer, settings.forward):
            try:
                runner = Replay(self._trainer, self.source, probe.transferred, way)
                plan = make_plan(runner, traced, settings.layers, settings.pool, labels)
                found = observe(runner, plan, probe.batches, settings.seed, with_labels=True, statistics=statistics)
                if not found.layers:
                    raise ValueError("layer {!r} cannot be read. {}".format(*next(iter(found.problems.items()))))
            except OutOfMemoryError:
                raise
            except Exception as error:
                failures[way if isinstance(way, str) else "forward="] = error
            else:
                self.runner, self.plan, self.refusals = runner, plan, _explain(failures)
                count = len(next(iter(found.layers.values())))
                self.labels, self.label_note = self._classes(plan, found.labels, count)
                return found
        # Calling the module itself was only a last guess.
        failures.pop("forward", None)
        raise ValueError(
            f"InformationPlaneCallback cannot measure split {self.name!r}. {_explain(failures)}\n"
            "If the step itself is at fault, pass forward=lambda module, batch: ... to run the model."
        ) from next(iter(failures.values()))

    def check(self, probe: Probe) -> None:
        """Raise what `begin` would raise on these batches, and keep nothing."""
        with suppress(OutOfMemoryError):
            copy.copy(self).begin(probe)

    def observe(self, probe: Probe, statistics: Statistics | None) -> Activations:
        """The activations now."""
        if self.plan is None:
            return self.begin(probe, statistics)
        return observe(self.runner, self.plan, probe.batches, self._settings.seed, statistics=statistics)

    def gradients(self, probe: Probe) -> dict[str, dict[tuple[str, str], Value]]:
        """Weight norms and gradient statistics by layer."""
        runner = Replay(self._trainer, self.source, probe.transferred, "training_step")
        return gradient_values(runner, probe.batches, self._settings.seed)

    def _classes(self, plan: Plan, labels: np.ndarray | None, count: int) -> tuple[np.ndarray | None, str]:
        where = plan.labels.description
        if labels is None:
            return None, where
        try:
            codes = label_codes(labels, count)
        except ValueError as error:
            return None, f"{where} is of no use: {str(error).rstrip('.')}"
        if plan.labels.ignored is not None and (labels == plan.labels.ignored).any():
            return None, f"{where} marks some samples as unlabelled"
        guessed = self._settings.labels is None and not self.source.arrays
        if guessed and count > 10 and codes.max() + 1 == count:
            return None, f"{where} is different for every sample, like an index"
        classes = int(codes.max()) + 1
        if labels.dtype.kind == "f" and labels.size == count and len(np.unique(labels)) > classes:
            return codes, f"{where}, in deciles"
        return (codes, f"{where}, {classes} classes" if classes > 1 else f"{where}, a single class, so I(T;Y) is 0")


def _explain(failures: dict[str, Exception]) -> str:
    causes = {f"{type(error).__name__}: {error}": way for way, error in reversed(failures.items())}
    return " ".join(f"With {way}, {cause}" for cause, way in reversed(causes.items()))
