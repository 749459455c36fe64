"""What the user is told about a measurement."""

import math

from lightning.pytorch import Trainer
from tqdm import tqdm

from lightning_mi.training.measuring.measurement import Measurement
from lightning_mi.training.measuring.split import Split
from lightning_mi.training.messages import Messages
from lightning_mi.training.settings import Settings

_AVERAGERS = {"WeightAveraging", "StochasticWeightAveraging"}


def introduce(messages: Messages, trainer: Trainer, settings: Settings, split: Split, first: Measurement) -> None:
    """The layers and labels that were found, and the disk that snapshots will take."""
    if split.plan is None or first.activations is None:
        return
    found = first.activations
    widths = ", ".join(f"{name} ({t.shape[1]})" for name, t in found.layers.items())
    lines = [f"measuring {first.num_samples:,} samples of split {first.name!r}", f"layers (units): {widths}"]
    if split.runner.way == "forward":
        lines.append(f"run as module(batch[0]), since its step cannot be replayed. {split.refusals}")
    if _AVERAGERS & {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}:  # type: ignore[attr-defined]
        lines.append("the curves show the weights that are being trained, not their average")
    if split.plan.skipped:
        lines.append(f"left out, with no row for each sample: {', '.join(split.plan.skipped)}")
    if split.labels is not None:
        lines.append(f"labels: {split.label_note}")
    else:
        fix = "" if settings.labels is False else " Name them with labels=, a key, index or function of the batch."
        lines.append(f"labels: none ({split.label_note}), so only I(X;T) is measured.{fix}")
    if settings.snapshots:
        size = sum(t.nbytes for t in (*found.layers.values(), *found.second_passes.values()))
        count = _planned(trainer, settings)
        total = f", about {_bytes(size * count)} of disk for {count:,} measurements" if count else " of disk"
        lines.append(f"snapshots: {_bytes(size)} a measurement{total}")
    messages.note("\n  ".join(lines), ("introduction", split.name))


def comment(messages: Messages, split: Split, measurement: Measurement, step: int) -> None:
    """Each fault, random layer and saturated estimator, the first time it is seen."""
    for failure in measurement.failures:
        text = f"Measuring split {split.name!r} failed at step {step}, and training goes on. {failure!r}"
        messages.warn(text, (split.name, type(failure)))
    saturated: dict[str, dict[str, None]] = {}
    for layer, reading in measurement.readings.items():
        for problem in reading.problems:
            # An estimator that raises is named once, not once a layer.
            by_estimator = problem.startswith("Estimator")
            key = problem.partition(" raised ")[0] if by_estimator else ("layer", layer)
            messages.warn(f"Layer {layer!r} lacks values at step {step}, and training goes on. {problem}", key)
        if reading.random:
            messages.note(
                f"layer {layer!r} is random in eval mode. The kernel's I(X;T) there comes from two passes; "
                "counting estimates read its noise as information, and are marked as saturated."
            )
        for (estimator, quantity), value in reading.values.items():
            if value.saturated and not reading.random and (quantity == "i_xt" or estimator == "decoder"):
                saturated.setdefault(estimator, {})[layer] = None
    for estimator, layers in saturated.items():
        messages.note(
            f"{estimator} is saturated on {len(layers)} of {len(measurement.order)} layers at step {step}: there it "
            "shows its own limit, not the layer. The history and the figures mark every such value.",
            ("saturated", estimator),
        )


def _bytes(count: int) -> str:
    return tqdm.format_sizeof(count, "B")


def _planned(trainer: Trainer, settings: Settings) -> int | None:
    """About how many measurements the schedule makes, if the run's length is known."""
    schedule, steps = settings.schedule, trainer.num_training_batches / trainer.accumulate_grad_batches
    epochs = trainer.max_epochs if trainer.max_epochs is not None and trainer.max_epochs >= 0 else math.inf
    total = min(epochs * steps, trainer.max_steps if trainer.max_steps >= 0 else math.inf)
    epochs = min(epochs, total / steps) if math.isfinite(steps) else epochs
    if not math.isfinite(total if schedule.every_n_steps else epochs):
        return None
    count = 1 + sum(schedule.after_epoch(epoch) for epoch in range(1, int(min(epochs, 1e5)) + 1))
    if schedule.every_n_steps:
        return count + int(total // schedule.every_n_steps)
    doublings = int(math.log2(max(min(steps, total, 2**20), 1)))
    return count + doublings * schedule.is_default
