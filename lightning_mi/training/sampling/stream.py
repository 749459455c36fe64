"""A probe sampled from batches as they pass, for loaders that cannot be read twice."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from lightning_mi import files
from lightning_mi.activations.batches import Batch, copy_batch, count_samples, walk

# A stream of unknown length is sampled over this many times the probe's size.
_SPAN = 32


class Reservoir:
    """A uniform sample of a stream's batches, just enough for `count` samples.

    Each batch gets a random key, and those with the least keys are kept, so ranks can pool their samples.

    Attributes:
        offered: How many batches have passed.
        span: After how many batches to stop waiting for the stream's end.
    """

    def __init__(self, count: int, seed: int, rank: int = 0) -> None:
        self._count, self._keys = count, np.random.default_rng([seed, rank])
        self.kept: list[tuple[float, int, Any]] = []
        self.offered, self.span = 0, _SPAN

    def offer(self, data: Any) -> None:
        """Look at a batch, and copy it if it is kept."""
        self.offered += 1
        key, size = self._keys.random(), count_samples(Batch(data))
        if self.offered == 1:
            self.span = _SPAN * -(-self._count // max(size, 1))
        if sum(size for _, size, _ in self.kept) < self._count or key < self.kept[-1][0]:
            self.kept = self._least([*self.kept, (key, size, copy_batch(data, "cpu"))])

    def batches(self, pooled: Iterable[list[tuple[float, int, Any]]]) -> list[Batch]:
        """The sample of all that was offered to the reservoirs whose `kept` are `pooled`."""
        entries = self._least([entry for kept in pooled for entry in kept])
        # A last batch of one sample loses its axis in a model that calls `squeeze()`.
        return [Batch(data) for _, _, data in [entry for entry in entries if entry[1] > 1] or entries]

    def _least(self, entries: list[tuple[float, int, Any]]) -> list[tuple[float, int, Any]]:
        entries.sort(key=lambda entry: entry[0])
        totals = np.cumsum([size for _, size, _ in entries])
        return entries[: np.searchsorted(totals, self._count) + 1]


def save_batches(folder: str, name: str, batches: list[Batch]) -> None:
    """Store a stream's probe, which no index could bring back."""
    content = io.BytesIO()
    torch.save([batch.data for batch in batches], content)
    files.write(folder, name, content.getvalue())


def load_batches(folder: str, name: str, example: Any) -> list[Batch]:
    """Read a stored probe. Beyond tensors and built-in types, only the classes in `example` are accepted."""
    content = files.read(folder, name)
    if content is None:
        raise FileNotFoundError(f"{folder}/{name} is gone.")
    allowed: set[Any] = set()
    for _, item in walk(example):
        allowed.add(type(item))
        if isinstance(item, np.ndarray | np.generic):
            allowed |= {np.dtype, type(item.dtype), item.__reduce__()[0]}
    with torch.serialization.safe_globals([kind for kind in allowed if kind.__module__ != "builtins"]):
        return [Batch(data) for data in torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)]
