from collections import Counter
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from lightning_mi.discrete import conditional_mutual_information, entropy, mutual_information

CODE = [0, 0, 1, 1, 2]
WORDS = ["a", "a", "bb", "bb", ""]
BIG = [2**62, 2**62, 2**62 + 1, 2**62 + 1, 0]
ROWS = [[0, 1], [0, 1], [1, 0], [1, 0], [1, 1]]

SAME_SYMBOLS = {
    "list": CODE,
    "tuple": tuple(WORDS),
    "string": "aabbc",
    "bytes": b"aabbc",
    "whole floats": [0.0, -0.0, 1.0, 1.0, 1e300],
    "numbers and strings": [1, 1.0, "1", "1", "1.0"],
    "strings with NUL": ["a\0b", "a\0b", "a\0c", "a\0c", "a"],
    "huge integers": [2**80, 2**80, 2**80 + 1, 2**80 + 1, 0],
    "integers beside a float": [*BIG[:4], 1.0],
    "integers of both signs": [2**63, 2**63, 2**63 + 1, 2**63 + 1, -1],
    "ragged tuples": [(1,), (1,), (1, 2), (1, 2), ()],
    "numpy strings": np.array(WORDS),
    "big-endian": np.array(CODE, ">i4"),
    "dates": np.array(CODE, "datetime64[ns]"),
    "unmasked": np.ma.array(CODE),
    "series": pd.Series(WORDS, index=[4, 3, 2, 1, 0]),
    "index": pd.Index(WORDS),
    "multi-index": pd.MultiIndex.from_tuples(map(tuple, ROWS)),
    "nullable": pd.Series(BIG, dtype="Int64"),
    "fractional categories": pd.Categorical([0.5, 0.5, 1.5, 1.5, 2.0]),
    "intervals": pd.cut([0.1, 0.2, 1.1, 1.2, 2.5], [0, 1, 2, 3]),
    "frame": pd.DataFrame({"a": WORDS, "b": [True] * 5}),
    "frame of integers and floats": pd.DataFrame({"a": BIG, "b": [1.0] * 5}),
    "tensor": torch.tensor(CODE),
    "bfloat16 with grad": torch.tensor(CODE, dtype=torch.bfloat16, requires_grad=True),
    "list of tensors": list(torch.tensor(ROWS)),
    "list of lists of tensors": [list(row) for row in torch.tensor(ROWS)],
    "list of arrays": list(np.array(ROWS)),
    "rows": ROWS,
    "images": np.array(ROWS).reshape(5, 1, 2, 1),
    "wide rows": np.c_[np.ones((5, 5000)), CODE],
}


@pytest.mark.parametrize("name", SAME_SYMBOLS)
def test_every_container_gives_the_same_symbols(name):
    assert entropy(SAME_SYMBOLS[name]) == pytest.approx(1.521928, abs=1e-6)
    assert mutual_information(SAME_SYMBOLS[name], CODE) == pytest.approx(1.521928, abs=1e-6)


def test_a_generator_is_read_once():
    assert entropy(value % 4 for value in range(8)) == 2


@pytest.mark.parametrize(
    "values",
    [
        [1, 0.5],
        ["a", 0.5],
        [1, Decimal("0.5")],
        [1, np.inf],
        ["a", np.inf],
        [1, 0.5j],
        torch.tensor([1, 0.5]),
        pd.Series([(1,), (1, 0.5)]),
        pd.DataFrame({"a": ["x", "y"], "b": [1, 0.5]}),
    ],
)
def test_fractions_are_refused_with_a_pointer(values):
    with pytest.raises(ValueError, match=r"y\[1.*whole.*lightning_mi.measure"):
        mutual_information([0, 1], values)


def test_a_fraction_is_found_in_the_last_block():
    values = np.zeros((3000, 100))
    values[-1, -1] = 0.25
    with pytest.raises(ValueError, match=r"x\[2999, 99\] is 0.25"):
        entropy(values)


@pytest.mark.parametrize(
    "values",
    [
        [1, None],
        [0.5, np.nan],
        ["a", np.nan],
        torch.tensor([1, torch.nan]),
        pd.Series([1, pd.NA], dtype="Int64"),
        pd.Series(["a", None]),
        pd.Categorical([0.5, None]),
        np.array(["2020", "NaT"], "datetime64[Y]"),
        np.ma.array([1, 2], mask=[False, True]),
    ],
)
def test_missing_values_are_named(values):
    with pytest.raises(ValueError, match=r"given has 1 missing.*given\[1\]"):
        conditional_mutual_information([0, 1], [0, 1], values)


def test_unequal_lengths_are_named():
    with pytest.raises(ValueError, match="x has 2, y has 3"):
        mutual_information([0, 1], [0, 1, 2])


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([], ValueError, "empty"),
        (np.zeros((3, 0)), ValueError, "empty"),
        ([[1], [1, 2]], ValueError, "differ in length"),
        (3, TypeError, "single value"),
        (Counter("aab"), TypeError, "numpy.repeat"),
        ({1, 2}, TypeError, "set"),
        (scipy.sparse.eye(3), TypeError, "toarray"),
        (pd.Series([[1], [2]]), TypeError, "hashable"),
    ],
)
def test_other_bad_input_is_explained(values, error, message):
    with pytest.raises(error, match=message):
        entropy(values)
