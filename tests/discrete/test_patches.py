import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.metrics import mutual_info_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import CategoricalNB

from lightning_mi.discrete import PatchClassifier, hierarchy, patch_codes


@pytest.fixture(scope="module")
def split(digits):
    images, labels = (digits[0] > 0.45).numpy().reshape(-1, 8, 8), digits[1].numpy()
    return images[:900], labels[:900], images[900:], labels[900:]


@pytest.fixture(scope="module")
def model(split):
    return PatchClassifier(clusters=64).fit(*split[:2])


@pytest.mark.parametrize("size", [1, 3, 4, 8])
def test_patch_codes_are_the_pixels_read_as_binary_digits(size):
    images = np.random.default_rng(size).integers(0, 2, (2, 9, 11))
    windows = sliding_window_view(images, (size, size), axis=(1, 2)).reshape(-1, size * size)
    codes = patch_codes(images, size)
    assert codes.shape == (2, 10 - size, 12 - size)
    assert codes.ravel().tolist() == [int("".join(map(str, window)), 2) for window in windows]


@pytest.mark.parametrize(
    ("images", "size", "message"),
    [
        (np.full((1, 4, 4), 0.5), 3, "Binarise"),
        (np.ones((4, 4)), 3, "shape"),
        (np.ones((1, 4, 4)), 5, "1 to 4"),
    ],
)
def test_patch_codes_name_bad_input(images, size, message):
    with pytest.raises(ValueError, match=message):
        patch_codes(images, size)


def test_without_blur_the_vote_is_naive_bayes_on_the_codes(split):
    rows = np.concatenate([np.flatnonzero(split[1] == label)[:50] for label in range(10)])
    images, labels = split[0][rows], split[1][rows]
    model = PatchClassifier(clusters=16, blur=0).fit(images, labels)
    codes = model.encode(images).reshape(500, -1)
    bayes = CategoricalNB(alpha=0.01, min_categories=model.codebooks_[-1].clusters + 1).fit(codes, labels)
    np.testing.assert_allclose(model.decision_function(images), bayes.predict_joint_log_proba(codes), rtol=1e-4)


def test_codebooks_report_what_they_keep(model, split):
    codes, last = model.encode(split[0]), model.codebooks_[-1]
    relevant = np.arange(16).reshape(4, 4) * 10 + split[1][:, None, None]
    assert [book.converged for book in model.codebooks_] == [True] * 3
    assert last.clusters == len(np.unique(codes)) <= 64 < last.symbols
    assert last.information == pytest.approx(mutual_info_score(codes.ravel(), relevant.ravel()) / np.log(2))


def test_a_code_depends_on_its_own_patch_alone(model, split):
    changed = split[0].copy()
    changed[:, 5, 1] ^= True
    differs = (model.encode(changed) != model.encode(split[0])).any(axis=0)
    np.testing.assert_array_equal(differs, np.outer([0, 1, 1, 1], [1, 1, 0, 0]))


def test_a_lower_beta_compresses_more(model, split):
    tight = PatchClassifier(1, clusters=64, beta=1).fit(*split[:2])
    assert tight.codebooks_[0].entropy < model.codebooks_[0].entropy - 1


def test_batches_layouts_and_pickling_change_nothing(model, split, monkeypatch):
    expected = model.decision_function(split[2])
    monkeypatch.setattr(hierarchy, "_BATCH_PIXELS", 10_000)
    other = pickle.loads(pickle.dumps(PatchClassifier(clusters=64).fit(split[0].reshape(-1, 64), split[1])))
    np.testing.assert_array_equal(other.decision_function(split[2][:, None]), expected)


def test_a_grid_search_with_two_named_classes_on_oblong_images(split):
    pair = split[1] < 2
    images, names = split[0][pair][:, :, 1:7], np.array(["zero", "one"])[split[1][pair]]
    search = GridSearchCV(PatchClassifier(), {"levels": [1, 2]}, cv=2, scoring="roc_auc", error_score="raise")
    assert search.fit(images, names).best_score_ > 0.99


def test_a_rare_class_does_not_win_the_unfamiliar_images(split):
    keep = (split[1] != 8) | (np.cumsum(split[1] == 8) <= 2)
    predicted = PatchClassifier().fit(split[0][keep], split[1][keep]).predict(split[2])
    assert (predicted == split[3])[split[3] != 8].mean() > 0.85


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"levels": 3}, (8, 8), "levels=2 or fewer"),
        ({"clusters": 1}, (8, 8), "clusters must"),
        ({"threshold": 1}, (8, 8), "blank"),
        ({}, (3, 8, 8), "one-channel"),
        ({}, (60,), "flattened squares"),
        ({}, (600, 600), "past the limit"),
    ],
)
def test_bad_input_is_named(options, shape, message):
    images = np.random.default_rng(0).integers(0, 2, (2, *shape))
    with pytest.raises(ValueError, match=message):
        PatchClassifier(**options).fit(images, [0, 1])


def test_images_of_another_size_are_refused(model):
    with pytest.raises(ValueError, match=r"fit saw \(8, 8\)"):
        model.predict(np.ones((1, 9, 9)))
