"""A table's rows from CSV text, as we wrote it or as a spreadsheet saved it again."""

import csv
import io
import math
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from lightning_mi.history.escaping import unescape
from lightning_mi.history.table import Key, Rows, Table

Line = tuple[int, list[str]]
Row = tuple[float, int, int, float, bool]
_TITLE_LINES = 50
# A spreadsheet writes booleans in its own language.
_TRUE = ("true", "1", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar")
_FALSE = ("false", "0", "no", "falsch", "faux", "falso", "onwaar")
_FLAGS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)


def data_lines(text: str, columns: Sequence[str], source: str) -> Iterator[Line]:
    """Each row below the header that is not empty: its line number, and its cells for `columns`."""
    stream = io.StringIO(text, newline="")
    skipped, separator, places = _find_header(stream, columns, source)
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
    width = max(places) + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                cells += [""] * (width - len(cells))
                yield skipped + reader.line_num, [cells[place] for place in places]
    except csv.Error as error:
        raise ValueError(f"{source}, line {skipped + reader.line_num}: {error}. Check its quotes.") from error


def _find_header(stream: io.StringIO, columns: Sequence[str], source: str) -> tuple[int, str, list[int]]:
    missing = list(columns)
    for number, line in enumerate(islice(stream, _TITLE_LINES), 1):
        for separator in ",;\t|":
            names = [cell.strip().strip('"').strip().lower() for cell in line.split(separator)]
            missing = min(missing, [column for column in columns if column not in names], key=len)
            if not missing:
                if twice := [column for column in columns if names.count(column) > 1]:
                    raise ValueError(f"{source} has two columns named {twice[0]!r}. Rename the added one.")
                return number, separator, [names.index(column) for column in columns]
    if len(missing) < len(columns) - 1:
        raise ValueError(f"{source} lacks the column {', '.join(missing)}. It needs {', '.join(columns)}.")
    raise ValueError(
        f"{source} has no header with {', '.join(columns)}: it is empty, from another program, or not "
        "UTF-8 text. From a spreadsheet, save it as CSV UTF-8."
    )


class RowParser:
    """Turns cells into numbers, and names into their place among the series that were written."""

    def __init__(self, table: Table, series: Sequence[Key], source: str) -> None:
        self._columns, self._source = table.key_columns, source
        self._exact = {tuple(map(str, key)): place for place, key in enumerate(series)}
        self._seen: dict[tuple[str, ...], int] = {}

    def parse(self, line: Line) -> Row:
        """A row's epoch, step, place, value and flag."""
        number, (epoch, step, *cells) = line
        names, (value, *flag) = tuple(cells[: len(self._columns)]), cells[len(self._columns) :]
        try:
            moment = _number("epoch", epoch), _whole("step", step)
            if names not in self._seen:
                self._seen[names] = self._place(names)
            return *moment, self._seen[names], _number("value", value), bool(flag) and _flag(flag[0])
        except ValueError as error:
            raise ValueError(
                f"{self._source}, line {number}: {error}. The file was cut off or changed there; restore it."
            ) from None

    def _place(self, cells: tuple[str, ...]) -> int:
        names = tuple(map(unescape, cells))
        if names in self._exact:
            return self._exact[names]
        loose = [_loosely(unescape(cell.strip())) for cell in cells]
        alike = [place for key, place in self._exact.items() if list(map(_loosely, key)) == loose]
        if len(alike) != 1:
            described = ", ".join(f"{a} {b!r}" for a, b in zip(self._columns, names, strict=True))
            hint = " (save it as CSV UTF-8)" if "\ufffd" in described else ""
            raise ValueError(f"this run has no {described}{hint}")
        return alike[0]


def as_arrays(rows: Iterator[Row]) -> Rows:
    """Parsed rows as columns."""
    kinds = np.dtype(list(zip(Rows._fields, (float, np.int64, np.int64, float, bool), strict=True)))
    table = np.fromiter(rows, kinds)
    return Rows(*(table[field] for field in Rows._fields))


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().lower()


def _number(column: str, cell: str) -> float:
    # A comma is taken as the decimal mark. Where it was not one, the fingerprint refuses the file.
    try:
        number = float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"{column} is {cell!r}, not a plain number")
    return number


def _whole(column: str, cell: str) -> int:
    number = _number(column, cell)
    if not number.is_integer() or abs(number) > 2**62:
        raise ValueError(f"{column} is {cell!r}, not a whole number without separators")
    return int(number)


def _flag(cell: str) -> bool:
    if (flag := _FLAGS.get(cell.strip().lower())) is None:
        raise ValueError(f"saturated is {cell!r}, not TRUE or FALSE")
    return flag
