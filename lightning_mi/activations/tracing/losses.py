"""Watching the torch functions of a step for its losses' targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_mi.activations.batches import Path
from lightning_mi.activations.sandbox import StepEnded
from lightning_mi.activations.tracing.lineage import Lineage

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
        values: A copy of the target, in the batch's order.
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
        lineage: Is shown every other function. Without one, targets have no origins.
        on_target: Called after each target is noted.
    """

    def __init__(self, lineage: Lineage | None, on_target: Callable[[], None] | None = None) -> None:
        super().__init__()
        self.targets: list[Target] = []
        self._lineage, self._on_target = lineage, on_target

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _BACKWARD:
            raise StepEnded
        if name in _LOSSES:
            self._note(name, args[1] if len(args) > 1 else kwargs["target"], kwargs.get("ignore_index"))
        result = func(*args, **kwargs)
        if self._lineage is not None and name not in _LOSSES:
            self._lineage.follow(name, args, kwargs, result)
        return result

    def _note(self, function: str, target: torch.Tensor, ignored: int | None) -> None:
        lineage = self._lineage
        values = (lineage.in_batch_order(target) if lineage else target).detach().to("cpu", copy=True)
        origins, unchanged = (lineage.origins(target), lineage.is_source(target)) if lineage else (frozenset(), False)
        self.targets.append(Target(function, values, origins, unchanged, ignored))
        if self._on_target:
            self._on_target()
