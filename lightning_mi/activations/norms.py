"""BatchNorm statistics that do not make warm-up look like learning."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

Statistics = dict[str, dict[str, torch.Tensor]]


def read_statistics(model: nn.Module, names: Iterable[str] | None = None) -> Statistics:
    """Host copies of the running statistics of the named BatchNorms, or of all."""
    norms = _norms(model)
    return {
        name: {key: buffer.to("cpu", copy=True) for key, buffer in norms[name].named_buffers(recurse=False)}
        for name in (norms if names is None else names)
    }


def load_statistics(model: nn.Module, statistics: Mapping[str, Mapping[str, torch.Tensor]]) -> None:
    """The inverse of `read_statistics`."""
    for name, buffers in statistics.items():
        for key, value in buffers.items():
            model.get_submodule(name).get_buffer(key).data.copy_(value)


def cold_norms(model: nn.Module) -> list[str]:
    """The training BatchNorms whose initial statistics still make up over 1% of some running variance."""
    return [name for name, norm in _norms(model).items() if norm.training and _is_cold(norm)]


def start_averaging(model: nn.Module, names: Iterable[str]) -> None:
    """Make the named BatchNorms forget their statistics, and average those of the coming batches."""
    norms = _norms(model)
    for name in names:
        norms[name].reset_running_stats()
        norms[name].momentum, norms[name].training = None, True


def _norms(model: nn.Module) -> dict[str, _BatchNorm]:
    found = {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}
    return {name: n for name, n in found.items() if n.running_var is not None and not is_lazy(n.running_var)}


def _is_cold(norm: _BatchNorm) -> bool:
    if (
        not norm.track_running_stats
        or norm.running_var is None
        or norm.num_batches_tracked is None
        or norm.momentum == 0
    ):
        return False
    batches = int(norm.num_batches_tracked)
    if norm.momentum is None:
        return batches < 10
    return (1 - norm.momentum) ** batches > 0.01 * min(float(norm.running_var.min()) + norm.eps, 1.0)
