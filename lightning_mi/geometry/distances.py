"""Approximate squared distances between all points, a strip at a time, with a bound on their error."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from numba import njit

from lightning_mi.geometry.arithmetic import NARROW, as_columns, squares_from

CACHE_BYTES = 1 << 27
STRIP_CELLS = 1 << 24
_STRIP_ROWS = 256
_SMALL = 512


class Distances:
    """Squared distances times `factor`, a power of two that keeps them inside float32's range.

    An entry v in row i is within `slack[i] + relative * v` of the exact one. The whole matrix is kept if it
    fits in `CACHE_BYTES`, and is computed anew for each pass if not, so memory never grows as n².

    Args:
        points: (n, d), float32 or float64.
        device: Where to compute with torch alone; None for the host, with compiled loops.
        level: 0 is float32 where that is safe, 1 is float64, and 2 is float64 differences.
    """

    def __init__(self, points: np.ndarray, device: torch.device | None, level: int = 0) -> None:
        self.points, self.device, self.level = points, device, level
        count, width = points.shape
        self.by_differences = level == 2 or (device is None and width <= NARROW)
        if level == 2:
            self.device = None

        # A trimmed mean, since one outlier in the centre would blur every product.
        some = np.sort(points[:: max(count // 32, 1)], axis=0)
        self._centre = some[len(some) // 4 : len(some) - len(some) // 4].mean(0, dtype=np.float64)
        norms = _squared_norms(points, self._centre)
        exponent = max(int(np.frexp(norms.max())[1]) // 2, -400)
        self._stretch = 2.0 ** (50 - exponent)
        self.factor = self._stretch**2
        self.norms = norms * self.factor

        single = level == 0 and device is None and count > _SMALL
        if self.by_differences:
            single = single and points.dtype == np.float32 and abs(exponent) < 12
        self.dtype = np.float32 if single else np.float64
        limits = np.finfo(self.dtype)
        rounding = (width + 16) * (float(limits.eps) / 2 + 2.0**-52)
        underflow = width * float(limits.tiny) * max(self.factor if self.by_differences else 0, 1)
        # A product errs by rounding × (|a|² + |b|²), and |b|² ≤ 2|a|² + 2|a − b|².
        self.slack = underflow + (0 if self.by_differences else 3 * rounding) * self.norms
        self.relative = 2.5 * rounding

    @cached_property
    def finer(self) -> "Distances":
        """The same distances at the next level of precision."""
        return Distances(self.points, self.device, 1 if self.dtype == np.float32 else 2)

    def resolving(self, length: float) -> "Distances":
        """The cheapest level whose usual error is negligible beside `length`²."""
        noise = self.slack.max() if self.by_differences else np.finfo(self.dtype).eps * self.norms.max()
        enough = self.level == 2 or noise <= 1e-4 * length**2 * self.factor
        return self if enough else self.finer.resolving(length)

    def upper(self) -> Iterator[tuple[int, torch.Tensor]]:
        """(start, matrix[start:stop, start:]) down the whole matrix. The strips are not to be changed."""
        for start, stop in self._spans(len(self.points)):
            if self._matrix is None:
                yield start, self._block(np.arange(start, stop), start)
            else:
                yield start, self._matrix[start:stop, start:]

    def rows(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """(some of `rows`, matrix[those]) for increasing `rows`. The strips are not to be changed."""
        whole = len(rows) == len(self.points)
        # A few rows are not worth building the matrix for.
        matrix = self._matrix if whole else self.__dict__.get("_matrix")
        for start, stop in self._spans(len(rows)):
            some = rows[start:stop]
            if matrix is None:
                yield some, self._block(some, 0)
            else:
                yield some, matrix[start:stop] if whole else matrix[torch.from_numpy(some)]

    @cached_property
    def centred(self) -> torch.Tensor:
        """The points about their centre, stretched so that their squared norms are `norms`."""
        centred = np.empty(self.points.shape, self.dtype)
        _centre(self.points, self._centre, self._stretch, centred)
        return torch.from_numpy(centred).to(self.device or "cpu")

    @cached_property
    def _columns(self) -> np.ndarray:
        return as_columns(self.points, self.dtype)

    @cached_property
    def _matrix(self) -> torch.Tensor | None:
        count = len(self.points)
        if count * count * np.dtype(self.dtype).itemsize > CACHE_BYTES:
            return None
        if self.by_differences or self.device is not None:
            return self._block(np.arange(count), 0)
        # NumPy asks for huge pages, which makes the first touch of a large array ten times cheaper.
        matrix = torch.from_numpy(np.empty((count, count), self.dtype))
        for start, stop in self._spans(count):
            self._product(np.arange(start, stop), start, matrix[start:stop, start:])
        _mirror(matrix.numpy())
        return matrix

    def _spans(self, total: int) -> Iterator[tuple[int, int]]:
        height = max(STRIP_CELLS // len(self.points), 1)
        if self.device is None:
            height = min(height, _STRIP_ROWS)
        return ((start, min(start + height, total)) for start in range(0, total, height))

    def _block(self, rows: np.ndarray, start: int) -> torch.Tensor:
        shape = len(rows), len(self.points) - start
        if self.device is not None:
            return self._product(rows, start, self.centred.new_empty(shape))
        block = np.empty(shape, self.dtype)
        if not self.by_differences:
            return self._product(rows, start, torch.from_numpy(block))
        _differences(self._columns, rows, start, self.dtype(self.factor), block)
        return torch.from_numpy(block)

    def _product(self, rows: np.ndarray, start: int, out: torch.Tensor) -> torch.Tensor:
        norms = torch.from_numpy(self.norms).to(out)
        index = torch.from_numpy(rows).to(out.device)
        torch.mm(self.centred[index].mul_(-2), self.centred[start:].T, out=out)
        out.add_(norms[index, None]).add_(norms[start:]).clamp_(min=0)
        out.scatter_(1, (index - start)[:, None], 0.0)
        return out


@njit(cache=True, fastmath={"reassoc", "contract"})
def _squared_norms(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    norms = np.empty(len(points))
    for i in range(len(points)):
        total = 0.0
        for unit in range(len(centre)):
            gap = points[i, unit] - centre[unit]
            total += gap * gap
        norms[i] = total
    return norms


@njit(cache=True)
def _centre(points: np.ndarray, centre: np.ndarray, stretch: float, out: np.ndarray) -> None:
    for i in range(len(points)):
        for unit in range(len(centre)):
            out[i, unit] = (points[i, unit] - centre[unit]) * stretch


@njit(cache=True)
def _differences(columns: np.ndarray, rows: np.ndarray, start: int, factor: float, out: np.ndarray) -> None:
    for place in range(len(rows)):
        row = out[place]
        squares_from(columns, rows[place], start, row)
        for j in range(len(row)):
            row[j] *= factor


@njit(cache=True)
def _mirror(matrix: np.ndarray) -> None:
    """Copy the upper triangle to the lower, through a tile: rows of 2ᵏ cells all share a few cache sets."""
    count, side = len(matrix), 64
    tile = np.empty((side, side), matrix.dtype)
    for top in range(0, count, side):
        height = min(side, count - top)
        for left in range(top + side, count, side):
            width = min(side, count - left)
            for i in range(height):
                source = matrix[top + i][left : left + width]
                for j in range(width):
                    tile[j, i] = source[j]
            for j in range(width):
                target = matrix[left + j][top : top + height]
                for i in range(height):
                    target[i] = tile[j, i]
