"""Sums over a table's rows that survive sorting and a spreadsheet's rounding, and no other change."""

from typing import NamedTuple

import numpy as np

from lightning_mi.history.table import Rows


class Fingerprint(NamedTuple):
    """How many rows there are, which they are, and what they hold. Appending rows adds to each part."""

    rows: int = 0
    keys: int = 0
    values: float = 0.0

    def adding(self, rows: Rows) -> "Fingerprint":
        """The fingerprint with more rows."""
        codes = _scramble(_scramble(rows.steps.astype(np.uint64)) + rows.places.astype(np.uint64)) >> 32
        # Random signs let rounding errors cancel, and no weight is so small as to hide a row.
        weights = np.where(codes % 2, 1.0, -1.0) * (0.5 + codes / 2**33)
        # arcsinh makes the error of a large number relative. A loss may be infinite.
        contents = np.arcsinh(rows.values).clip(-800, 800) + 0.7 * np.arcsinh(rows.epochs) + 3.0 * rows.flags
        keys = (self.keys + int(codes.sum())) % 2**48
        return Fingerprint(self.rows + len(codes), keys, self.values + float((weights * contents).sum()))

    def holds_values_of(self, other: "Fingerprint") -> bool:
        """Whether the values differ by no more than rounding to four decimals would explain."""
        return abs(self.values - other.values) <= 1e-4 * (1 + np.sqrt(self.rows))


def _scramble(codes: np.ndarray) -> np.ndarray:
    for _ in range(2):
        codes = (codes + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        codes ^= codes >> np.uint64(29)
    return codes
