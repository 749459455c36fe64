"""The joint distribution that a bottleneck compresses, from a table or from samples."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import entr

from lightning_mi.discrete.counting import row_codes
from lightning_mi.discrete.symbols import check_lengths, to_array, to_table

MOST_CELLS = 1 << 24


@dataclass(frozen=True)
class Joint:
    """p(x, y), with the symbols that share p(y | x) pooled: no optimal encoder tells those apart.

    Attributes:
        table: (m, |Y|) probabilities of the pooled rows, none of them empty.
        rows: (|X|,) each symbol's pooled row, or −1 if it never occurs.
        x_symbols: What the rows of the unpooled table stand for.
        y_symbols: What its columns stand for.
    """

    table: np.ndarray
    rows: np.ndarray
    x_symbols: np.ndarray
    y_symbols: np.ndarray


def read_joint(x: Any, y: Any) -> Joint:
    """From samples x and y, or with y None from x as a table of counts or probabilities."""
    table, x_symbols, y_symbols = _from_table(x) if y is None else _from_samples(x, y)
    table = table / table.max()
    occurs = table.any(axis=1)
    rows = np.full(len(table), -1)
    table = table[occurs]
    rows[occurs] = row_codes((table / table.sum(axis=1, keepdims=True)).round(14))
    return Joint(pool(table / table.sum(), rows[occurs]), rows, x_symbols, y_symbols)


def pool(table: Any, assignment: np.ndarray) -> Any:
    """Sum the rows of a dense or sparse table by cluster."""
    places = np.arange(len(assignment))
    return csr_array((np.ones(len(assignment), table.dtype), (assignment, places))) @ table


def table_information(table: np.ndarray) -> float:
    """The information between the rows and the columns of a table of weights, in bits.

    >>> round(table_information(np.array([[9, 1], [1, 9]])), 6)
    0.531004
    """
    if min(table.shape) == 1:
        return 0.0
    table = table / table.sum()
    nats = entr(table.sum(axis=0)).sum() + entr(table.sum(axis=1)).sum() - entr(table).sum()
    return max(float(nats / np.log(2)), 0.0)


def _from_table(values: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    array = to_array(values, "x")
    rule = "Without y, x must be a joint table of counts or probabilities, a row for each symbol of X"
    if array.ndim != 2 or not array.size:
        raise ValueError(f"{rule}, but its shape is {array.shape}. For samples, pass both x and y.")
    try:
        table = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{rule}, but it is not numeric. For samples, pass both x and y.") from error
    if not (np.isfinite(table) & (table >= 0)).all() or not table.any():
        raise ValueError(f"{rule}: finite, not negative and not all zero.")
    if isinstance(values, pd.DataFrame):
        return table, values.index.to_numpy(), values.columns.to_numpy()
    return table, np.arange(table.shape[0]), np.arange(table.shape[1])


def _from_samples(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, y = to_array(x, "x"), to_array(y, "y")
    check_lengths(x=x, y=y)
    (rows, x_symbols), (columns, y_symbols) = _sorted_codes(x, "x"), _sorted_codes(y, "y")
    shape = len(x_symbols), len(y_symbols)
    if shape[0] * shape[1] > MOST_CELLS:
        raise ValueError(
            f"x has {shape[0]:,} symbols and y has {shape[1]:,}: their table would pass the limit of "
            f"{MOST_CELLS:,} cells. Group the rare symbols first."
        )
    counts = np.bincount(rows * shape[1] + columns, minlength=shape[0] * shape[1])
    return counts.reshape(shape), x_symbols, y_symbols


def _sorted_codes(array: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A code and its symbols, sorted so that the order of the samples cannot change the result."""
    codes = row_codes(to_table(array, name))
    symbols = array[np.unique(codes, return_index=True)[1]]
    keys = symbols.reshape(len(symbols), -1)
    if keys.dtype == object:
        cells = keys.ravel().tolist()
        rank = {cell: place for place, cell in enumerate(sorted(set(cells), key=_sort_key))}
        keys = np.reshape([rank[cell] for cell in cells], keys.shape)
    order = np.lexsort(keys.T[::-1])
    return np.argsort(order)[codes], symbols[order]


def _sort_key(symbol: Any) -> tuple[bool, Any]:
    """Numbers by value, then all else by its text, since symbols of unlike types cannot be compared."""
    return (False, symbol) if isinstance(symbol, Real) else (True, str(symbol))
