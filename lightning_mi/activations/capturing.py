"""`capture`: activations of any `nn.Module`, without a Trainer."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset

from lightning_mi.activations.batches import Batch, tensors
from lightning_mi.activations.modules import batch_axis
from lightning_mi.activations.observer import record
from lightning_mi.activations.pooling import Pool, check_pool
from lightning_mi.activations.runner import Runner, call_model
from lightning_mi.activations.sandbox import untouched, waiting_lazy_modules
from lightning_mi.activations.tracing.plan import make_plan
from lightning_mi.activations.tracing.selection import Layers, check_layers


def capture(
    model: nn.Module,
    inputs: Any,
    layers: Layers = None,
    *,
    pool: Pool = None,
    forward: Callable[[Any, Any], Any] | None = None,
    batch_size: int = 256,
    seed: int = 0,
) -> dict[str, torch.Tensor]:
    """A model's activations as {layer: (n, d) tensor on the host}, chosen and pooled as the callback does.

    The model runs in eval mode and is left as it was, and so are the random generators.

    Args:
        model: Any `nn.Module`.
        inputs: A tensor or array, a tuple of positional arguments, or a mapping of keyword arguments. Or a
            Dataset or DataLoader, of whose tuples the model gets the first item.
        layers: Globs over `named_modules()`, or a predicate on (name, module). None picks them.
        pool: "flatten", "mean", "first", "last" or a function of a batch's tensor. None goes by shape.
        forward: `forward(model, batch)`, to run the model some other way.
        batch_size: How many samples pass at once, unless `inputs` is a DataLoader.
        seed: Fixes the noise of layers that are random in eval mode.

    >>> model = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 2))
    >>> {name: tuple(t.shape) for name, t in capture(model, torch.ones(9, 5)).items()}
    {'1': (9, 4), '2': (9, 2)}
    """
    check_pool(pool)
    check_layers(model, layers)
    if waiting_lazy_modules(model):
        raise ValueError("The model has lazy modules without weights. Run one batch through it first.")
    loaded = isinstance(inputs, Dataset | DataLoader)

    def step(model: nn.Module, data: Any) -> Any:
        arguments = isinstance(data, list | tuple) and not isinstance(data, PackedSequence) and not loaded
        return model(*data) if arguments else call_model(model, data)

    smaller: Iterable[Batch] = ()
    if loaded:
        with untouched(inputs, getattr(inputs, "__dict__", None), seed=seed):
            loader = inputs if isinstance(inputs, DataLoader) else DataLoader(inputs, batch_size)
            batches = [Batch(data) for data in loader]
    else:
        if isinstance(inputs, np.ndarray):
            inputs = torch.tensor(inputs, dtype=_input_type(model, inputs))
        batches = _split(model, inputs, batch_size)
        smaller = _split(model, batches[0].data, max((batches[0].size or 0) - 1, 1))[:1] if batches else ()
    runner = Runner(model, forward or step)
    plan = make_plan(runner, itertools.chain(batches[:1], smaller, batches[1:][-1:]), layers, pool, False)
    found = record(runner, plan, batches, seed, {}, twice=False)[0]
    for name, problem in found.problems.items():
        raise ValueError(f"Layer {name!r} cannot be captured. {problem}")
    return found.layers


def _input_type(model: nn.Module, inputs: np.ndarray) -> torch.dtype | None:
    weights = next(model.parameters(), None)
    return weights.dtype if weights is not None and inputs.dtype.kind == "f" else None


def _split(model: nn.Module, inputs: Any, size: int) -> list[Batch]:
    """Batches of `size`, if the samples surely run down the first axis of every tensor; else just one."""
    found = tensors(inputs)
    plain = all(isinstance(item, torch.Tensor) and not item.is_nested for item in found.values())
    counts = {len(item) for item in found.values()} if plain else set()
    if len(counts) != 1 or batch_axis(model) == 1 or any(len(path) > 1 for path in found):
        return [Batch(inputs)]

    def rows(part: slice) -> Any:
        if isinstance(inputs, torch.Tensor):
            return inputs[part]
        if isinstance(inputs, Mapping):
            return {key: value[part] if (key,) in found else value for key, value in inputs.items()}
        return tuple(value[part] if (place,) in found else value for place, value in enumerate(inputs))

    (count,) = counts
    return [Batch(rows(slice(start, start + size)), min(size, count - start)) for start in range(0, count, size)]
