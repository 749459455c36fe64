"""A probe drawn from a map-style loader, without touching the loader."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from lightning_mi.activations.batches import Batch, copy_batch
from lightning_mi.activations.sandbox import untouched
from lightning_mi.training.internals import wrapped_sampler

_EVERYTHING = (torch_data.SequentialSampler, torch_data.RandomSampler)


@dataclass
class Probe:
    """One split's fixed sample.

    Attributes:
        batches: On the host.
        transferred: Whether they have been through the batch transfer hooks already.
        smaller: The first batch less one sample, which tells a batch axis from a time axis as long.
        indices: The samples' places in the dataset, if it has places.
    """

    batches: list[Batch]
    transferred: bool = False
    smaller: Batch | None = None
    indices: list[int] | None = None


def sampled_indices(loader: Any) -> np.ndarray | None:
    """The dataset indices that a loader can yield on any rank; None if only iterating it would tell."""
    if type(loader) is not torch_data.DataLoader or isinstance(loader.dataset, torch_data.IterableDataset):
        return None
    if type(loader.batch_sampler) is not torch_data.BatchSampler:
        return None
    sampler: Any = loader.batch_sampler.sampler
    if isinstance(sampler, torch_data.DistributedSampler):
        if wrapped_sampler(sampler) is not None:
            sampler = wrapped_sampler(sampler)
        elif type(sampler) is torch_data.DistributedSampler:
            return np.arange(len(sampler.dataset))  # type: ignore[arg-type]
    if type(sampler) in _EVERYTHING:
        return np.arange(len(sampler.data_source))
    if type(sampler) is torch_data.WeightedRandomSampler:
        return np.flatnonzero(sampler.weights.numpy())
    indices = sampler.indices if type(sampler) is torch_data.SubsetRandomSampler else sampler
    if isinstance(indices, list | tuple | range | np.ndarray | torch.Tensor):
        indices = np.asarray(indices)
        return indices[np.sort(np.unique(indices, return_index=True)[1])] if indices.dtype.kind in "iu" else None
    return None


def is_shuffled(loader: torch_data.DataLoader) -> bool:
    """Whether the first batches of an epoch differ from those of the last."""
    sampler: Any = loader.batch_sampler.sampler  # type: ignore[union-attr]
    sampler = sampler if wrapped_sampler(sampler) is None else wrapped_sampler(sampler)
    randomly = (torch_data.RandomSampler, torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler)
    return isinstance(sampler, randomly) or getattr(sampler, "shuffle", False)


def draw_probe(
    loader: torch_data.DataLoader, population: np.ndarray, count: int, seed: int, earlier: list[int] | None
) -> Probe:
    """A random `count` of `population`, or the `earlier` indices, in batches like the loader's own."""
    batching: Any = loader.batch_sampler
    size = batching.batch_size
    if earlier and np.isin(earlier, population).all():
        indices = earlier
    else:
        count = min(count, len(population))
        if batching.drop_last:
            count = min(max(count // size, 1), len(population) // size) * size
        indices = np.random.default_rng(seed).choice(population, count, replace=False).tolist()
    groups = [indices[start : start + size] for start in range(0, len(indices), size)]
    if size > 2 and len(groups) > 1 and len(groups[-1]) == 1:
        # A batch of one sample loses its axis in a model that calls `squeeze()`.
        groups[-1].insert(0, groups[-2].pop())
    smaller = [group[:-1] for group in groups[:1] if len(group) > 2]

    # One worker if the user's loader has any: a file opened in this process would be shared by theirs.
    workers = min(loader.num_workers, 1)
    own = torch_data.DataLoader(
        loader.dataset,
        batch_sampler=groups + smaller,
        collate_fn=loader.collate_fn,
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context if workers else None,
    )
    with untouched(loader.dataset, loader.collate_fn, seed=seed):
        loaded = [(copy_batch(data, "cpu"), len(group)) for data, group in zip(own, groups + smaller, strict=True)]
    batches = [Batch(*pair) for pair in loaded[: len(groups)] if pair[0] is not None]
    return Probe(batches, smaller=Batch(*loaded[-1]) if smaller else None, indices=indices)
