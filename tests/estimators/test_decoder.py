import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy, multivariate_normal

from lightning_mi import DecoderEstimator, measure
from lightning_mi.estimators.discriminant import SHARPNESS, linear_chances, quadratic_chances
from lightning_mi.estimators.vote import NEIGHBOUR_COUNTS, vote_shares
from lightning_mi.geometry import Geometry
from tests.support.clouds import CLOUDS


def decode(t, y):
    return measure(t, y, DecoderEstimator())["decoder"]["i_ty"]


@pytest.mark.parametrize("name", ["blobs", "duplicates", "lattice", "dead relu", "saturated tanh"])
@pytest.mark.parametrize("shape", [(30, 2), (300, 3), (300, 80)])
def test_the_vote_equals_its_slow_twin(name, shape):
    rng = np.random.default_rng(0)
    t, y = CLOUDS[name](rng, *shape), rng.integers(3, size=shape[0])
    squares, same = cdist(t.astype(float), t.astype(float), "sqeuclidean"), y[:, None] == y
    np.fill_diagonal(squares, np.inf)
    for k, found in zip(np.minimum(NEIGHBOUR_COUNTS, len(y) - 1), vote_shares(Geometry(t), y), strict=True):
        edge = np.sort(squares)[:, [k - 1]]
        nearer, tied = squares < edge, squares == edge
        votes = nearer + tied * (k - nearer.sum(1, keepdims=True)) / tied.sum(1, keepdims=True)
        np.testing.assert_allclose(found, (votes * same).sum(1) / k, atol=1e-12)


def test_the_linear_discriminant_equals_refitting_without_each_row():
    rng = np.random.default_rng(0)
    y = np.arange(40) % 3
    x = rng.normal(size=(3, 4))[y] + rng.normal(size=(40, 4))
    found = linear_chances(x, y)[SHARPNESS.index(1)]
    for row in range(40):
        others, labels = np.delete(x, row, 0), np.delete(y, row)
        means = np.stack([others[labels == label].mean(0) for label in range(3)])
        residuals = others - means[labels]
        precision = np.linalg.inv(residuals.T @ residuals / (39 - 3))
        squares = cdist(x[[row]], means, "mahalanobis", VI=precision)[0] ** 2
        assert found[row] == pytest.approx(softmax(np.log(np.bincount(labels)) - squares / 2)[y[row]], abs=1e-4)


def test_the_quadratic_discriminant_equals_refitting_without_each_row():
    rng = np.random.default_rng(0)
    y = np.arange(40) % 3
    x = rng.normal(size=(40, 3)) * (1 + y[:, None])
    found = quadratic_chances(x, y)[SHARPNESS.index(1)]
    for row in range(40):
        parts = [np.delete(x, row, 0)[np.delete(y, row) == label] for label in range(3)]
        covariances = [np.cov(part.T, ddof=0) + np.cov(x.T, ddof=0) / len(part) for part in parts]
        joint = [
            len(p) * multivariate_normal(p.mean(0), c).pdf(x[row]) for p, c in zip(parts, covariances, strict=True)
        ]
        assert found[row] == pytest.approx(joint[y[row]] / sum(joint), abs=1e-5)


@pytest.mark.parametrize("width", [10, 500])
def test_gaussian_classes_are_within_reach_of_the_truth(width):
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=2048)
    t = 2.5 * np.eye(10)[y] + rng.normal(size=(2048, 10))
    truth = np.log2(10 * softmax(2.5 * t, axis=1)[np.arange(2048), y]).mean()
    rotation = np.linalg.qr(rng.normal(size=(width, 10)))[0]
    assert truth - 0.12 < decode((t @ rotation.T).astype(np.float32), y) < truth


@pytest.mark.parametrize("width", [64, 300])
def test_classes_of_unequal_width_in_any_rotation(width):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=1500)
    t = rng.normal(size=(1500, 10)) * np.array([0.3, 1, 3])[y, None]
    t[:3] *= 20
    assert decode(t, y) > 1.3
    rotation = np.linalg.qr(rng.normal(size=(width, 10)))[0]
    assert decode((t @ rotation.T).astype(np.float32), y) == pytest.approx(decode(t, y), abs=0.01)


def test_classes_that_no_line_separates():
    t = np.random.default_rng(0).normal(size=(1000, 2))
    assert decode(t + np.sign(t), (t > 0).sum(1) % 2) > 0.95


@pytest.mark.parametrize(("count", "width", "classes"), [(1000, 20, 10), (300, 200, 2), (500, 3, 100), (40, 50, 4)])
def test_shuffled_labels_score_nothing(count, width, classes):
    rng = np.random.default_rng(0)
    t = rng.normal(size=(count, width))
    values = [decode(t, rng.integers(classes, size=count)) for _ in range(15)]
    assert np.mean(values) < 0.002
    assert np.max(np.abs(values)) < max(0.02, 12 / count)


def test_sorted_labels_do_not_leak_through_a_collapsed_layer():
    y = np.repeat(np.arange(10), 60)
    assert abs(decode(np.arange(600) % 2, y)) < 0.01
    assert abs(decode(np.eye(600), y)) < 0.01


def test_scale_offset_and_class_names_play_no_part(digits):
    t, y = digits[0][:500].double().numpy()[:, 20:40], digits[1][:500].numpy()
    t = t + np.random.default_rng(0).normal(size=t.shape) / 100
    assert decode(1000 * t + 5, 9 - y) == pytest.approx(decode(t, y), abs=1e-6)
    assert 1 < decode(t, y) < entropy(np.bincount(y), base=2)


@pytest.mark.parametrize("y", [[0, 1], [0, 0, 1], [0, 1, 2, 3]])
def test_too_few_samples_to_learn_from(y):
    assert measure(np.arange(len(y)), y, DecoderEstimator())["decoder"] == {"i_ty": 0, "saturated": 1}
