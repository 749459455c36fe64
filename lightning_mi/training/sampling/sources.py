"""From the `data=` argument and the Trainer's loaders to the source of each split's probe."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from lightning_mi.activations.sandbox import untouched
from lightning_mi.labels import label_codes
from lightning_mi.training.internals import request_val_loaders
from lightning_mi.training.sampling.probe import is_shuffled, sampled_indices

_BATCH_SIZE = 256


@dataclass
class Source:
    """Where one split's probe comes from.

    Attributes:
        split: Its name.
        loader: What the user's training reads, or what was made of `data=`.
        loop: "train" or "val" if the Trainer itself iterates the loader, which we then must not.
        index: The `dataloader_idx` that hooks and steps get.
        population: The dataset indices to draw from; None for a stream.
        arrays: Whether its batches are our own, made from `data=(inputs, labels)`.
    """

    split: str
    loader: Any
    loop: str | None
    index: int = 0
    population: np.ndarray | None = None
    arrays: bool = False


def by_split(data: Any) -> dict[str, Any] | None:
    """The `data=` argument by split name, checked."""
    if data is None:
        return None
    named = dict(data) if isinstance(data, Mapping) else {data if isinstance(data, str) else "probe": data}
    if not named or not all(isinstance(name, str) and name for name in named):
        raise ValueError(f"data needs one or more split names that are text, not {list(named)}.")
    for value in named.values():
        if _is_pair(value):
            inputs, labels = value
            if len(inputs) < 2:
                raise ValueError(f"data has {len(inputs)} samples. Give at least 2.")
            if labels is not None:
                label_codes(labels, len(inputs))
        elif _is_array(value) or not (
            value in ("train", "val") if isinstance(value, str) else isinstance(value, Dataset | Iterable)
        ):
            shown = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
            raise ValueError(
                f"data must be 'val', 'train', a Dataset, a DataLoader, (inputs, labels), (inputs, None) or a "
                f"dict of these, not {shown}."
            )
    return named


def find_sources(trainer: Trainer, data: dict[str, Any] | None) -> list[list[Source]]:
    """For each split its sources in order of preference. Only the default has more than one."""
    train, vals = _train_source(trainer), _val_sources(trainer)
    if data is None:
        usable = [val for val in vals[:1] if val.population is None or len(val.population) > 1]
        return [usable if usable and usable[0].population is not None else [*usable, train]]
    if not vals and any(isinstance(value, str) and value == "val" for value in data.values()):
        raise ValueError("data='val', but this run has no validation. Pass a validation loader, or data='train'.")
    return [[_named_source(trainer, split, value, train, vals)] for split, value in data.items()]


def _train_source(trainer: Trainer) -> Source:
    loader: Any = trainer.train_dataloader
    population = sampled_indices(loader)
    # Under `overfit_batches` or a limit, an unshuffled loader never gets past its first batches.
    if population is not None and not is_shuffled(loader) and trainer.num_training_batches < len(loader):
        size = loader.batch_sampler.batch_size
        population = population[: int(trainer.num_training_batches) * size * trainer.world_size]
    return Source("train", loader, "train", population=population)


def _val_sources(trainer: Trainer) -> list[Source]:
    loaders = trainer.val_dataloaders
    if loaders is None and trainer.limit_val_batches != 0:
        with untouched(trainer.lightning_module, trainer.datamodule, seed=0):  # type: ignore[attr-defined]
            loaders = request_val_loaders(trainer)
        loaders = getattr(loaders, "iterables", loaders)
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    several = isinstance(loaders, list | tuple) and all(isinstance(one, DataLoader) for one in loaders)
    found = [
        Source("val", loader, "val", index, sampled_indices(loader))
        for index, loader in enumerate(() if loaders is None else loaders if several else [loaders])
    ]
    return [source for source in found if source.population is not None or trainer.enable_validation]


def _named_source(trainer: Trainer, split: str, value: Any, train: Source, vals: list[Source]) -> Source:
    if isinstance(value, str):
        own = train if value == "train" else vals[0]
        return Source(split, own.loader, own.loop, own.index, own.population)
    stream = getattr(value, "dataset", value)
    for own in (*vals, train):
        if value is own.loader or (own.population is None and stream is getattr(own.loader, "dataset", None)):
            return Source(split, own.loader, own.loop, own.index, own.population)

    loader = _pair_dataset(*value) if _is_pair(value) else value
    if isinstance(loader, Dataset):
        like = next((own.loader for own in (*vals, train) if isinstance(own.loader, DataLoader)), None)
        loader = _loader_like(like, loader, own_samples=not _is_pair(value))
    return Source(split, loader, None, population=sampled_indices(loader), arrays=_is_pair(value))


def _loader_like(like: DataLoader | None, dataset: Any, own_samples: bool) -> DataLoader:
    """Batches of the user's size, with their `drop_last`, and with their `collate_fn` for their kind of sample."""
    size = getattr(getattr(like, "batch_sampler", None), "batch_size", None)
    if like is None or size is None:
        return DataLoader(dataset, _BATCH_SIZE)
    drop_last = like.drop_last and (isinstance(dataset, IterableDataset) or len(dataset) >= size)
    return DataLoader(dataset, size, collate_fn=like.collate_fn if own_samples else None, drop_last=drop_last)


def _pair_dataset(inputs: Any, labels: Any) -> TensorDataset:
    if labels is not None and not isinstance(labels, torch.Tensor) and np.asarray(labels).dtype.kind not in "biuf":
        labels = label_codes(labels, len(inputs))
    columns = []
    for values in (inputs,) if labels is None else (inputs, labels):
        if not isinstance(values, torch.Tensor):
            values = torch.tensor(np.asarray(values))
            values = values.float() if values.is_floating_point() else values
        columns.append(values.detach())
    return TensorDataset(*columns)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and _is_array(value[0])


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")
