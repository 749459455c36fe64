"""Which positions of a padded sequence are real."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lightning_mi.activations.batches import first_tensor

_MASK_ARGUMENTS = ("attention_mask", "src_key_padding_mask", "tgt_key_padding_mask")


def reveals_padding(module: nn.Module) -> bool:
    """Whether a module's arguments can say where the padding is."""
    if isinstance(module, nn.Embedding):
        return module.padding_idx is not None
    return isinstance(module, nn.RNNBase | nn.MultiheadAttention) or _mask_argument(type(module).forward) is not None


def unpack(value: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A packed or nested sequence as (samples, positions, …), and its lengths."""
    if isinstance(value, PackedSequence):
        return pad_packed_sequence(value, batch_first=True)
    parts = value.unbind()
    return nn.utils.rnn.pad_sequence(list(parts), batch_first=True), torch.tensor([len(p) for p in parts])


def mask_of(lengths: torch.Tensor, positions: int) -> torch.Tensor:
    """(samples, positions), true where a position is real."""
    return torch.arange(positions, device=lengths.device) < lengths[:, None]


class Padding:
    """What one step has revealed so far. A mask that was passed outranks lengths, and those `padding_idx`."""

    def __init__(self, data: Any) -> None:
        given = data if isinstance(data, Mapping) else {}
        mask, lengths = given.get("attention_mask"), given.get("lengths")
        self._passed = mask != 0 if isinstance(mask, torch.Tensor) else None
        self._lengths = lengths if isinstance(lengths, torch.Tensor) and lengths.dim() == 1 else None
        labels = given.get("labels")
        self._labelled = labels != -100 if isinstance(labels, torch.Tensor) else None
        self._embedded: list[torch.Tensor] = []

    def note(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any], time_first: bool) -> None:
        """Look at the arguments of a module that `reveals_padding`."""
        main = first_tensor((args, kwargs))
        if isinstance(module, nn.Embedding):
            real = main != module.padding_idx
            self._embedded.append(real.transpose(0, -1) if time_first else real)
        elif isinstance(main, PackedSequence):
            indices = main._replace(data=main.data.new_zeros(len(main.data)))
            self._lengths = pad_packed_sequence(indices)[1]
        elif isinstance(module, nn.MultiheadAttention):
            # In cross-attention the mask is about the other sequence.
            mask = kwargs.get("key_padding_mask")
            if mask is not None and kwargs.get("key", args[1] if len(args) > 1 else None) is main:
                self._passed = mask == 0
        elif argument := _mask_argument(type(module).forward):
            name, place = argument
            mask = kwargs.get(name, args[place] if place < len(args) else None)
            if isinstance(mask, torch.Tensor) and mask.dim() == 2:
                self._passed = mask != 0 if name == "attention_mask" else mask == 0
            elif name == "tgt_key_padding_mask":
                self._passed = None
            elif kwargs.get("encoder_hidden_states") is not None and "input_ids" in kwargs:
                # A Hugging Face decoder begins on a sequence of its own.
                self._passed = self._labelled

    def real(self, samples: int, positions: int) -> torch.Tensor | None:
        """(samples, positions), true where a position is real; None if nothing of that shape is known."""
        fits = self._lengths is not None and int(self._lengths.max()) <= positions
        by_length = mask_of(self._lengths, positions) if fits else None  # type: ignore[arg-type]
        masks = (self._passed, by_length, *reversed(self._embedded))
        return next((mask for mask in masks if mask is not None and mask.shape == (samples, positions)), None)


@cache
def _mask_argument(forward: Callable[..., Any]) -> tuple[str, int] | None:
    names = list(inspect.signature(forward).parameters)[1:]
    return next(((name, names.index(name)) for name in _MASK_ARGUMENTS if name in names), None)
