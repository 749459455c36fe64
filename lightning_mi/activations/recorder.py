"""One pass over the batches, with hooks that pool each layer as it is computed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_mi.activations.batches import Batch, count_samples, first_tensor, tensors
from lightning_mi.activations.modules import named_modules
from lightning_mi.activations.padding import Padding
from lightning_mi.activations.pooling import pooled, projected
from lightning_mi.activations.runner import Runner
from lightning_mi.activations.sandbox import StepEnded
from lightning_mi.activations.sandbox.randomness import RandomStates
from lightning_mi.activations.tracing.labelling import as_array
from lightning_mi.activations.tracing.lineage import Lineage
from lightning_mi.activations.tracing.losses import LossWatcher
from lightning_mi.activations.tracing.plan import Plan
from lightning_mi.activations.tracing.taps import Tap
from lightning_mi.resources import is_out_of_memory


class Recorder:
    """Runs a plan. Its hooks exist only inside `record`.

    Attributes:
        layers: (n, d) activations by layer.
        widths: The units of each layer before any projection.
        problems: By layer, why it is missing from `layers`.
        labels: The n labels, if they were wanted and the plan has any.
        drew: Whether the first step drew random numbers.
    """

    def __init__(self, runner: Runner, plan: Plan, *, with_labels: bool = False) -> None:
        self._runner, self._plan, self._with_labels = runner, plan, with_labels
        self.layers: dict[str, torch.Tensor] = {}
        self.widths: dict[str, int] = {}
        self.problems: dict[str, str] = {}
        self.labels: np.ndarray | None = None
        self.drew = False

    def record(self, batches: Iterable[Batch], random: RandomStates, seed: int, repeat: int = 0) -> "Recorder":
        """Pass the batches. Each `repeat` prepares them alike, and gives the steps other random numbers."""
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        widths: dict[str, set[int]] = defaultdict(set)
        labels, self._seed = [], seed
        random.seed(seed)
        with ExitStack() as stack:
            stack.enter_context(self._runner.running())
            self._hook(stack)
            for index, batch in enumerate(batches):
                random.seed(seed, index)
                data = self._runner.prepare(batch)
                if repeat:
                    random.seed(seed, index, repeat)
                before = random.read() if index == 0 else []
                labels.append(self._step(Batch(data, batch.size), index))
                self.drew = random.differ_from(before) if index == 0 else self.drew
                for tap in self._plan.taps:
                    if tap.name in self._found:
                        widths[tap.name].add(self.widths[tap.name])
                        parts[tap.name].append(self._found[tap.name])
                    else:
                        self.problems.setdefault(tap.name, "It does not run on every batch.")
        for name, some in widths.items():
            if len(some) > 1:
                self.problems.setdefault(name, "Its width differs between batches. Use pool='mean'.")
        for tap in self._plan.taps:
            if tap.name not in self.problems:
                self.layers[tap.name] = torch.cat(parts.pop(tap.name))
        self.labels = None if any(part is None for part in labels) else np.concatenate(labels)  # type: ignore[arg-type]
        return self

    def _hook(self, stack: ExitStack) -> None:
        modules = named_modules(self._runner.model)
        for name in {tap.module for tap in self._plan.taps} | set(self._plan.padders):
            taps = [tap for tap in self._plan.taps if tap.module == name]
            enter = partial(self._enter, name, [tap for tap in taps if tap.at_input])
            leave = partial(self._exit, name, [tap for tap in taps if not tap.at_input])
            stack.callback(modules[name].register_forward_pre_hook(enter, with_kwargs=True).remove)
            stack.callback(modules[name].register_forward_hook(leave).remove)

    def _step(self, batch: Batch, index: int) -> np.ndarray | None:
        source = self._plan.labels
        self._samples, self._padding = count_samples(batch, self._plan.batch_axis), Padding(batch.data)
        self._calls: Counter[str] = Counter()
        self._found: dict[str, torch.Tensor] = {}
        self._waiting = {tap.name for tap in self._plan.taps}
        self._loss = source.loss if self._with_labels else None
        self._lineage = Lineage(self._runner.model, tensors(batch.data), self._samples) if self._plan.reorders else None
        self._watcher = LossWatcher(self._lineage, self._leave_if_done)
        labels = as_array(source.from_batch(batch.data)) if self._with_labels and source.from_batch else None
        # A step that is left in time reaches neither a loss nor a backward pass, so it needs no watching.
        watch = self._loss is not None or self._plan.reorders or not self._plan.may_leave
        try:
            with suppress(StepEnded), self._watcher if watch else nullcontext():
                self._runner.run(batch.data, index)
        except Exception as error:
            if not self._watcher.targets or is_out_of_memory(error):
                raise
        if self._loss is not None and self._loss < len(self._watcher.targets):
            return as_array(self._watcher.targets[self._loss].values)
        return labels

    def _enter(self, name: str, taps: list[Tap], module: nn.Module, args: Any, kwargs: Any) -> None:
        self._calls[name] += 1
        if name in self._plan.padders:
            self._padding.note(module, args, kwargs, self._plan.padders[name])
        self._read(name, taps, lambda: first_tensor((args, kwargs)))

    def _exit(self, name: str, taps: list[Tap], module: nn.Module, args: Any, output: Any) -> None:
        self._read(name, taps, lambda: first_tensor(output))

    def _read(self, name: str, taps: list[Tap], value: Callable[[], Any]) -> None:
        for tap in taps:
            if tap.number in (None, self._calls[name]):
                self._waiting.discard(tap.name)
                # Caught here, so that one layer's fault costs neither the others nor a sharded forward pass.
                try:
                    rows = pooled(value(), tap, self._plan.pool, self._padding, self._samples)
                    self.widths[tap.name] = rows.shape[1]
                    # Always a copy: an in-place activation may overwrite the original next.
                    rows = (projected(rows, self._seed) if self._plan.projects else rows).to("cpu", copy=True)
                    self._found[tap.name] = self._lineage.in_batch_order(rows) if self._lineage else rows
                except Exception as error:
                    if is_out_of_memory(error) and self._plan.may_leave:
                        raise
                    self.problems.setdefault(tap.name, f"Pooling it failed: {error}")
        self._leave_if_done()

    def _leave_if_done(self) -> None:
        labelled = self._loss is None or self._loss < len(self._watcher.targets)
        if self._plan.may_leave and labelled and not self._waiting:
            raise StepEnded
