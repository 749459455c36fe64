"""A pair of axes on a canvas, and the curves in it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from lightning_mi.figures.board.canvas import Canvas
from lightning_mi.figures.style import DASHES, GREY
from lightning_mi.figures.trajectories import MARKERS

_GRID = "#E8E8E8"
_RING_GAP = 9


class Axis(NamedTuple):
    """The values at an axis' ends, and its ticks with their labels."""

    low: float
    high: float
    ticks: Iterable[tuple[float, str]] = ()

    @classmethod
    def plain(cls, low: float, high: float, most: int) -> "Axis":
        """With ticks at round numbers."""
        ticks = MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high)
        return cls(low, high, [(tick, f"{tick + 0:.4g}") for tick in ticks if low <= tick <= high])


class Panel:
    """Draws its frame and ticks at once. `box` is (left, bottom, right, top) on the canvas."""

    def __init__(self, canvas: Canvas, box: tuple[float, float, float, float], x: Axis, y: Axis) -> None:
        self._canvas, self._box, self._x, self._y = canvas, box, x, y
        left, bottom, right, top = box
        for value, label in x.ticks:
            place = self.at(value, 0)[0, 0]
            canvas.line([(place, bottom), (place, top)], _GRID)
            if label:
                canvas.text(label, (place, bottom - 7), GREY, align=0.5)
        for value, label in y.ticks:
            place = self.at(0, value)[0, 1]
            canvas.line([(left, place), (right, place)], _GRID)
            canvas.text(label, (left - 3, place), GREY, align=1)
        canvas.line([(left, top), (left, bottom), (right, bottom)], GREY, 0.8)

    def at(self, x: float | np.ndarray, y: float | np.ndarray) -> np.ndarray:
        """Values as (n, 2) points on the canvas."""
        low, high = np.array([self._x[:2], self._y[:2]]).T
        corner, opposite = np.reshape(self._box, (2, 2))
        return corner + (np.column_stack([x, y]) - low) / (high - low) * (opposite - corner)

    def curve(self, points: np.ndarray, saturated: np.ndarray, colour: str, kind: int = 0) -> None:
        """A firm line through the points that can be believed, and a faint one with rings elsewhere."""
        dashes, known = DASHES[kind % len(DASHES)], np.isfinite(points).all(1)
        sound = np.pad(known & ~saturated, 1)
        self._canvas.line(np.where(sound[1:-1, None], points, np.nan), colour, 1.5, dashes)
        self._canvas.marks(points[sound[1:-1] & ~sound[:-2] & ~sound[2:]], shape_of(kind), 2.5, colour)
        if (known & saturated).any():
            self._canvas.line(points, colour, 0.8, dashes, alpha=0.45)
            self._canvas.marks(apart(points[known & saturated], _RING_GAP), shape_of(kind), 4.5, colour, hollow=True)

    def dot(self, point: np.ndarray, saturated: bool, colour: str, kind: int) -> None:
        """A large mark for the present value, hollow if that is saturated."""
        self._canvas.marks([point], shape_of(kind), 8.5, "white")
        self._canvas.marks([point], shape_of(kind), 6.5, colour, hollow=saturated)

    def ceilings(self, ceilings: dict[float, str], *, upright: bool = False) -> None:
        """The most that a series can read on each split, as far as the axis reaches. The highest is named."""
        left, bottom, right, top = self._box
        reached = sorted(value for value in ceilings if value <= (self._x if upright else self._y).high)
        for value in reached:
            x, y = self.at(value, value)[0]
            self._canvas.line([(x, bottom), (x, top)] if upright else [(left, y), (right, y)], GREY, 0.7, DASHES[3])
            if value == reached[-1]:
                self._canvas.text(
                    ceilings[value], (x + 7, bottom + 4) if upright else (left + 4, y + 6), GREY, up=upright
                )


def shape_of(kind: int) -> str:
    """The marker of a figure's first, second or later split."""
    return MARKERS[kind % len(MARKERS)]


def apart(points: np.ndarray, gap: float) -> np.ndarray:
    """One of the points in each square of a grid, so that marks do not merge into a solid line."""
    return points[np.unique(np.floor(points / gap) @ [1, 1000], return_index=True)[1]]
