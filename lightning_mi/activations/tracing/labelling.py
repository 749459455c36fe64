"""Finding each sample's label in a step."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_mi.activations.batches import Path, follow, spell, tensors, walk
from lightning_mi.activations.functions import Site
from lightning_mi.activations.tracing.lineage import MODEL
from lightning_mi.activations.tracing.trace import Trace
from lightning_mi.labels import is_distribution, likeliest, on_host

Labels = bool | int | str | Callable[[Any], Any] | None

_KEYS = ("labels", "label", "target", "y")


@dataclass(frozen=True)
class LabelSource:
    """Where labels come from.

    Attributes:
        description: What to tell the user: where they are, or why there are none.
        from_batch: Reads them from a batch.
        origins: The parts of the batch that they derive from, where that is known.
        loss: The call of one of torch's losses whose target they are.
        ignored: A value with which that loss marks samples that have no label.
        asks_step: Whether only running the step tells the labels, or which of them its loss takes.
    """

    description: str
    from_batch: Callable[[Any], Any] | None = None
    origins: frozenset[Path] = frozenset()
    loss: Site | None = None
    ignored: int | None = None
    asks_step: bool = False


def find_labels(labels: Labels, trace: Trace, data: Any, samples: int, taken: Container[Path] = ()) -> LabelSource:
    """The source that `labels` names, or else the one that the step or the batch points to.

    Args:
        labels: The user's `labels=`.
        trace: The step.
        data: Its batch.
        samples: The batch's size.
        taken: Parts of the batch that are known to be something else, such as lengths.
    """
    if labels is False:
        return LabelSource("labels=False")
    found = _of_losses(trace, data, samples) or _of_batch(trace, data, samples, taken)
    if labels is None:
        return found
    named = _named(labels, data, samples)
    if named.from_batch and found.from_batch and named.from_batch(data) is found.from_batch(data):
        # They are the loss's own, so what it leaves out has no label.
        return replace(found, description=named.description, loss=None if found.asks_step else found.loss)
    return named


def as_array(labels: Any) -> np.ndarray:
    """One batch's labels as a copy on the host, with the likeliest class for a row of probabilities."""
    values = np.atleast_1d(on_host(labels))
    rows = values.reshape(len(values), -1)
    return rows[:, 0].copy() if rows.shape[1] == 1 else likeliest(rows) if is_distribution(rows) else rows.copy()


def is_per_sample(labels: Any, samples: int) -> bool:
    """Whether there is one number, one string or one row of class probabilities for each sample."""
    if isinstance(labels, list | tuple):
        return len(labels) == samples and all(isinstance(label, str | int | float | None) for label in labels)
    if isinstance(labels, torch.Tensor) and (labels.is_nested or labels.layout != torch.strided):
        return False
    if not isinstance(labels, torch.Tensor | np.ndarray) or tuple(labels.shape[:1]) != (samples,):
        return False
    if sum(side > 1 for side in labels.shape[1:]) > 1:
        return False
    rows = on_host(labels).reshape(samples, -1)
    return rows.shape[1] == 1 or is_distribution(rows)


def _of_losses(trace: Trace, data: Any, samples: int) -> LabelSource | None:
    """The target of torch's losses, if it derives from the batch and has, or picks from, one label a sample."""
    sources = []
    for loss in trace.losses:
        if loss.target is None or not loss.origins or MODEL in loss.origins:
            continue
        paths = [path for path in loss.origins if is_per_sample(follow(data, path), samples)]
        # The others are the mask that picked them.
        paths = [path for path in paths if follow(data, path).dtype != torch.bool] or paths
        read = partial(follow, path=paths[0]) if len(paths) == 1 else None
        is_whole = is_per_sample(loss.target, samples)
        is_part = loss.target.dim() > 0 and len(loss.target) < samples
        if is_whole or (is_part and read):
            is_same = is_whole and read and np.array_equal(as_array(read(data)), as_array(loss.target))
            role = f"the target of {loss.site.function}"
            where = f"{spell(paths[0])}, {role}" if is_same or not is_whole else role
            asks = not (is_same and loss.takes_all)
            origins = frozenset(paths) if read else loss.origins
            sources.append(LabelSource(where, read, origins, loss.site, loss.ignored, asks))
    if len({source.origins for source in sources}) > 1:
        return LabelSource("the step's losses have different targets")
    return sources[0] if sources else None


def _of_batch(trace: Trace, data: Any, samples: int, taken: Container[Path]) -> LabelSource:
    """A usual key; or of the parts that the model does not read, one that meets its output or looks like classes."""
    parts = {path: item for path, item in walk(data) if path and is_per_sample(item, samples)}
    last = trace.last_weights()
    met = {path for seen, origins, _ in trace.meetings if last and seen.time >= last.time for path in origins}
    keyed = sorted((path for path in parts if path[-1] in _KEYS), key=lambda path: (len(path), _KEYS.index(path[-1])))
    # A part that the model reads may be a length or a time.
    spare = [path for path in parts if path not in trace.model_inputs and path not in taken]
    spare = [path for path in spare if not any(str(key).startswith("_") for key in path)]
    pair = [(1,)] if isinstance(data, list | tuple) and len(data) == 2 and (1,) in spare else []
    shapes = {seen.shape[:2] for seen, _, _ in trace.meetings if last and seen.time >= last.time}
    others = [follow(data, path) for path in met - trace.model_inputs - set(parts)]
    if any(isinstance(item, torch.Tensor) and not item.is_nested and item.shape[:2] in shapes for item in others):
        # The loss has a target of another shape, so what is left are its lengths, weights and the like.
        spare = []
    classes = [path for path in spare if _is_discrete(parts[path])]
    # File names and indices never repeat, but neither need the classes of one batch.
    repeating = [path for path in classes if 1 < len(set(as_array(parts[path]).tolist())) < samples]
    numbers = [
        path for path in classes if as_array(parts[path]).dtype.kind in "iub" and np.ptp(as_array(parts[path]) * 1)
    ]
    in_loss = [path for path in spare if path in met]
    for paths in keyed[:1], pair, [path for path in in_loss if path in classes], in_loss, repeating, numbers:
        if len(paths) == 1:
            return LabelSource(
                spell(paths[0]), partial(follow, path=paths[0]), frozenset(paths), asks_step=paths[0] in met
            )
    if len(repeating or classes) > 1:
        return LabelSource(f"it could be {' or '.join(map(spell, repeating or classes))}")
    return LabelSource("neither the loss nor the batch has one clear label a sample")


def _is_discrete(labels: Any) -> bool:
    values = as_array(labels)
    return values.dtype.kind != "f" or bool((np.nan_to_num(values) % 1 == 0).all())


def _named(labels: Any, data: Any, samples: int) -> LabelSource:
    read = labels if callable(labels) else partial(follow, path=(labels,))
    description = "the labels= function" if callable(labels) else spell((labels,))
    try:
        values = read(data)
    except Exception as error:
        parts = f"keys {list(data)}" if isinstance(data, Mapping) else [spell(p) for p in tensors(data)]
        raise ValueError(f"Reading the labels as {description} raised {error!r}. The batch has {parts}.") from error
    if not is_per_sample(values, samples):
        raise ValueError(
            f"{description} has shape {tuple(getattr(values, 'shape', ()))} in a batch of {samples}. Give "
            "labels= a key, index or function that yields one class or number a sample, or False."
        )
    return LabelSource(description, read, frozenset(path for path, item in tensors(data).items() if item is values))
