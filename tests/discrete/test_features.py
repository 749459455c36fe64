import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_selection import mutual_info_classif
from sklearn.metrics.cluster import contingency_matrix

from lightning_mi.discrete import columns, feature_accuracy, feature_information, mutual_information

RANDOM = np.random.default_rng(0)
# Classes of over 255 rows, a constant column and a width that is no multiple of 8 reach the corners.
LABELS = RANDOM.choice(3, 1200, p=[0.7, 0.25, 0.05])
BINARY = np.c_[RANDOM.random((1200, 9)) < (LABELS[:, None] + 1) / 4, np.ones(1200), np.zeros(1200)]
SMALL = RANDOM.integers(0, 4, (1200, 5)) + LABELS[:, None]


def reference(table):
    information = mutual_info_classif(table, LABELS, discrete_features=True) / np.log(2)
    accuracy = [contingency_matrix(column, LABELS).max(axis=1).sum() / len(LABELS) for column in table.T]
    return information, accuracy


EXPECTED = {"binary": reference(BINARY.astype(int)), "small": reference(SMALL)}


def check(x, kind):
    np.testing.assert_allclose(feature_information(x, LABELS), EXPECTED[kind][0], atol=1e-12)
    np.testing.assert_allclose(feature_accuracy(x, LABELS), EXPECTED[kind][1], atol=1e-12)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32, np.float16, ">i2", str])
def test_binary_columns_match_scikit_learn(dtype, order):
    check(BINARY.astype(int).astype(dtype, order=order), "binary")


@pytest.mark.parametrize(
    "x",
    [
        SMALL,
        np.asfortranarray(SMALL),
        (SMALL * 50 - 128).astype(np.int8),
        SMALL * 10**15,
        SMALL * 1e300,
        (SMALL * 10**9).astype(">i8"),
        (SMALL * 8192 - 16384).astype(np.float16) * 2,
        np.uint64(2**64 - 9) + SMALL.astype(np.uint64),
        torch.tensor(SMALL),
        pd.DataFrame(SMALL).astype({0: str, 1: float, 2: "category"}),
    ],
)
def test_any_symbols_match_scikit_learn(x):
    check(x, "small")


def test_blocks_of_columns_join_up(monkeypatch):
    monkeypatch.setattr(columns, "_BLOCK_CELLS", 2500)
    check(SMALL, "small")


@pytest.mark.parametrize("order", "CF")
def test_one_last_cell_that_is_not_binary_is_noticed(order):
    x = BINARY.astype(np.float32, order=order)
    x[-1, -1] = 2
    assert feature_information(x, LABELS)[-1] == pytest.approx(mutual_information(x[:, -1], LABELS))
    for value, message in [(0.5, r"x\[1199, 10\] is 0.5"), (np.nan, "missing")]:
        x[-1, -1] = value
        with pytest.raises(ValueError, match=message):
            feature_information(x, LABELS)


def test_as_many_symbols_and_classes_as_samples():
    ids = np.arange(100_000)
    np.testing.assert_allclose(feature_information(np.c_[ids, ids // 2], ids), np.log2([100_000, 50_000]))


def test_images_give_a_map_in_which_constant_pixels_are_exactly_zero():
    heat = feature_information(BINARY[:, 1:].reshape(-1, 2, 5), LABELS)
    np.testing.assert_allclose(heat, EXPECTED["binary"][0][1:].reshape(2, 5), atol=1e-12)
    assert heat[1, 3:].tolist() == [0, 0]


@pytest.mark.parametrize("options", [{"base": math.e}, {"correction": "chao_shen"}, {"smoothing": 2}])
def test_options_act_as_on_one_column(options):
    expected = [mutual_information(column, LABELS, **options) for column in SMALL.T * 2]
    np.testing.assert_allclose(feature_information(SMALL * 2, LABELS, **options), expected)


@pytest.mark.parametrize(
    ("x", "message"),
    [([0, 1], "mutual_information"), ([[0], [1], [1]], "x has 3, y has 2"), ([[], []], "empty")],
)
def test_bad_shapes_are_named(x, message):
    with pytest.raises(ValueError, match=message):
        feature_information(x, [0, 1])
