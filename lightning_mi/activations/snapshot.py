"""Everything that running a model can change, saved so that it can be put back."""

import io
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from lightning_mi.activations.randomness import GENERATORS
from lightning_mi.activations.reachable import MOST_ITEMS, reachable

# A larger tensor that is neither a parameter nor a buffer is taken for data, and is not copied.
_MOST_STATE_BYTES = 1 << 26


class Snapshot:
    """The state that `model` and `others` reach: attributes, containers, modes, gradients and tensors.

    Everything is restored in place, so references that optimisers and compiled graphs hold stay good. The
    values in the model's tensors are copied to the host. Of those that only `others` reach, which are mostly
    data, the smallest are copied, up to `budget` bytes.

    Attributes:
        generators: The random generators found. Their states are for `RandomStates` to keep.
        nbytes: The size of the copies.
    """

    def __init__(self, model: torch.nn.Module | None, others: Iterable[Any] = (), budget: int = 1 << 20) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, bool, torch.Tensor | None]] = []
        self._values: list[tuple[Any, Any]] = []
        self.generators: list[Any] = []
        registered = set() if model is None else {id(t) for t in (*model.parameters(), *model.buffers())}
        seen: set[int] = set()
        # Held, so that no id in `seen` is reused.
        roots = [model], list(others)
        spare = []
        for group, own in zip(roots, (True, False), strict=True):
            for item in reachable(group, seen):
                if isinstance(item, GENERATORS):
                    self.generators.append(item)
                elif not isinstance(item, torch.Tensor | np.ndarray):
                    self._containers.append((item, _flat(item)))
                elif (values := self._values_of(item)) is not None:
                    if not own:
                        spare.append(values)
                    elif id(item) in registered or values.nbytes <= _MOST_STATE_BYTES:
                        self._values.append((values, _host_copy(values)))
        for values in sorted(spare, key=lambda values: values.nbytes):
            if (budget := budget - values.nbytes) >= 0:
                self._values.append((values, _host_copy(values)))
        self.nbytes = sum(saved.nbytes for _, saved in self._values)

    def hide_iterators(self) -> None:
        """Until `restore`, make the iterators in reach raise: what is taken from one cannot be put back."""
        for container, saved in self._containers:
            if saved and len(saved) <= 2 * MOST_ITEMS and any(map(_is_iterator, set(map(type, saved)))):
                _refill(container, [_Hidden() if _is_iterator(type(item)) else item for item in saved])

    def restore(self) -> None:
        """Put back whatever has changed."""
        for container, saved in self._containers:
            if saved or container:
                now = _flat(container)
                if len(now) != len(saved) or not all(map(operator.is_, now, saved)):
                    _refill(container, saved)
        for tensor, alias, requires_grad, grad in self._tensors:
            if _is_plain(alias) and _place(tensor) != _place(alias):
                tensor.data = alias
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            if tensor.grad is not grad:
                tensor.grad = grad
        for alias, saved in self._values:
            if isinstance(alias, np.ndarray):
                if not np.array_equal(alias, saved):
                    np.copyto(alias, saved)
            elif not _same_bits(alias, saved.to(alias.device)):
                with torch.inference_mode(alias.is_inference()):
                    alias.copy_(saved)

    def _values_of(self, item: Any) -> Any:
        """Note a tensor's place and gradient, and give the part of it or of an array that can be copied."""
        if isinstance(item, np.ndarray):
            return item if item.flags.writeable and not item.dtype.hasobject else None
        if is_lazy(item):
            return None
        # Writing through `.data` leaves the version counter alone, so graphs that are alive stay valid.
        alias = item.data
        if item.is_leaf:
            self._tensors.append((item, alias, item.requires_grad, item.grad))
        local = alias.to_local() if hasattr(alias, "to_local") else alias
        return local if _is_plain(local) else None


class _Hidden(Iterator[Any]):
    def __next__(self) -> Any:
        raise RuntimeError("it reads from an iterator of its own, whose items training would then miss.")


def _is_iterator(kind: type) -> bool:
    return hasattr(kind, "__next__") and not issubclass(kind, io.IOBase | torch.nn.Module)


def _host_copy(values: Any) -> Any:
    return values.copy() if isinstance(values, np.ndarray) else values.to("cpu", copy=True)


def _flat(container: Any) -> list[Any]:
    if isinstance(container, dict):
        base = OrderedDict if isinstance(container, OrderedDict) else dict
        return [*base.keys(container), *base.values(container)]
    return list(container)


def _refill(container: Any, saved: list[Any]) -> None:
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, value in zip(saved[: len(saved) // 2], saved[len(saved) // 2 :], strict=True):
            base.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not special


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike ==, this tells −0.0 from 0.0 and takes NaN for itself."""
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(first.itemsize)
    if first.is_floating_point() and integers:
        first, second = first.view(integers), second.view(integers)
    if first.is_cpu and first.dtype == integers:
        return np.array_equal(first.numpy(), second.numpy())
    return torch.equal(first, second)
