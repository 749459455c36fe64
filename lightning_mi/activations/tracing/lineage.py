"""Following a step's tensors: which parts of the batch each derives from, and in which order its rows stand."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mi.activations.batches import Path

MODEL: Path = ("the model",)
# The order of rows that blend several samples, as after mixup.
MIXED: tuple[int, ...] = (-1,)

_NONE: frozenset[Path] = frozenset()
# These take only a type or a shape from their other arguments.
_FIRST_ONLY = ("to", "type_as", "view_as", "expand_as")


class Lineage:
    """What is known of each living tensor of one step.

    Args:
        model: Its own tensors, as indices, permute units and not samples.
        sources: The batch's tensors.
        samples: The batch's size, which is the length of a permutation of its rows.

    Attributes:
        model_inputs: The parts of the batch that have reached the model's weights.
        reordered: Whether the step has permuted its samples.
    """

    def __init__(self, model: torch.nn.Module, sources: Mapping[Path, Any], samples: int) -> None:
        self.model_inputs: set[Path] = set()
        self.reordered = False
        self._samples = samples
        self._fixed = {id(t) for t in model.buffers()} | {id(v) for m in model.modules() for v in vars(m).values()}
        self._origins, self._versions, self._orders = (WeakIdKeyDictionary() for _ in range(3))
        for path, source in sources.items():
            for tensor in _tensors([source]):
                self._origins[tensor], self._versions[tensor] = frozenset([path]), tensor._version
            if getattr(source, "sorted_indices", None) is not None:
                self._orders[source.data], self.reordered = tuple(source.sorted_indices.tolist()), True

    def origins(self, tensor: torch.Tensor) -> frozenset[Path]:
        """The parts of the batch that a tensor derives from, and `MODEL` if weights took part."""
        return frozenset([MODEL]) if isinstance(tensor, torch.nn.Parameter) else self._origins.get(tensor, _NONE)

    def is_source(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is a part of the batch, as the step received it."""
        return self._versions.get(tensor) == tensor._version

    def order(self, tensor: torch.Tensor) -> tuple[int, ...] | None:
        """The sample in each row, or `MIXED`; None if they stand as in the batch."""
        return self._orders.get(tensor)

    def in_batch_order(self, rows: torch.Tensor) -> torch.Tensor:
        """A tensor with a row a sample, with any sorting by the step undone."""
        order = self.order(rows)
        if order is None or order == MIXED or len(rows) != len(order):
            return rows
        return rows[torch.tensor(order).argsort().to(rows.device)]

    def follow(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """Pass what is known of a torch function's arguments on to its result."""
        if name.startswith("new_") or name.endswith("_like"):
            return
        sources = list(_tensors(args[:1] if name in _FIRST_ONLY else (*args, *kwargs.values())))
        origins = _NONE.union(*map(self.origins, sources))
        if any(isinstance(source, torch.nn.Parameter) for source in sources):
            self.model_inputs |= origins
        order = self._order_after(name, args, sources)
        for output in _tensors([args[0] if name == "__setitem__" else result]):
            self._origins[output], self._orders[output] = origins, order

    def _order_after(self, name: str, args: Sequence[Any], sources: list[torch.Tensor]) -> tuple[int, ...] | None:
        if (index := self._permutation(name, args)) is not None:
            self.reordered, before = True, self.order(args[0])
            after = before if before == MIXED else tuple(before[row] if before else row for row in index)
            return None if after == tuple(range(self._samples)) else after
        # Rows follow the main input: lengths and masks may have been sorted in ways that cannot be seen.
        derived = [source for source in sources if self.origins(source) - {MODEL}]
        if not self.reordered or not derived:
            return None
        leader = max(derived, key=lambda source: (MODEL in self.origins(source), source.numel()))
        for other in sources:
            alike = other.dim() > 1 and (other.shape == leader.shape or name == "__setitem__")
            if alike and self.origins(other) == self.origins(leader) and self.order(other) != self.order(leader):
                return MIXED
        return self.order(leader)

    def _permutation(self, name: str, args: Sequence[Any]) -> list[int] | None:
        """The index, if a call picks all samples in some order."""
        if name == "index_select":
            keys = list(args[2:])
        elif name == "__getitem__":
            keys = [args[1]] if type(args[1]) is not tuple else list(args[1])
            keys = [key for key in keys if not isinstance(key, slice | int | None) and key is not ...]
        else:
            return None
        if len(keys) != 1 or id(keys[0]) in self._fixed or not self.origins(args[0]) - {MODEL}:
            return None
        if getattr(keys[0], "ndim", 1) != 1 or len(keys[0]) != self._samples:
            return None
        index = keys[0].tolist() if hasattr(keys[0], "tolist") else list(keys[0])
        return index if type(index[0]) is int and sorted(index) == list(range(self._samples)) else None


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
