"""What to read from each step, decided once from a trace."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from lightning_mi.activations.batches import Batch, copy_batch, count_samples, first_tensor, tensors
from lightning_mi.activations.modules import named_modules
from lightning_mi.activations.padding import reveals_padding
from lightning_mi.activations.pooling import Pool
from lightning_mi.activations.runner import Runner
from lightning_mi.activations.sandbox import Sandbox, sharded_modules
from lightning_mi.activations.tracing.labelling import Labels, LabelSource, find_labels
from lightning_mi.activations.tracing.lineage import Lineage
from lightning_mi.activations.tracing.selection import Layers, default_taps, named_taps
from lightning_mi.activations.tracing.taps import Tap, make_tap
from lightning_mi.activations.tracing.trace import Trace, trace_step


@dataclass(frozen=True)
class Plan:
    """The layers and labels to read.

    Attributes:
        taps: The layers, in execution order.
        skipped: Layers that were asked for but have no row for each sample.
        pool: How they are pooled.
        labels: Where the labels come from.
        padders: The modules that reveal padding, and whether each one's input has time first.
        batch_axis: The batch's own sample axis, for when nothing else in it gives its size.
        may_leave: Whether a step can be left once all is in hand.
        reorders: Whether the step sorts its samples, which each pass must then undo.
        projects: Whether very wide layers are projected, to bound memory.
    """

    taps: list[Tap]
    skipped: list[str]
    pool: Pool
    labels: LabelSource
    padders: dict[str, bool]
    batch_axis: int
    may_leave: bool
    reorders: bool
    projects: bool = False


def make_plan(runner: Runner, batches: Iterable[Batch], layers: Layers, pool: Pool, labels: Labels) -> Plan:
    """Trace the first of `batches`. If a layer there is as long as the batch is wide, try the next ones too."""
    with Sandbox(runner.model, runner.others) as sandbox:
        plan = None
        for batch in batches:
            try:
                other = _plan_from(sandbox, runner, batch, layers, pool, labels)
            except Exception:
                # Later batches only settle a doubt, and a model may insist on its usual batch size.
                if plan is None:
                    raise
                continue
            if not any(tap.square for tap in other.taps):
                return other
            plan = plan or other
    if plan is None:
        raise ValueError("There are no samples to measure. Give at least 2.")
    return plan


def _plan_from(sandbox: Sandbox, runner: Runner, batch: Batch, layers: Layers, pool: Pool, labels: Labels) -> Plan:
    sandbox.rewind()
    sandbox.random.seed(0)
    runner.model.eval()
    with runner.running():
        data = runner.prepare(batch)
        before = copy_batch(data)
        lineage = Lineage(runner.model, tensors(data), count_samples(Batch(data, batch.size)))
        trace = trace_step(named_modules(runner.model), lambda data: runner.run(data, 0), data, lineage)
    axis = _batch_axis(trace, before)
    samples = count_samples(Batch(before, batch.size), axis)
    taps = default_taps(trace, samples) if layers is None else named_taps(runner.model, trace, layers, samples)
    usable = [tap for tap in taps if tap.batch_axis is not None or callable(pool)]
    if not usable and any(call.output and call.output.mixed for call in trace.calls):
        raise ValueError("it blends its samples, as mixup does, so no activation belongs to one of them.")
    if not usable:
        raise ValueError(
            f"The step calls no {'module' if layers is None else 'chosen module'} whose output has a row for each "
            f"of the batch's {samples} samples. Pass forward=lambda module, batch: ... to run the model on one "
            "view of each sample, or layers= with a pool= function."
        )
    padders = {
        call.name: call.output is not None and make_tap(trace, call, call.output, samples).batch_axis == 1
        for call in trace.calls
        if reveals_padding(call.module)
    }
    skipped = [tap.name for tap in taps if tap not in usable]
    may_leave = all(tap.number for tap in usable) and not sharded_modules(runner.model)
    return Plan(
        usable, skipped, pool, find_labels(labels, trace, before, samples), padders, axis, may_leave, trace.reordered
    )


def _batch_axis(trace: Trace, data: Any) -> int:
    """1 if the batch's main tensor reaches a time-first sequence module with its first two axes as they were."""
    main = first_tensor(data)
    call = next((call for call in trace.calls if hasattr(call.module, "batch_first")), None)
    if not isinstance(main, torch.Tensor) or main.is_nested or call is None or call.input is None:
        return 0
    return int(not call.module.batch_first and main.dim() > 1 and call.input.shape[:2] == main.shape[:2])
