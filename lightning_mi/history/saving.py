"""Writing a History's files, at a cost that does not grow with its length."""

import csv
import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_mi import files
from lightning_mi.history.table import Table

FORMAT_VERSION = 1
FOLDER_NAME = "information_plane"


class FolderWriter:
    """Keeps a folder current with one growing History.

    New rows are appended, and then `meta.json`, which counts the rows, is replaced in one step. A reader
    takes as many rows as it counts, so a kill between or inside the two leaves a whole, earlier History.
    """

    def __init__(self, folder: files.Folder) -> None:
        self.folder = folder
        self._written: dict[str, tuple[int, int]] = {}

    def write(self, meta: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
        """Add what is new. After a failure, the next call writes the files afresh."""
        before, self._written = self._written, {}
        written = {}
        for name, table in tables.items():
            moments, count = before.get(name, (0, 0))
            rows = list(table.rows(moments))
            if name in before:
                files.append(self.folder, f"{name}.csv", _encode(rows))
            else:
                files.write(self.folder, f"{name}.csv", _encode([table.columns, *rows]))
            written[name] = len(table.moments), count + len(rows)
        counts = {name: count for name, (_, count) in written.items()}
        files.write(self.folder, "meta.json", json.dumps({**meta, "rows": counts}).encode())
        self._written = written


def _encode(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
