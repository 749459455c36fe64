"""Observing a model on a probe, again and again, with the model left as it was."""

import itertools
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from lightning_mi.activations import norms
from lightning_mi.activations.batches import Batch, Probe, count_samples
from lightning_mi.activations.pooling import WIDEST, Pool
from lightning_mi.activations.recorder import Recorder
from lightning_mi.activations.runner import Runner
from lightning_mi.activations.sandbox import Sandbox
from lightning_mi.activations.tracing.labelling import Labels
from lightning_mi.activations.tracing.plan import Plan, make_plan
from lightning_mi.activations.tracing.selection import Layers
from lightning_mi.labels import label_codes
from lightning_mi.observation import Moment, Observation
from lightning_mi.quantities import ONLY_TARGET
from lightning_mi.resources import is_out_of_memory

# Layers beyond this much host memory are observed in a further pass.
MOST_BYTES = 170_000_000


@dataclass(frozen=True)
class Choices:
    """The user's `layers=`, `pool=`, `labels=` and `seed=`."""

    layers: Layers
    pool: Pool
    labels: Labels
    seed: int


class Observer:
    """Finds out at its first observation how to run the model and what to read, and keeps to that.

    Args:
        split: The probe's name.
        probe: The batches.
        runners: The ways to run the model, to be tried in this order.
        choices: What the user has chosen.

    Attributes:
        widths: The units of each layer as it is observed, in execution order; empty until then.
    """

    def __init__(self, split: str, probe: Probe, runners: Sequence[Runner], choices: Choices) -> None:
        self._split, self._probe, self._runners, self._choices = split, probe, list(runners), choices
        self.widths: dict[str, int] = {}
        self._parts: list[Plan] = []
        self._refusals: dict[str, str] = {}

    def observe(self, moment: Moment, statistics: norms.Statistics | None = None) -> Iterator[Observation]:
        """The layers as they are now: in one observation, or in several if they would not fit in memory together.

        Args:
            moment: The present.
            statistics: BatchNorm statistics to use in place of the model's own.
        """
        statistics = dict(statistics or {})
        yield self._observation(moment, *self._first_part(statistics))
        for part in self._parts[1:]:
            yield self._observation(moment, *record(self._runner, part, self._probe, self._choices.seed, statistics))

    def describe(self) -> list[str]:
        """Lines for the opening message: the layers and labels that were found."""
        lines = [f"layers (units): {', '.join(f'{name} ({width})' for name, width in self.widths.items())}"]
        if wide := [f"{name} (from {width:,})" for name, width in self._unprojected.items() if width > WIDEST]:
            lines.append(f"projected to {WIDEST:,} units by a seeded random map: {', '.join(wide)}")
        if self._runner.is_guess:
            lines.append(f"run as {self._runner.name}, since its step cannot be replayed. {_explain(self._refusals)}")
        if skipped := self._parts[0].skipped:
            lines.append(f"left out, with no row for each sample: {', '.join(skipped)}")
        if self._targets:
            return [*lines, f"labels: {self._label_note}"]
        fix = " Name them with labels=, a key, index or function of the batch." * (self._choices.labels is not False)
        return [*lines, f"labels: none ({self._label_note}), so only I(X;T) is measured.{fix}"]

    def _first_part(self, statistics: norms.Statistics) -> tuple[Recorder, dict[str, torch.Tensor]]:
        """Begin with the first way to run the model that yields layers, or go on with it."""
        if self._parts:
            return record(self._runner, self._parts[0], self._probe, self._choices.seed, statistics)
        errors = []
        for runner in self._runners:
            try:
                return self._begin(runner, statistics)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors.append(error)
                if not (runner.is_guess and self._refusals):
                    self._refusals[runner.name] = f"{type(error).__name__}: {error}"
                # Its frames hold the failed pass's activations.
                traceback.clear_frames(error.__traceback__)
        raise ValueError(
            f"lightning_mi cannot measure split {self._split!r}. {_explain(self._refusals)}\n"
            "If the step itself is at fault, pass forward=lambda module, batch: ... to run the model."
        ) from errors[0]

    def _begin(self, runner: Runner, statistics: norms.Statistics) -> tuple[Recorder, dict[str, torch.Tensor]]:
        choices, probe = self._choices, self._probe
        plan = replace(make_plan(runner, _traced(probe), choices.layers, choices.pool, choices.labels), projects=True)
        trial = record(runner, plan, list(itertools.islice(probe, 1)), choices.seed, {}, twice=False)[0]
        parts = _in_parts(plan, trial, probe.num_samples)
        found, again = record(runner, parts[0], probe, choices.seed, statistics, with_labels=True)
        if not found.layers:
            raise ValueError("layer {!r} cannot be read. {}".format(*next(iter(found.problems.items()))))
        codes, self._label_note = self._classes(plan, found.labels, len(next(iter(found.layers.values()))))
        self._targets = {} if codes is None else {ONLY_TARGET: codes}
        self._runner, self._parts, self._unprojected = runner, parts, trial.widths
        self.widths = {name: t.shape[1] for name, t in trial.layers.items()}
        return found, again

    def _observation(self, moment: Moment, found: Recorder, again: dict[str, torch.Tensor]) -> Observation:
        return Observation(moment, self._split, found.layers, self._targets, again, found.problems)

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
        if self._choices.labels is None and count > 10 and codes.max() + 1 == count:
            return None, f"{where} is different for every sample, like an index"
        classes = int(codes.max()) + 1
        if labels.dtype.kind == "f" and labels.size == count and len(np.unique(labels)) > classes:
            return codes, f"{where}, in deciles"
        return (codes, f"{where}, {classes} classes" if classes > 1 else f"{where}, a single class, so I(T;Y) is 0")


def record(
    runner: Runner,
    plan: Plan,
    batches: Probe | Sequence[Batch],
    seed: int,
    statistics: norms.Statistics,
    *,
    with_labels: bool = False,
    twice: bool = True,
) -> tuple[Recorder, dict[str, torch.Tensor]]:
    """Pass the batches in eval mode, and return what was recorded with the second passes of the random layers.

    A BatchNorm that is still warming up first takes its statistics from these batches. If the steps draw
    random numbers, and `twice` is set, they are passed again with other ones.

    Args:
        runner: How the model is run.
        plan: What is read.
        batches: The probe.
        seed: Fixes the steps' random numbers.
        statistics: BatchNorm statistics to use in place of the model's own.
        with_labels: Whether to read the labels too.
        twice: Whether to look for random layers.
    """
    model, statistics = runner.model, dict(statistics)
    with Sandbox(model, runner.others) as sandbox:

        def begin() -> list[str]:
            sandbox.rewind()
            norms.load_statistics(model, statistics)
            cold = norms.cold_norms(model)
            model.eval()
            return cold

        if cold := begin():
            norms.start_averaging(model, cold)
            Recorder(runner, plan).record(_with_variance(batches, plan), sandbox.random, seed)
            statistics |= norms.read_statistics(model, cold)
            begin()
        first = Recorder(runner, plan, with_labels=with_labels).record(batches, sandbox.random, seed)
        if not (twice and first.drew):
            return first, {}
        begin()
        again = Recorder(runner, plan).record(batches, sandbox.random, seed, repeat=1).layers
        return first, {name: t for name, t in again.items() if _differ(first.layers.get(name), t)}


def _with_variance(batches: Probe | Sequence[Batch], plan: Plan) -> Iterator[Batch]:
    """The batches of several samples, or all if there are none. One sample has no variance to normalise by."""
    several = (batch for batch in batches if count_samples(batch, plan.batch_axis) > 1)
    first = next(several, None)
    return iter(batches) if first is None else itertools.chain([first], several)


def _traced(probe: Probe) -> Iterator[Batch]:
    """The first batch, and then batches of other sizes, which tell a batch axis from a time axis as long."""
    for first in itertools.islice(probe, 1):
        yield first
        smaller = probe.regroup(range(first.size - 1)) if first.size and first.size > 2 else None
        yield from itertools.islice(probe, 1, 4) if smaller is None else [smaller]


def _in_parts(plan: Plan, trial: Recorder, samples: int) -> list[Plan]:
    """Plans for consecutive layers, as many in each as fit in memory."""
    parts: list[Plan] = []
    room = 0
    for tap in plan.taps:
        t = trial.layers.get(tap.name)
        size = 0 if t is None else t[0].nbytes * samples * (1 + trial.drew)
        if not parts or size > room:
            parts.append(replace(plan, taps=[]))
            room = MOST_BYTES
        parts[-1].taps.append(tap)
        room -= size
    return parts


def _differ(first: torch.Tensor | None, second: torch.Tensor) -> bool:
    """Whether two passes differ by more than a GPU's unordered sums would explain."""
    if first is None or first.shape != second.shape:
        return False
    return bool((first - second).norm() > 1e-4 * (first - first.mean(0)).norm())


def _explain(refusals: dict[str, str]) -> str:
    causes = {cause: way for way, cause in reversed(refusals.items())}
    return " ".join(f"With {way}, {cause}" for cause, way in reversed(causes.items()))
