"""Finding each sample's label in a step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_mi.activations.batches import Path, follow, tensors, walk
from lightning_mi.activations.tracing.lineage import MODEL
from lightning_mi.activations.tracing.trace import Trace
from lightning_mi.labels import is_one_hot, on_host

Labels = bool | int | str | Callable[[Any], Any] | None

_KEYS = ("labels", "label", "target", "y")


@dataclass(frozen=True)
class LabelSource:
    """Where labels come from: a function of the batch, the target of the step's `loss`-th loss, or nowhere.

    Attributes:
        description: What to tell the user: where they are, or why there are none.
        ignored: A value with which the loss marks samples that have no label.
    """

    description: str
    from_batch: Callable[[Any], Any] | None = None
    loss: int | None = None
    ignored: int | None = None


def find_labels(labels: Labels, trace: Trace, data: Any, samples: int) -> LabelSource:
    """The source that `labels` names; or else the losses' target, a usual key, or a pair's second item."""
    if labels is False:
        return LabelSource("labels=False")
    if labels is not None:
        return _named(labels, data, samples)

    found = tensors(data)
    targets = [
        (number, target)
        for number, target in enumerate(trace.targets)
        if target.origins and MODEL not in target.origins and is_per_sample(target.values, samples)
    ]
    if len({target.origins for _, target in targets}) > 1:
        return LabelSource("the step's losses have different targets")
    if targets:
        number, target = targets[0]
        role = f"the target of {target.function}"
        path, *others = target.origins
        # Read from the batch where possible, so that later passes can stop short of the loss.
        if not others and target.unchanged and is_per_sample(found[path], samples):
            return LabelSource(f"{_spell(path)}, {role}", partial(follow, path=path), ignored=target.ignored)
        return LabelSource(role, loss=number, ignored=target.ignored)

    keyed = {path: item for path, item in walk(data) if path and path[-1] in _KEYS}
    spare = sorted(keyed, key=lambda path: (len(path), _KEYS.index(path[-1])))
    # A second item that the model reads may be a length or a time, not a label.
    if isinstance(data, list | tuple) and len(data) == 2 and (1,) not in trace.model_inputs:
        spare.append((1,))
    for path in spare:
        if is_per_sample(follow(data, path), samples):
            return LabelSource(_spell(path), partial(follow, path=path))
    return LabelSource("neither the loss nor the batch has one clear label a sample")


def as_array(labels: Any) -> np.ndarray:
    """One batch's labels as a copy on the host."""
    return np.atleast_1d(on_host(labels)).copy()


def is_per_sample(labels: Any, samples: int) -> bool:
    """Whether there is one number, one string or one one-hot row for each sample."""
    if isinstance(labels, list | tuple):
        return len(labels) == samples and all(isinstance(label, str | int | float) for label in labels)
    if not isinstance(labels, torch.Tensor | np.ndarray) or tuple(labels.shape[:1]) != (samples,):
        return False
    rows = on_host(labels).reshape(samples, -1)
    return rows.shape[1] == 1 or is_one_hot(rows)


def _named(labels: Any, data: Any, samples: int) -> LabelSource:
    read = labels if callable(labels) else partial(follow, path=(labels,))
    description = "the labels= function" if callable(labels) else _spell((labels,))
    try:
        values = read(data)
    except Exception as error:
        parts = f"keys {list(data)}" if isinstance(data, Mapping) else [_spell(p) for p in tensors(data)]
        raise ValueError(f"Reading the labels as {description} raised {error!r}. The batch has {parts}.") from error
    if not is_per_sample(values, samples):
        raise ValueError(
            f"{description} has shape {tuple(getattr(values, 'shape', ()))} in a batch of {samples}. Give "
            "labels= a key, index or function that yields one class or number a sample, or False."
        )
    return LabelSource(description, read)


def _spell(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)
