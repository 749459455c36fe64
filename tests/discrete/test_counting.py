import itertools

import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import mutual_info_score
from sklearn.metrics.cluster import contingency_matrix, expected_mutual_information

from lightning_mi.discrete import counting


def slow_codes(table):
    seen = {}
    return [seen.setdefault(tuple(row), len(seen)) for row in table.tolist()]


def random_code(random, count, symbols):
    return np.unique(random.geometric(1 / symbols, count), return_inverse=True)[1]


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 3, 32, 33, 700])
def test_row_codes_group_as_np_unique_in_order_of_appearance(dtype, width):
    random = np.random.default_rng(width)
    table = random.integers(0, 3, (40, width))[random.integers(0, 40, 150)].astype(dtype)
    codes = counting.row_codes(table)
    assert codes.tolist() == slow_codes(table)
    assert codes.max() + 1 == len(np.unique(table, axis=0))


def test_rows_that_differ_in_any_one_column_stay_apart():
    table = np.tile(np.eye(400, dtype=np.uint8), (2, 1))
    assert counting.row_codes(table).tolist() == list(range(400)) * 2


def test_rows_that_differ_early_are_not_rejoined_by_equal_later_blocks():
    table = np.zeros((4, 500))
    table[2:, 0] = 1
    assert counting.row_codes(table).tolist() == [0, 0, 1, 1]


def test_minus_zero_is_zero():
    assert counting.row_codes(np.array([[0.0, -0.0], [-0.0, 0.0], [0.0, 5e-324]])).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    "column",
    [
        np.array([2**63 - 1, 2**63 - 2, -(2**63)]),
        np.array([2**64 - 1, 2**64 - 2, 0], np.uint64),
        1 + np.arange(3) * 2.0**-52,
    ],
)
def test_neighbouring_values_stay_apart(column):
    assert counting.row_codes(column[:, None]).tolist() == [0, 1, 2]


def test_layout_does_not_matter_and_the_input_is_untouched():
    table = np.random.default_rng(0).integers(0, 2, (60, 8)).astype(float)
    table.flags.writeable = False
    for view in (np.asfortranarray(table), table[::-1, ::2]):
        assert counting.row_codes(view).tolist() == slow_codes(view)


def test_symbolise_equals_symbolising_the_whole_table():
    random = np.random.default_rng(0)
    table = random.integers(0, 2, (9, 200))[random.integers(0, 9, 50)] + random.random((50, 200))
    assert counting.row_codes(table, np.floor).tolist() == slow_codes(np.floor(table))


@pytest.mark.parametrize(("count", "a", "b"), [(30, 2, 3), (300, 40, 3), (1000, 300, 10), (500, 50, 50)])
def test_entropy_information_and_chance_match_references(count, a, b):
    random = np.random.default_rng(count)
    first, second = random_code(random, count, a), random_code(random, count, b)
    assert counting.pair_codes(first, second).tolist() == slow_codes(np.c_[first, second])
    assert counting.code_entropy(first) == pytest.approx(scipy.stats.entropy(np.bincount(first), base=2))
    assert counting.code_information(first, second) == pytest.approx(mutual_info_score(first, second) / np.log(2))
    expected = expected_mutual_information(contingency_matrix(first, second, sparse=True), count)
    assert counting.chance_information(first, second) == pytest.approx(expected / np.log(2), abs=1e-9)


def test_chance_is_the_mean_over_every_shuffle():
    first, second = np.array([0, 0, 0, 1, 1, 2]), np.array([0, 0, 1, 1, 1, 1])
    shuffles = [mutual_info_score(first, other) for other in set(itertools.permutations(second))]
    assert counting.chance_information(first, second) == pytest.approx(np.mean(shuffles) / np.log(2))


def test_a_constant_has_exactly_nothing():
    constant, other = np.zeros(6, np.int64), np.arange(6) % 3
    assert str(counting.code_entropy(constant)) == "0.0"
    assert counting.code_information(constant, other) == 0
    assert counting.chance_information(constant, other) == 0


def test_entropy_of_weights_ignores_scale_and_zeros():
    weights = np.array([0.2, 0, 1.5, 3])
    assert counting.entropy_of_counts(weights * 1e9) == pytest.approx(scipy.stats.entropy(weights, base=2))
