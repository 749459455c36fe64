"""Reducing a batch of activations to one vector a sample."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from lightning_mi.activations.batches import copy_batch
from lightning_mi.activations.padding import Padding, mask_of, unpack
from lightning_mi.activations.taps import Tap

Pool = str | Callable[[torch.Tensor], torch.Tensor] | None

_NAMES = ("flatten", "mean", "first", "last")
# By the number of spatial axes: the function, and the most cells along each axis.
_GRIDS: dict[int, tuple[Callable[..., torch.Tensor], int]] = {
    1: (functional.adaptive_avg_pool1d, 4),
    2: (functional.adaptive_avg_pool2d, 4),
    3: (functional.adaptive_avg_pool3d, 2),
}


def check_pool(pool: Pool) -> None:
    """Refuse an unknown pooling."""
    if not (pool is None or callable(pool) or pool in _NAMES):
        raise ValueError(f"pool must be one of {_NAMES}, a callable or None, not {pool!r}.")


def pooled(value: Any, tap: Tap, pool: Pool, padding: Padding, samples: int) -> torch.Tensor:
    """A (samples, d) float copy of `value` on the host.

    By default a conv map is averaged down to at most 4×4, and a sequence is the mean of its real positions.
    """
    real = None
    if isinstance(value, torch.Tensor) and not value.is_nested:
        tensor = value if callable(pool) else value.movedim(tap.batch_axis or 0, 0)
    else:
        tensor, lengths = unpack(value)
        real = mask_of(lengths, tensor.shape[1])
    if callable(pool):
        tensor = torch.as_tensor(pool(copy_batch(tensor)))
    if tensor.shape[:1] != (samples,):
        raise ValueError(
            f"Its shape {tuple(tensor.shape)} does not have a row for each of {samples} samples. "
            "Give pool= a function that makes one."
        )
    tensor = torch.view_as_real(tensor).flatten(-2) if tensor.is_complex() else tensor
    tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
    if tensor.dim() > 2 and pool != "flatten" and not callable(pool):
        units_first = tensor if tap.channels_first and real is None else tensor.movedim(-1, 1)
        if real is None and tensor.dim() == 3:
            real = padding.real(samples, units_first.shape[2])
        is_map = real is None and (tap.channels_first or tensor.dim() > 3)
        tensor = _grid(units_first) if pool is None and is_map else _along(units_first, real, pool)
    # Always a copy: an in-place activation may overwrite the original next.
    return tensor.detach().reshape(samples, -1).to("cpu", copy=True)


def _grid(maps: torch.Tensor) -> torch.Tensor:
    maps = maps.flatten(4) if maps.dim() > 5 else maps
    average, most = _GRIDS[maps.dim() - 2]
    return average(maps, [min(side, most) for side in maps.shape[2:]])


def _along(sequences: torch.Tensor, real: torch.Tensor | None, pool: str | None) -> torch.Tensor:
    """(samples, units, positions…) to (samples, units), by the mean or an end of the real positions."""
    sequences = sequences.flatten(2)
    real = sequences.new_ones(sequences.shape[::2], dtype=torch.bool) if real is None else real
    real = real.to(sequences.device)[:, None]
    if pool in ("first", "last"):
        rank = real.cumsum(2)
        real = real & (rank == (1 if pool == "first" else rank[..., -1:]))
    return sequences.where(real, 0).sum(2) / real.sum(2).clamp(min=1)
