"""Placing names beside points, clear of each other and of the data."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

_LONG, _TOO_LONG, _MOST_LETTERS = 16, 30, 150
_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)
_GAPS = np.array([7.0, 14.0, 24.0, 38.0, 56.0, 80.0, 110.0, 145.0])


def short_names(names: Sequence[str]) -> list[str]:
    """Long names without the dotted path that they all start with, but for its last part.

    >>> short_names(["model.encoder.layers.0", "model.encoder.layers.1"]), short_names(["a.b.0", "a.b.1"])
    (['…layers.0', '…layers.1'], ['a.b.0', 'a.b.1'])
    """
    paths = [name.split(".")[:-1] for name in names if len(name) > _LONG]
    shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))][:-1]
    start = ".".join(shared) + "."
    return [f"…{name.removeprefix(start)}" if shared and name.startswith(start) else name for name in names]


def tick_names(names: Sequence[str], most: int = _TOO_LONG) -> list[str]:
    """Short names for an axis. Those that are still over `most` letters are cut where they stay distinct.

    >>> tick_names(["fc", "a_very_long_name_for_a_block.with_a_tail"])
    ['fc', 'a_very_long_na…ock.with_a_tail']
    """
    short = short_names(names)
    for head in most // 2 - 1, 0, most - 2:
        cut = [n if len(n) <= most else f"{n[:head]}…{n[head + 1 - most :]}" for n in short]
        if len(set(cut)) == len(cut):
            return cut
    return short


def plane_tags(names: Sequence[str]) -> list[str]:
    """What to write beside each layer's point: its short name, or else its number if the names would bury the plane.

    >>> plane_tags(["fc1", "fc2"]), plane_tags(["fc", "a_very_long_name_for_a_block"])
    (['fc1', 'fc2'], ['#1', '#2'])
    """
    ticks = tick_names(names)
    fit = all(len(tick) <= _LONG + 4 for tick in ticks) and sum(map(len, ticks)) <= _MOST_LETTERS
    return ticks if fit else [f"#{number}" for number in range(1, len(names) + 1)]


def place_names(
    names: Sequence[str], anchors: np.ndarray, marks: np.ndarray, room: np.ndarray, font_size: float
) -> np.ndarray:
    """The centre of each name, for a panel of size `room` with `marks` on it. All lengths are in points."""
    centres, halves = np.zeros((len(names), 2)), np.zeros((len(names), 2))
    marks = np.unique(np.round(marks / 3), axis=0) * 3
    directions, gaps = np.tile(_DIRECTIONS, (len(_GAPS), 1)), np.repeat(_GAPS, len(_DIRECTIONS))
    for number, (name, anchor) in enumerate(zip(names, anchors, strict=True)):
        half = np.array([0.29 * font_size * len(name) + 1, 0.6 * font_size])
        to_edge = directions / np.abs(directions).max(1, keepdims=True) * half
        spots = anchor + directions * gaps[:, None] + to_edge
        covered = (np.abs(spots[:, None] - marks) < half + 2).all(2).sum(1)
        clashes = (np.abs(spots[:, None] - centres[:number]) < half + halves[:number]).all(2).sum(1)
        leaders = anchor + (directions * gaps[:, None])[:, None] * np.linspace(0.2, 1, 8)[:, None]
        crossings = (np.abs(leaders[:, :, None] - centres[:number]) < halves[:number]).all(3).any(1).sum(1)
        outside = (np.maximum(half - spots, 0) + np.maximum(spots + half - room, 0)).sum(1)
        best = (gaps + 25 * np.sqrt(covered) + 500 * clashes + 100 * crossings + 30 * outside).argmin()
        centres[number], halves[number] = spots[best], half
        marks = np.concatenate([marks, leaders[best]])
    return centres
