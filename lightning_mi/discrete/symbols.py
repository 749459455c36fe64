"""From whatever a user holds (lists, NumPy, pandas, torch) to checked integer codes."""

from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from numbers import Complex, Integral, Real
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from scipy.sparse import issparse

from lightning_mi.discrete.counting import row_codes

_BLOCK_CELLS = 1 << 18
_EXACT_IN_FLOAT = 2**53


def to_array(values: Any, name: str) -> np.ndarray:
    """`values` as an array with samples on the first axis, in a dtype that keeps unequal values unequal.

    >>> to_array([1, "1"], "x").tolist()
    [1, '1']
    """
    if issparse(values):
        raise TypeError(f"{name} is sparse, which is not supported. Pass {name}.toarray().")
    if isinstance(values, Mapping | Set):
        raise TypeError(
            f"{name} is a {type(values).__name__}, but a sequence with one entry a sample is needed. "
            "To expand counts into samples, use numpy.repeat(symbols, counts)."
        )
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        array = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    elif isinstance(values, pd.DataFrame):
        array = _from_frame(values)
    elif isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        array = _from_frame(pd.DataFrame({name: values}))[:, 0]
    elif isinstance(values, np.ma.MaskedArray):
        _refuse_missing(np.ma.getmaskarray(values), name)
        array = values.data
    elif isinstance(values, Iterable) and not hasattr(values, "__array__"):
        array = _from_list(list(values), name)
    else:
        array = np.asarray(values)
    if array.ndim == 0:
        raise TypeError(f"{name} must hold one entry a sample, but is the single value {values!r}.")
    return array


def to_table(array: np.ndarray, name: str) -> np.ndarray:
    """A numeric (n, d) table whose cells are equal exactly where the cells of `array` are.

    Raises:
        ValueError: The array is empty, or a value is missing, infinite or fractional.
    """
    if array.size == 0:
        raise ValueError(f"{name} is empty (shape {array.shape}); at least one value is needed.")
    table = array.reshape(len(array), -1)
    if array.dtype.kind in "biu":
        return table
    if array.dtype.kind == "f":
        step = max(_BLOCK_CELLS // table.shape[1], 1)
        for start in range(0, len(table), step):
            block = table[start : start + step]
            if not (np.isfinite(block) & (np.floor(block) == block)).all():
                _refuse_missing(np.isnan(array), name)
                _refuse_fraction(array, ~np.isfinite(array) | (np.floor(array) != array), name)
        return table
    _refuse_missing(pd.isna(array), name)
    # A dict, unlike pandas.factorize, tells strings apart after a NUL character.
    seen: dict[Any, int] = {}
    try:
        numbers = np.array([seen.setdefault(cell, len(seen)) for cell in table.ravel().tolist()])
    except TypeError as error:
        raise TypeError(
            f"The {name} argument must be made of strings, whole numbers or other hashable symbols "
            f"({error}). Give rows as a two-dimensional array, or as tuples."
        ) from error
    fractional = np.array([_is_fractional(symbol, name) for symbol in seen])
    if fractional.any():
        _refuse_fraction(array, fractional[numbers].reshape(array.shape), name)
    return numbers.reshape(table.shape)


def to_codes(**variables: Any) -> list[np.ndarray]:
    """One code a variable, each row being one symbol. Errors call the variables by their keywords.

    >>> [codes.tolist() for codes in to_codes(x="aba", y=[[1, 2], [1, 2], [2, 1]])]
    [[0, 1, 0], [0, 0, 1]]
    """
    arrays = {name: to_array(values, name) for name, values in variables.items()}
    check_lengths(**arrays)
    return [row_codes(to_table(array, name)) for name, array in arrays.items()]


def check_lengths(**arrays: np.ndarray) -> None:
    """Refuse arrays that differ in their number of samples."""
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
        raise ValueError(f"Unequal lengths: {lengths}. Each needs one entry, or one row, a sample.")


def _from_frame(frame: pd.DataFrame) -> np.ndarray:
    dtypes = set(frame.dtypes)
    if len(dtypes) <= 1 and all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return frame.to_numpy()
    columns = [_named_fractions(column) for _, column in frame.items()]
    arrays = [column.to_numpy() for column in columns]
    if all(array.dtype.kind in "biuf" for array in arrays) and _is_exact(numeric := np.stack(arrays).T):
        return numeric
    return np.stack([column.astype(object).to_numpy() for column in columns]).T


def _named_fractions(column: pd.Series) -> pd.Series:
    """Declared categories are symbols, even a dose of 0.5."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind == "f":
        return column.cat.rename_categories(lambda value: value if value % 1 == 0 else str(value))
    return column


def _from_list(items: list[Any], name: str) -> np.ndarray:
    items = [item.tolist() if isinstance(item, torch.Tensor) else item for item in items]
    ragged = f"The rows of {name} differ in length. Pad them, or make each a tuple to count it as one symbol."
    try:
        array = np.array(items, object)
    except ValueError as error:
        raise ValueError(ragged) from error
    kinds = set(map(type, array.flat))
    if any(issubclass(kind, list | np.ndarray) for kind in kinds):
        raise ValueError(ragged)
    numbers = all(issubclass(kind, int | float | np.number | np.bool_ | torch.Tensor) for kind in kinds)
    return numeric if numbers and _is_exact(numeric := np.array(items)) else array


def _is_exact(array: np.ndarray) -> bool:
    """False if large integers may have been rounded on their way into a common float type."""
    return array.dtype != np.float64 or not (np.abs(array) >= _EXACT_IN_FLOAT).any()


def _is_fractional(symbol: Any, name: str) -> bool:
    if isinstance(symbol, str | Integral):
        return False
    if isinstance(symbol, torch.Tensor):
        raise TypeError(f"{name} holds tensors as objects, which never compare equal. Use torch.stack.")
    if isinstance(symbol, tuple | frozenset):
        return any(part is None or part is pd.NA or _is_fractional(part, name) for part in symbol)
    if isinstance(symbol, Real | Decimal):
        return not np.isfinite(float(symbol)) or symbol % 1 != 0
    return isinstance(symbol, Complex) and any(_is_fractional(p, name) for p in (symbol.real, symbol.imag))


def _refuse_missing(missing: np.ndarray, name: str) -> None:
    if missing.any():
        raise ValueError(
            f"{name} has {missing.sum()} missing value(s) (NaN, None or the like), the first at "
            f"{_first(missing, name)}. Drop those samples, or fill them with a symbol of their own."
        )


def _refuse_fraction(array: np.ndarray, bad: np.ndarray, name: str) -> NoReturn:
    raise ValueError(
        f"{_first(bad, name)} is {array.flat[bad.argmax()]!s}, but numbers must be whole and finite. "
        "Fractional floats are nearly all distinct, so counting them would score any labels as perfectly "
        "predicted. For continuous data use lightning_mi.measure (KernelEstimator, DecoderEstimator) or bin "
        "the values first; if they do name categories, pass them as strings."
    )


def _first(mask: np.ndarray, name: str) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(mask.argmax(), mask.shape)))}]"
