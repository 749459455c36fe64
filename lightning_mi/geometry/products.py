"""Products of a layer with itself, a block at a time, so that no further copy of the layer is made."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

_BLOCK_CELLS = 1 << 21
_CACHED_CELLS = 1 << 16
# Up to this size float64 costs next to nothing.
_SMALL = 256

# Gives some rows and columns of a matrix that is never held whole.
Blocks = Callable[[slice, slice], np.ndarray]


def working_type(shape: tuple[int, ...], device: torch.device | None) -> type:
    """float32 for a large matrix on the host. A GPU takes float64, which neither TF32 nor autocast touches."""
    return np.float32 if device is None and min(shape) > _SMALL else np.float64


def spans(length: int, other: int) -> Iterator[slice]:
    """Slices along one axis of a matrix, given the length of its other axis."""
    step = max(_BLOCK_CELLS // max(other, 1), _SMALL)
    return (slice(start, start + step) for start in range(0, length, step))


def cached_spans(length: int, other: int) -> Iterator[slice]:
    """`spans` that are short enough for a few float64 copies to stay in the processor's cache."""
    step = max(_CACHED_CELLS // max(other, 1), 1)
    return (slice(start, start + step) for start in range(0, length, step))


def gram(blocks: Blocks, shape: tuple[int, ...], device: torch.device | None) -> np.ndarray:
    """XᵀX or XXᵀ, whichever is smaller, and XᵀX for a square X. They have the same eigenvalues above 0."""
    everything, total = slice(None), None
    for span in spans(max(shape), min(shape)):
        block = blocks(span, everything).T if shape[0] >= shape[1] else blocks(everything, span)
        if device is None:
            part = block @ block.T
        else:
            moved = torch.from_numpy(block).to(device)
            part = (moved @ moved.T).cpu().numpy()
        total = part if total is None else np.add(total, part, out=total)
        # The next part needs its memory.
        del part
    assert total is not None
    return total
