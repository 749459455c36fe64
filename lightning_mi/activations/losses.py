"""Watching the torch functions of a step: its losses, and where their targets come from."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mi.activations.batches import Path
from lightning_mi.activations.sandbox import Leave

MODEL: Path = ("the model",)
_NONE: frozenset[Path] = frozenset()

_LOSSES = {
    *("cross_entropy", "nll_loss", "multi_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss"),
}
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@dataclass
class Target:
    """The target of one loss.

    Attributes:
        function: The loss's name.
        values: A copy of the target.
        origins: The parts of the batch that it derives from.
        unchanged: Whether it is one of those parts as the step received it.
        ignored: The loss's `ignore_index`.
    """

    function: str
    values: torch.Tensor
    origins: frozenset[Path]
    unchanged: bool
    ignored: int | None


class LossWatcher(TorchFunctionMode):
    """Notes each loss's target, and leaves the step at its first backward pass.

    Args:
        sources: The batch's tensors, if what derives from each is to be followed.
        on_target: Called after each target is noted.

    Attributes:
        model_inputs: The parts of the batch that have reached the model's weights.
    """

    def __init__(self, sources: Mapping[Path, Any] | None = None, on_target: Callable[[], None] | None = None) -> None:
        super().__init__()
        self.targets: list[Target] = []
        self.model_inputs: set[Path] = set()
        self._on_target = on_target
        self._origins = WeakIdKeyDictionary()
        self._versions = WeakIdKeyDictionary()
        for path, tensor in (sources or {}).items():
            for part in _tensors([tensor]):
                self._origins[part], self._versions[part] = frozenset([path]), part._version

    def origins(self, tensor: torch.Tensor) -> frozenset[Path]:
        """The parts of the batch that a tensor derives from, and `MODEL` if weights took part."""
        return frozenset([MODEL]) if isinstance(tensor, torch.nn.Parameter) else self._origins.get(tensor, _NONE)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _BACKWARD:
            raise Leave
        if name in _LOSSES:
            target = args[1] if len(args) > 1 else kwargs["target"]
            values = target.detach().to("cpu", copy=True)
            unchanged = self._versions.get(target) == target._version
            self.targets.append(Target(name, values, self.origins(target), unchanged, kwargs.get("ignore_index")))
            if self._on_target:
                self._on_target()
        result = func(*args, **kwargs)
        if self._origins and name not in _LOSSES and not name.startswith("new_") and not name.endswith("_like"):
            # These take only a type or a shape from their other arguments.
            inputs = args[:1] if name in ("to", "type_as", "view_as", "expand_as") else (*args, *kwargs.values())
            sources = list(_tensors(inputs))
            origins = _NONE.union(*map(self.origins, sources))
            if any(isinstance(source, torch.nn.Parameter) for source in sources):
                self.model_inputs |= origins
            for output in _tensors([args[0] if name == "__setitem__" else result]):
                self._origins[output] = origins
        return result


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
