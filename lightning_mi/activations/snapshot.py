"""Everything that running a model can change, saved so that it can be put back."""

import operator
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from lightning_mi.activations.randomness import GENERATORS
from lightning_mi.activations.reachable import reachable

# A larger tensor that is neither a parameter nor a buffer is taken for data, and is not copied.
_MOST_STATE_BYTES = 1 << 26


class Snapshot:
    """The state that `model` and `others` reach: attributes, containers, modes, gradients and tensors.

    Everything is restored in place, so references that optimisers and compiled graphs hold stay good. The
    values in the model's tensors are copied to the host. Those that only `others` reach are not copied.

    Attributes:
        generators: The random generators found. Their states are for `RandomStates` to keep.
        nbytes: The size of the copies.
    """

    def __init__(self, model: torch.nn.Module | None, others: Iterable[Any] = ()) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, bool, torch.Tensor | None]] = []
        self._values: list[tuple[Any, Any]] = []
        self.generators: list[Any] = []
        registered = set() if model is None else {id(t) for t in (*model.parameters(), *model.buffers())}
        seen: set[int] = set()
        # Held, so that no id in `seen` is reused.
        roots = [model], list(others)
        for group, copied in zip(roots, (True, False), strict=True):
            for item in reachable(group, seen):
                if isinstance(item, GENERATORS):
                    self.generators.append(item)
                elif isinstance(item, torch.Tensor):
                    self._keep_tensor(item, copied, id(item) in registered)
                elif not isinstance(item, np.ndarray):
                    self._containers.append((item, _flat(item)))
                elif copied and item.flags.writeable and item.nbytes <= _MOST_STATE_BYTES:
                    self._values.append((item, item.copy()))
        self.nbytes = sum(saved.nbytes for _, saved in self._values)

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
                np.copyto(alias, saved)
            elif not _same_bits(alias, saved.to(alias.device)):
                with torch.inference_mode(alias.is_inference()):
                    alias.copy_(saved)

    def _keep_tensor(self, tensor: torch.Tensor, copied: bool, registered: bool) -> None:
        if is_lazy(tensor):
            return
        # Writing through `.data` leaves the version counter alone, so graphs that are alive stay valid.
        alias = tensor.data
        if tensor.is_leaf:
            self._tensors.append((tensor, alias, tensor.requires_grad, tensor.grad))
        local = alias.to_local() if hasattr(alias, "to_local") else alias
        if copied and _is_plain(local) and (registered or local.nbytes <= _MOST_STATE_BYTES):
            self._values.append((local, local.to("cpu", copy=True)))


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
