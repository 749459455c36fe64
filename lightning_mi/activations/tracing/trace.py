"""One real step, written down: which modules ran, on which tensors, and which losses followed."""

import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mi.activations.batches import Path, first_tensor
from lightning_mi.activations.modules import CONVOLUTIONS, batch_axis, is_scripted, is_weight_layer
from lightning_mi.activations.sandbox import StepEnded
from lightning_mi.activations.tracing.lineage import MIXED, MODEL, Lineage
from lightning_mi.activations.tracing.losses import LossWatcher, Target


@dataclass(eq=False)
class Seen:
    """One tensor with one content: an in-place operation makes a new one.

    Attributes:
        shape: (samples,) alone for a packed or nested sequence.
        time: When it was first seen.
        computed: Whether the model's weights took part in it.
        mixed: Whether its rows blend several samples.
        batch_axis: Where the nearest sequence module has its batch, if there has been one.
        channels: The width of the last weight layer before it.
        convolved: Whether that layer was a convolution.
        producer: The innermost call that returned it.
    """

    shape: tuple[int, ...]
    time: int
    computed: bool
    mixed: bool
    batch_axis: int | None
    channels: int | None
    convolved: bool
    producer: "Call | None" = None


@dataclass(eq=False)
class Call:
    """The `number`-th call of a module in the step, counted from 1, and the calls that enclose it."""

    name: str
    module: nn.Module
    number: int
    enclosing: tuple["Call", ...]
    input: Seen | None
    output: Seen | None = None


@dataclass
class Trace:
    """A step's module calls in the order in which they began, and its losses' targets.

    Attributes:
        positions: The position axes' sizes that convolutions (True) and other weight layers (False) met.
    """

    calls: list[Call] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    targets: list[Target] = field(default_factory=list)
    model_inputs: set[Path] = field(default_factory=set)
    reordered: bool = False
    positions: set[tuple[bool, tuple[int, ...]]] = field(default_factory=set)


def trace_step(modules: dict[str, nn.Module], step: Callable[[Any], Any], data: Any, lineage: Lineage) -> Trace:
    """Run `step(data)` to its end or to its first backward pass. No activation is kept."""
    watcher = LossWatcher(lineage)
    tracer = _Tracer(lineage)
    with ExitStack() as stack:
        for name, module in modules.items():
            if not is_scripted(module):
                stack.callback(module.register_forward_pre_hook(partial(tracer.enter, name), with_kwargs=True).remove)
                stack.callback(module.register_forward_hook(tracer.exit).remove)
        try:
            with watcher:
                step(data)
        except StepEnded:
            pass
        except Exception:
            # What follows the loss is bookkeeping, which may well need a logger or an epoch of its own.
            if not watcher.targets:
                raise
    return replace(
        tracer.trace, targets=watcher.targets, model_inputs=lineage.model_inputs, reordered=lineage.reordered
    )


class _Tracer:
    def __init__(self, lineage: Lineage) -> None:
        self.trace = Trace()
        self._lineage, self._clock = lineage, itertools.count()
        self._open: list[Call] = []
        self._seen = WeakIdKeyDictionary()
        self._batch_axis: int | None = None
        self._channels: int | None = None
        self._convolved = False

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if hasattr(module, "batch_first"):
            self._batch_axis = batch_axis(module)
        self.trace.counts[name] += 1
        call = Call(name, module, self.trace.counts[name], tuple(self._open), self._see((args, kwargs)))
        self.trace.calls.append(call)
        self._open.append(call)

    def exit(self, module: nn.Module, args: Any, output: Any) -> None:
        while (call := self._open.pop()).module is not module:
            pass
        tensor = first_tensor(output)
        if isinstance(tensor, torch.Tensor) and not tensor.is_nested and is_weight_layer(module):
            self._convolved = isinstance(module, CONVOLUTIONS)
            self._channels = tensor.shape[1 if self._convolved else -1]
            for shape in (tuple(tensor.shape), call.input.shape if call.input else ()):
                self.trace.positions.add((self._convolved, shape[2:] if self._convolved else shape[1:-1]))
        call.output = self._see(tensor)
        if call.output is not None and call.output.producer is None and call.output is not call.input:
            call.output.producer = call

    def _see(self, value: Any) -> Seen | None:
        item = first_tensor(value)
        if item is None:
            return None
        packed = isinstance(item, PackedSequence)
        tensor = item.data if packed else item
        version, seen = self._seen.get(tensor, (None, None))
        if version != tensor._version:
            shape = (int(item.batch_sizes[0]),) if packed else (item.size(0),) if item.is_nested else item.shape
            computed, mixed = MODEL in self._lineage.origins(tensor), self._lineage.order(tensor) == MIXED
            seen = Seen(
                tuple(shape), next(self._clock), computed, mixed, self._batch_axis, self._channels, self._convolved
            )
            self._seen[tensor] = tensor._version, seen
        return seen
