import math

import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import mutual_info_score

from lightning_mi.discrete import (
    conditional_entropy,
    conditional_mutual_information,
    entropy,
    joint_entropy,
    mutual_information,
)


def samples(seed, count=200):
    random = np.random.default_rng(seed)
    z = random.integers(0, 3, count)
    x = z + random.integers(0, 2, count)
    return x, (x + random.integers(0, 2, count)) % 5, z


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("smoothing", [0, 0.5])
def test_quantities_match_a_dense_table(seed, smoothing):
    x, y, z = samples(seed)
    pair = scipy.stats.contingency.crosstab(x, y).count + smoothing
    triple = scipy.stats.contingency.crosstab(x, y, z).count + smoothing

    def information(table):
        return scipy.stats.entropy(table.ravel(), np.outer(table.sum(1), table.sum(0)).ravel(), base=2)

    within = np.average(scipy.stats.entropy(pair, base=2), weights=pair.sum(0))
    given_z = np.average(
        [information(triple[..., k][:, triple[..., k].any(0)]) for k in range(3)], weights=triple.sum((0, 1))
    )
    options = {"smoothing": smoothing}
    assert entropy(x, **options) == pytest.approx(scipy.stats.entropy(np.bincount(x) + smoothing, base=2))
    assert joint_entropy(x, y, **options) == pytest.approx(scipy.stats.entropy(pair.ravel(), base=2))
    assert conditional_entropy(x, y, **options) == pytest.approx(within)
    assert mutual_information(x, y, **options) == pytest.approx(information(pair))
    assert conditional_mutual_information(x, y, z, **options) == pytest.approx(given_z)


def test_nats_match_scikit_learn_and_rows_obey_the_chain_rule():
    x, y, z = samples(0)
    assert mutual_information(x, y, base=math.e) == pytest.approx(mutual_info_score(x, y))
    parts = mutual_information(z, y) + conditional_mutual_information(x, y, z)
    assert mutual_information(np.c_[x, z], y) == pytest.approx(parts)


@pytest.mark.parametrize(
    ("correction", "nats"), [(None, 1.968382), ("miller_madow", 2.152593), ("chao_shen", 2.201137)]
)
def test_published_corrections(correction, nats):
    x = np.repeat(np.arange(11), [4, 2, 3, 0, 2, 4, 0, 0, 2, 1, 1])
    assert entropy(x, base=math.e, correction=correction) == pytest.approx(nats, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"correction": "miller_madow"}, {"correction": "chao_shen"}, {"smoothing": 1}])
@pytest.mark.parametrize("count", [1, 7])
def test_a_constant_has_no_entropy(options, count):
    assert str(entropy([3] * count, **options)) == "0.0"


def test_chao_shen_of_singletons_counts_one_fewer():
    assert entropy([0, 1], correction="chao_shen") == pytest.approx(2 * 0.25 * 2 / (1 - 0.75**2))


def test_miller_madow_removes_the_bias_of_independent_samples():
    pairs = np.random.default_rng(0).integers(0, 4, (300, 2, 200))
    assert np.mean([mutual_information(*pair) for pair in pairs]) > 0.03
    assert abs(np.mean([mutual_information(*pair, correction="miller_madow") for pair in pairs])) < 0.003


def test_smoothing_reaches_symbols_never_seen():
    assert entropy([0, 0, 1], smoothing=1, alphabet=4) == pytest.approx(scipy.stats.entropy([3, 2, 1, 1], base=2))
    table = np.array([[3, 1], [1, 2], [1, 1]])
    found = mutual_information([0, 0, 1], "aab", smoothing=1, alphabet=np.array([3, 2]), base=math.e)
    assert found == pytest.approx(mutual_info_score(None, None, contingency=table))
    assert entropy(np.eye(784), smoothing=1, alphabet=2**784) == pytest.approx(784)


@pytest.mark.parametrize(
    "options",
    [
        {"base": 1},
        {"base": "e"},
        {"correction": "laplace"},
        {"smoothing": -1},
        {"smoothing": math.nan},
        {"smoothing": 1, "correction": "chao_shen"},
        {"alphabet": 3},
        {"alphabet": 1, "smoothing": 1},
        {"alphabet": (2, 2), "smoothing": 1},
        {"alphabet": 2**2000, "smoothing": 1},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        entropy([0, 1], **options)
