"""Reducing a batch of activations to one vector a sample."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lightning_mi.activations.batches import copy_batch
from lightning_mi.activations.padding import Padding, mask_of, unpack
from lightning_mi.activations.tracing.taps import Tap

Pool = str | Callable[[torch.Tensor], torch.Tensor] | None

_NAMES = ("flatten", "mean", "first", "last")
# By the number of spatial axes, the most cells along each.
_GRIDS = {1: 4, 2: 4, 3: 2}
# A layer with more units than this is projected to this many.
WIDEST = 4096
# Large activations are widened and masked this many elements at a time.
_PIECE = 1 << 23


def check_pool(pool: Pool) -> None:
    """Refuse an unknown pooling."""
    if not (pool is None or callable(pool) or pool in _NAMES):
        raise ValueError(f"pool must be one of {_NAMES}, a callable or None, not {pool!r}.")


def pooled(value: Any, tap: Tap, pool: Pool, padding: Padding, samples: int) -> torch.Tensor:
    """`value` as (samples, d) floats on its own device, which may share its memory.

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
    wide = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    if tensor.dim() <= 2 or pool == "flatten" or callable(pool):
        return tensor.detach().to(wide).reshape(samples, -1)
    units_first = tensor if tap.channels_first and real is None else tensor.movedim(-1, 1)
    if real is None and tensor.dim() == 3:
        real = padding.real(samples, units_first.shape[2])
    is_map = pool is None and real is None and (tap.channels_first or tensor.dim() > 3)
    height, pieces = max(_PIECE // max(tensor[0].numel(), 1), 1), []
    for rows in (slice(start, start + height) for start in range(0, samples, height)):
        piece = units_first[rows].detach().to(wide)
        pieces.append(_grid(piece) if is_map else _along(piece, None if real is None else real[rows], pool))
    return torch.cat(pieces).reshape(samples, -1)


def projected(rows: torch.Tensor, seed: int) -> torch.Tensor:
    """(n, d) rows in at most `WIDEST` units, each the sum of some of the d with random signs (a count sketch).

    Squared distances are kept on average, and one typically changes by √(2 / 4,096), about 2%.
    """
    if rows.shape[1] <= WIDEST:
        return rows
    order, signs = (torch.from_numpy(part).to(rows.device) for part in _sketch(rows.shape[1], seed))
    return (rows.index_select(1, order) * signs).unflatten(1, (-1, WIDEST)).sum(1)


@lru_cache(16)
def _sketch(width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The units in a random order, filled up to a multiple of `WIDEST`, and their signs, which are 0 for the fill."""
    random, fill = np.random.default_rng([seed, width]), (0, -width % WIDEST)
    return np.pad(random.permutation(width), fill), np.pad(random.choice(np.array([-1, 1], np.float32), width), fill)


def _grid(maps: torch.Tensor) -> torch.Tensor:
    """Adaptive average pooling, an axis at a time. MPS has torch's own only for sizes that divide, and not in 3-D."""
    maps = maps.flatten(4) if maps.dim() > 5 else maps
    for axis, side in enumerate(maps.shape[2:], start=2):
        if side > (cells := _GRIDS[maps.dim() - 2]):
            bounds = [(cell * side // cells, -(-(cell + 1) * side // cells)) for cell in range(cells)]
            maps = torch.stack([maps.narrow(axis, start, stop - start).mean(axis) for start, stop in bounds], axis)
    return maps


def _along(sequences: torch.Tensor, real: torch.Tensor | None, pool: Pool) -> torch.Tensor:
    """(samples, units, positions…) to (samples, units), by the mean or an end of the real positions."""
    sequences = sequences.flatten(2)
    real = sequences.new_ones(sequences.shape[::2], dtype=torch.bool) if real is None else real
    real = real.to(sequences.device)[:, None]
    if pool in ("first", "last"):
        rank = real.cumsum(2)
        real = real & (rank == (1 if pool == "first" else rank[..., -1:]))
    return sequences.where(real, 0).sum(2) / real.sum(2).clamp(min=1)
