"""A model's modules by name and by kind."""

import itertools
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.loss import _Loss

CONVOLUTIONS = _ConvNd
RECURRENT = (nn.RNNBase, nn.RNNCellBase)
ROOT_NAME = "output"


def named_modules(model: nn.Module, *, aliases: bool = False) -> dict[str, nn.Module]:
    """The modules that compute activations, named as without `torch.compile`. The model's own name is "".

    With `aliases`, a module that is registered twice is listed under both names.
    """
    # Importing torchmetrics would load matplotlib, and a model that uses it has imported it already.
    metrics = sys.modules.get("torchmetrics")
    found, scoring = {}, (_Loss, metrics.Metric, metrics.MetricCollection) if metrics else _Loss
    for name, module in model.named_modules(remove_duplicate=not aliases):
        parts = name.split(".")
        if "parametrizations" not in parts and not isinstance(module, scoring):
            # A compiled wrapper comes first, and is overwritten by the module inside it.
            found[".".join(part for part in parts if part != "_orig_mod")] = module
    return found


def device_of(model: nn.Module) -> torch.device | None:
    """Where a model's first tensor is; None if it has none."""
    return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)


def is_scripted(module: nn.Module) -> bool:
    """Whether a module is TorchScript, where hooks are refused or never fire."""
    return isinstance(module, torch.jit.ScriptModule)


def is_weight_layer(module: nn.Module) -> bool:
    """Whether a module is a Linear, convolution or RNN, or anything else with a weight matrix but a table."""
    if isinstance(module, (nn.Linear, CONVOLUTIONS, *RECURRENT, nn.MultiheadAttention)):
        return True
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm) or any(module.children()):
        return False
    return any(parameter.dim() > 1 for parameter in module.parameters())


def batch_axis(module: nn.Module) -> int | None:
    """0 or 1 if a module, or the first one inside it to say so, declares where sequences have their batch."""
    declared: Any = next((m.batch_first for m in module.modules() if hasattr(m, "batch_first")), None)
    return None if declared is None else int(not declared)
