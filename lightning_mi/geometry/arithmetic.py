"""Squared distances from differences, which unlike products lose nothing to cancellation."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numba import njit

# Up to this many units, vectorised differences beat a matrix product on a CPU.
NARROW = 32


@contextmanager
def strict_arithmetic() -> Iterator[None]:
    """Make float32 on the CPU mean float32, whatever the caller's settings.

    Autocast, and oneDNN under `set_float32_matmul_precision`, would multiply in bfloat16. A GPU needs no
    such guard, because products there are float64, which neither TF32 nor autocast touches.
    """
    enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.backends.mkldnn.enabled = enabled


@njit(cache=True)
def exact_square(points: np.ndarray, first: int, second: int) -> float:
    """The squared distance that decides: float64, summed in unit order, bit for bit as SciPy's `pdist`."""
    total = 0.0
    for unit in range(points.shape[1]):
        gap = np.float64(points[first, unit]) - np.float64(points[second, unit])
        total += gap * gap
    return total


@njit(cache=True)
def exact_squares(points: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """`exact_square` of many pairs."""
    squares = np.empty(len(firsts))
    for pair in range(len(firsts)):
        squares[pair] = exact_square(points, firsts[pair], seconds[pair])
    return squares


def as_columns(points: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """(n, d) points as the (d', n) array that `squares_from` takes, with zero units up to a multiple of 4."""
    columns: np.ndarray = np.zeros((-(-points.shape[1] // 4) * 4, len(points)), dtype)
    columns[: points.shape[1]] = points.T
    return columns


@njit(cache=True)
def squares_from(columns: np.ndarray, point: int, start: int, out: np.ndarray) -> None:
    """Fill `out` with the squared distances from one point to the points from `start` on.

    The loop is vectorised across points, so each sum keeps unit order and float64 equals `exact_square`.
    """
    stop = start + len(out)
    out[:] = 0
    for unit in range(0, len(columns), 4):
        a, b = columns[unit][start:stop], columns[unit + 1][start:stop]
        c, d = columns[unit + 2][start:stop], columns[unit + 3][start:stop]
        p, q = columns[unit, point], columns[unit + 1, point]
        r, s = columns[unit + 2, point], columns[unit + 3, point]
        for j in range(len(out)):
            w, x, y, z = a[j] - p, b[j] - q, c[j] - r, d[j] - s
            out[j] = out[j] + w * w + x * x + y * y + z * z
