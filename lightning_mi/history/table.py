"""A growing table of series over training."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_mi.history.reading import Value

Key = tuple[Any, ...]
_NUMERIC = {"epoch": float, "step": "int64", "clusters": "int64", "value": float, "saturated": bool}


class Table:
    """One value per series and moment, where a moment is an (epoch, step) and a series has a key.

    Moments are dense rows with NaN for a missing value, which keeps a checkpoint at nine bytes a value.
    """

    def __init__(self, *key_columns: str, flagged: bool = False) -> None:
        self.key_columns = key_columns
        self.columns = ["epoch", "step", *key_columns, "value", *(["saturated"] if flagged else [])]
        self.moments: list[tuple[float, int]] = []
        self._series: dict[Key, int] = {}
        self._values: list[np.ndarray] = []
        self._flags: list[np.ndarray] = []

    def add(self, epoch: float, step: int, entries: Mapping[Key, Value]) -> None:
        """Append a moment."""
        places = [self._series.setdefault(key, len(self._series)) for key in entries]
        values, flags = np.full(len(self._series), np.nan), np.zeros(len(self._series), bool)
        values[places] = [entry.value for entry in entries.values()]
        flags[places] = [entry.saturated for entry in entries.values()]
        self.moments.append((float(epoch), int(step)))
        self._values.append(values)
        self._flags.append(flags)

    def rows(self, start: int = 0) -> Iterator[tuple[Any, ...]]:
        """The values from moment `start` on, a tuple of `columns` each."""
        keys = list(self._series)
        for moment, values, flags in zip(
            self.moments[start:], self._values[start:], self._flags[start:], strict=True
        ):
            for place in np.flatnonzero(~np.isnan(values)).tolist():
                yield (*moment, *keys[place], values.item(place), flags.item(place))[: len(self.columns)]

    def frame(self) -> pd.DataFrame:
        """All rows."""
        frame = pd.DataFrame(self.rows(), columns=self.columns)
        return frame.astype({column: _NUMERIC.get(column, str) for column in self.columns})

    def state(self) -> dict[str, Any]:
        """Built-in types and tensors that `restore` takes."""
        shape = len(self.moments), len(self._series)
        values, flags = np.full(shape, np.nan), np.zeros(shape, bool)
        for row, (some_values, some_flags) in enumerate(zip(self._values, self._flags, strict=True)):
            values[row, : len(some_values)], flags[row, : len(some_flags)] = some_values, some_flags
        return {
            "moments": torch.tensor(self.moments, dtype=torch.float64, device="cpu"),
            "series": [list(key) for key in self._series],
            "values": torch.from_numpy(values),
            "saturated": torch.from_numpy(flags),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Replace the content with that of a `state`."""
        self.moments = [(epoch, int(step)) for epoch, step in state["moments"].tolist()]
        self._series = {tuple(key): place for place, key in enumerate(state["series"])}
        self._values = list(state["values"].cpu().numpy())
        self._flags = list(state["saturated"].cpu().numpy())
