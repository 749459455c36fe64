"""Activations from any framework: which arrays are layers, which are labels, and of which epoch."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_mi.analysis.array_files import SUFFIXES, StoredArray, list_arrays
from lightning_mi.estimators.layer import MAX_SAMPLES
from lightning_mi.history.locating import natural_order
from lightning_mi.history.selecting import Names, select
from lightning_mi.labels import label_codes
from lightning_mi.observation import Moment, Observation
from lightning_mi.quantities import ONLY_TARGET

SPLIT = "data"
_LABEL_NAMES = ("labels", "label", "y", "target", "targets")
_CLOCK_NAMES = ("epoch", "epochs", "step", "steps")
_EPOCH = re.compile(r"[_.\- ]*epoch[_=\- ]?(\d+(?:\.\d+)?)|^(\d+)$", re.IGNORECASE)


class Stored(NamedTuple):
    """An observation on disk, whose tensors are read only when they are measured."""

    moment: Moment
    split: str
    layers: tuple[str, ...]
    load: Callable[[], Observation]


def array_paths(folder: Path) -> list[Path]:
    """The array files in a folder, without the hidden ones that copying leaves."""
    found = [p for p in folder.iterdir() if p.suffix.lower() in SUFFIXES and not p.name.startswith(".")]
    return sorted(found, key=lambda path: natural_order(path.name))


def stored_arrays(paths: Sequence[Path], labels: Any, layers: Names, first_axis: str | None) -> list[Stored]:
    """The measurements in array files, by epoch. Only headers and labels are read.

    `step` numbers the measurements, since the files do not say how many updates lie between them.
    """
    if first_axis not in (None, "samples", "epochs"):
        raise ValueError(f"first_axis must be 'samples' or 'epochs', not {first_axis!r}.")
    label_file = Path(labels) if isinstance(labels, str | os.PathLike) else None
    if label_file and not (label_file.suffix.lower() in SUFFIXES or label_file.is_file()):
        label_file = None
    groups = _by_epoch([path for path in paths if not (label_file and path.resolve() == label_file.resolve())])
    if label_file:
        labels = _labels_in(label_file)
    taken = {epoch: _take_labels(arrays, labels) for epoch, arrays in groups.items()}
    clocks = {epoch: _take_clock(arrays) for epoch, arrays in groups.items()}
    chosen = select("layer", layers, (name for arrays in groups.values() for name in arrays))
    groups = {e: kept for e, g in groups.items() if (kept := {name: g[name] for name in chosen if name in g})}
    if not groups:
        raise ValueError(f"{paths[0]} holds no activations. Save one (samples, units) array a layer.")
    if None in groups and len(groups) > 1:
        stray = next(iter(groups[None].values()))
        raise ValueError(f"{stray} has no epoch, and other files do. Name it like epoch_0, or leave it out.")
    moments: list[tuple[float, dict[str, StoredArray], np.ndarray | None, int | None]] = []
    for epoch, arrays in groups.items():
        y = taken[epoch] if taken[epoch] is not None else taken.get(None)
        if y is None and isinstance(labels, str):
            raise ValueError(f"No file and no array is named {labels!r}. The arrays are: {', '.join(arrays)}.")
        stacked = _is_stacked(arrays, y, first_axis)
        count = _agreeing(arrays, int(stacked), "samples")
        if count > MAX_SAMPLES:
            raise ValueError(f"{count:,} samples are over the limit of {MAX_SAMPLES:,}. Save a random subset.")
        codes = None if y is None else label_codes(y, count)
        if stacked:
            times = _stacked_epochs(arrays, clocks[epoch])
            moments += [(time, arrays, codes, row) for row, time in enumerate(times)]
        else:
            moments.append((epoch or 0.0, arrays, codes, None))
    if len({moment[0] for moment in moments}) < len(moments):
        raise ValueError("Two sets of arrays are of the same epoch. Give each epoch once.")
    moments.sort(key=lambda moment: moment[0])
    return [
        Stored(Moment(epoch, step), SPLIT, tuple(arrays), partial(_load, Moment(epoch, step), arrays, codes, row))
        for step, (epoch, arrays, codes, row) in enumerate(moments)
    ]


def _by_epoch(paths: Sequence[Path]) -> dict[float | None, dict[str, StoredArray]]:
    """Arrays by name, under the epoch that their file holds or is named for."""
    groups: dict[float | None, dict[str, StoredArray]] = {}
    for path in paths:
        arrays, match = list_arrays(path), _EPOCH.search(path.stem)
        epoch = float(match[1] or match[2]) if match else None
        for array in arrays:
            if (array.key or "").lower() == "epoch" and array.shape in ((), (1,)):
                epoch = float(_epochs_in(array)[0])
        group = groups.setdefault(epoch, {})
        for array in arrays:
            name = array.key or _EPOCH.sub("", path.stem).strip("_.- ") or "layer"
            if name in group and array.shape and name.lower() not in _CLOCK_NAMES:
                raise ValueError(
                    f"{group[name].path} and {path} both hold {name!r} for one epoch. Put each file's epoch "
                    "in its name, as in epoch_10.npz, and analyze one run and split at a time."
                )
            if array.shape:
                group[name] = array
    return groups


def _labels_in(path: Path) -> Any:
    arrays = list_arrays(path)
    named = arrays if len(arrays) == 1 else [a for a in arrays if (a.key or "").lower() in _LABEL_NAMES]
    if len(named) != 1:
        raise ValueError(f"{path} must hold one array, or one named 'labels'. It holds {len(arrays)}.")
    return named[0].load()


def _take_labels(arrays: dict[str, StoredArray], labels: Any) -> Any:
    """Remove the labels from among the layers, and return those to use."""
    usual = {name: arrays.pop(name) for name in list(arrays) if name.lower() in _LABEL_NAMES}
    if isinstance(labels, str):
        array = usual.get(labels) or arrays.pop(labels, None)
        return array.load() if array else None
    if labels is None and len(usual) > 1:
        raise ValueError(f"The labels could be {' or '.join(map(repr, usual))}. Name them with the labels option.")
    if labels is None:
        return next(iter(usual.values())).load() if usual else None
    return None if labels is False else labels


def _take_clock(arrays: dict[str, StoredArray]) -> StoredArray | None:
    clocks = {name.lower(): arrays.pop(name) for name in list(arrays) if name.lower() in _CLOCK_NAMES}
    return clocks.get("epochs") or clocks.get("epoch")


def _is_stacked(arrays: Mapping[str, StoredArray], labels: Any, first_axis: str | None) -> bool:
    """Whether the first axis counts epochs. Three axes could also be (samples, positions, units)."""
    shapes, first = [array.shape for array in arrays.values()], next(iter(arrays.values()))
    if first_axis == "epochs" and min(map(len, shapes)) < 2:
        raise ValueError("With epochs on the first axis, every array needs (epochs, samples, units).")
    if first_axis or min(map(len, shapes)) != 3 or len({shape[1] for shape in shapes}) > 1:
        return first_axis == "epochs"
    fits = [labels is not None and np.shape(labels)[:1] == (size,) for size in first.shape[:2]]
    if fits[0] == fits[1]:
        raise ValueError(
            f"{first} has shape {first.shape}, which could be (epochs, samples, units) or "
            "(samples, positions, units). Say which with --first-axis (first_axis= in Python)."
        )
    return fits[1]


def _agreeing(arrays: Mapping[str, StoredArray], axis: int, what: str) -> int:
    first, *others = arrays.values()
    for other in others:
        if other.shape[axis] != first.shape[axis]:
            raise ValueError(
                f"{first} has {first.shape[axis]:,} {what} and {other} has {other.shape[axis]:,}. Choose the "
                "arrays that are activations with the layers option."
            )
    return first.shape[axis]


def _stacked_epochs(arrays: Mapping[str, StoredArray], clock: StoredArray | None) -> list[float]:
    count = _agreeing(arrays, 0, "epochs")
    epochs = np.arange(count, dtype=float) if clock is None else _epochs_in(clock)
    if len(epochs) != count or not count:
        raise ValueError(f"There are {len(epochs)} epochs for activations of {count}. Give one for each.")
    return epochs.tolist()


def _epochs_in(array: StoredArray) -> np.ndarray:
    epochs = np.ravel(np.asarray(array.load()))
    if epochs.dtype.kind not in "iuf" or not (np.isfinite(epochs) & (epochs >= 0)).all():
        raise ValueError(f"{array} must hold epochs: numbers from 0 up.")
    return epochs.astype(float)


def _load(moment: Moment, arrays: Mapping[str, StoredArray], labels: np.ndarray | None, row: int | None) -> Observation:
    layers = {name: array.load(row) for name, array in arrays.items()}
    return Observation(moment, SPLIT, layers, {} if labels is None else {ONLY_TARGET: labels})
