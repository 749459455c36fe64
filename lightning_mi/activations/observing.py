"""A model's activations on a fixed set of batches, with the model left as it was."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from lightning_mi.activations import norms
from lightning_mi.activations.batches import Batch, count_samples
from lightning_mi.activations.plan import Plan, Runner
from lightning_mi.activations.recorder import Recorder
from lightning_mi.activations.sandbox import Sandbox


@dataclass
class Activations:
    """What one observation gives.

    Attributes:
        layers: (n, d) host tensors by layer, in execution order.
        problems: By layer, why it is missing.
        labels: As the batches or the loss gave them, or None.
        second_passes: For the layers that differ when the same inputs pass again, that second pass.
    """

    layers: dict[str, torch.Tensor]
    problems: dict[str, str]
    labels: np.ndarray | None
    second_passes: dict[str, torch.Tensor] = field(default_factory=dict)


def observe(
    runner: Runner,
    plan: Plan,
    batches: Sequence[Batch],
    seed: int,
    *,
    with_labels: bool = False,
    twice: bool = True,
    statistics: norms.Statistics | None = None,
) -> Activations:
    """Pass the batches in eval mode.

    A BatchNorm that is still warming up first takes its statistics from these batches. If the steps draw
    random numbers, and `twice` is set, they are passed again with other ones.

    Args:
        runner: How the model is run.
        plan: What is read.
        batches: The probe.
        seed: Fixes the steps' random numbers.
        with_labels: Whether to read the labels too.
        twice: Whether to look for random layers.
        statistics: BatchNorm statistics to use in place of the model's own.
    """
    model, statistics = runner.model, dict(statistics or {})
    with Sandbox(model, runner.others) as sandbox:

        def begin() -> list[str]:
            sandbox.rewind()
            norms.load_statistics(model, statistics)
            cold = norms.cold_norms(model)
            model.eval()
            return cold

        # One sample has no variance to normalise by.
        several = [batch for batch in batches if count_samples(batch, plan.batch_axis) > 1] or batches
        if cold := begin():
            norms.start_averaging(model, cold)
            Recorder(runner, plan).record(several, sandbox.random, seed)
            statistics |= norms.read_statistics(model, cold)
            begin()
        first = Recorder(runner, plan, with_labels=with_labels).record(batches, sandbox.random, seed)
        found = Activations(first.layers, first.problems, first.labels)
        if twice and first.drew:
            begin()
            again = Recorder(runner, plan).record(batches, sandbox.random, seed, repeat=1).layers
            found.second_passes = {name: t for name, t in again.items() if _differ(first.layers.get(name), t)}
    return found


def _differ(first: torch.Tensor | None, second: torch.Tensor) -> bool:
    """Whether two passes differ by more than a GPU's unordered sums would explain."""
    if first is None or first.shape != second.shape:
        return False
    return bool((first - second).norm() > 1e-4 * (first - first.mean(0)).norm())
