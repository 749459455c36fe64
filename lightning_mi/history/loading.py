"""Reading a History's files."""

import io
import json
from collections.abc import Mapping
from typing import Any

import pandas as pd

from lightning_mi import files
from lightning_mi.history.reading import Value
from lightning_mi.history.saving import FOLDER_NAME, FORMAT_VERSION
from lightning_mi.history.table import Table


def check_version(found: int, source: str) -> None:
    """Refuse what a later release wrote."""
    if found > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format {found}, and this lightning_mi reads up to {FORMAT_VERSION}. Upgrade it."
        )


def load_folder(folder: files.Folder, tables: Mapping[str, Table]) -> dict[str, Any]:
    """Fill empty `tables` from a folder, and return its meta data."""
    if files.read(folder, "meta.json") is None:
        folder = f"{folder}/{FOLDER_NAME}"
    meta = json.loads(files.read(folder, "meta.json") or b"")
    check_version(meta["format_version"], str(folder))
    counts = meta.pop("rows")
    for name, table in tables.items():
        frame = pd.read_csv(
            io.BytesIO(files.read(folder, f"{name}.csv") or b""),
            nrows=counts[name],
            dtype=dict.fromkeys(["split", "layer", "estimator", "quantity"], str),
            keep_default_na=False,
            float_precision="round_trip",
        )
        keys = len(table.key_columns)
        for (epoch, step), rows in frame.groupby(["epoch", "step"], sort=False):
            entries = {row[2 : 2 + keys]: Value(*row[2 + keys :]) for row in rows.itertuples(False, None)}
            table.add(epoch, step, entries)
    return meta
