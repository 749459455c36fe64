"""Reading chosen rows through a copy of the user's loader, while the loader and its dataset stay as they are."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_mi.activations.batches import Batch, keep_on_host, size_in_bytes
from lightning_mi.activations.sandbox.saved_state import DATASET_ENTRIES, SavedState

T = TypeVar("T")

# Elsewhere a new process would run the user's script again.
_CAN_FORK = sys.platform == "linux"
# How much is read at a time before the dataset's state is put back.
_CHUNK_BYTES = 1 << 25
# These packages' wrappers only move batches to a device and keep ranks in step.
_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric")


def map_style(loader: Any) -> DataLoader | None:
    """The loader over a map-style dataset that `loader` is, or that it wraps; None for a stream."""
    inner = _wrapped(loader)
    found = loader if inner is None else vars(loader)[inner]
    return found if isinstance(found, DataLoader) and not isinstance(found.dataset, IterableDataset) else None


def without_trace(work: Callable[[SavedState], T], *objects: Any, seed: int) -> T:
    """The result of `work`, after which `objects` are as they were.

    It runs here if their state can be put back, and otherwise in a forked process, whose changes end with it.
    """

    def here(state: SavedState) -> T:
        state.hide_iterators()
        with state.watching():
            return work(state)

    def forked(state: SavedState) -> T:
        child = DataLoader(
            _Call(lambda: work(state)), None, num_workers=1, collate_fn=_same, multiprocessing_context="fork"
        )
        return next(iter(child))

    state, first_error = SavedState(objects, DATASET_ENTRIES), None
    for way in [here] if not _CAN_FORK else [here, forked] if state.complete else [forked, here]:
        try:
            state.random.seed(seed)
            return way(state)
        except Exception as error:
            first_error = first_error or error
        finally:
            state.restore()
            state.random.restore()
    raise first_error  # type: ignore[misc]


def read_groups(loader: Any, groups: Sequence[Any], seed: int) -> Iterator[Batch]:
    """A batch for each group of dataset keys, on the host, with random augmentations that depend on `seed` alone."""
    inner = map_style(loader)
    assert inner is not None
    if inner.num_workers:
        # A file that the dataset opened in this process would be shared by the user's workers.
        state = SavedState([inner.dataset, inner.collate_fn], DATASET_ENTRIES)
        try:
            state.random.seed(seed)
            batches = _batches(loader, groups, 1)
            first = list(itertools.islice(batches, 1))
        finally:
            state.restore()
            state.random.restore()
        yield from itertools.chain(first, batches)
        return

    def chunk(state: SavedState) -> list[Batch]:
        state.random.seed(seed, start)
        return list(_batches(loader, groups[start : start + count], 0))

    start, count = 0, 1
    while start < len(groups):
        some = without_trace(chunk, loader, inner.dataset, inner.collate_fn, seed=seed)
        largest = max((size_in_bytes(batch.data) for batch in some), default=0)
        start, count = start + count, max(_CHUNK_BYTES // max(largest, 1), 1)
        while some:
            yield some.pop(0)


def fresh(loader: Any) -> Any:
    """A loader whose iteration does not disturb the persistent workers of `loader`."""
    return _copied(loader, persistent_workers=False, _iterator=None) if isinstance(loader, DataLoader) else loader


class _Served(list[Any]):
    """A sampler that knows whether it has been asked."""

    asked = False

    def __iter__(self) -> Iterator[Any]:
        self.asked = True
        return super().__iter__()


class _Call(torch.utils.data.Dataset):
    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> Any:
        return self._work()


def _batches(loader: Any, groups: Sequence[Any], workers: int) -> Iterator[Batch]:
    """Through the loader's own class, since that may change the batches, unless it pays no heed to a sampler."""
    inner: Any = map_style(loader)
    served, batched = _Served(groups), inner.batch_sampler is not None
    options: dict[str, Any] = {
        "batch_sampler" if batched else "sampler": served,
        "num_workers": workers,
        "prefetch_factor": 1 if workers else None,
        "generator": torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu"))),
    }
    own = _copied(inner, persistent_workers=False, _iterator=None, pin_memory=False, timeout=0, **options)
    if (name := _wrapped(loader)) and type(loader).__module__.partition(".")[0] not in _FRAMEWORKS:
        own = _copied(loader, **{name: own})
    loaded: Iterable[Any] = ()
    if not _has_live_iterator(own):
        rest = iter(own)
        loaded = itertools.chain(list(itertools.islice(rest, 1)), rest)
    if not served.asked:
        context = inner.multiprocessing_context if workers else None
        options |= {"collate_fn": inner.collate_fn, "worker_init_fn": inner.worker_init_fn}
        loaded = DataLoader(inner.dataset, 1 if batched else None, multiprocessing_context=context, **options)
    sizes = itertools.chain(map(len, groups) if batched else (), itertools.repeat(None))
    return (keep_on_host(data, size) for data, size in zip(loaded, sizes, strict=False) if data is not None)


def _wrapped(loader: Any) -> str | None:
    """The attribute that holds the one DataLoader inside a wrapper."""
    names = [name for name, value in getattr(loader, "__dict__", {}).items() if isinstance(value, DataLoader)]
    is_wrapper = not issubclass(type(loader), DataLoader) or type(loader).__module__.startswith(_FRAMEWORKS)
    return names[0] if len(names) == 1 and is_wrapper and not _has_live_iterator(loader) else None


def _has_live_iterator(loader: Any) -> bool:
    return any(isinstance(value, Iterator) for name, value in vars(loader).items() if name != "_iterator")


def _copied(loader: Any, /, **attributes: Any) -> Any:
    # A DataLoader refuses to have its sampler set, and a subclass may take other arguments.
    own = copy.copy(loader)
    vars(own).update(attributes)
    return own


def _same(value: T) -> T:
    return value
