import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

from lightning_mi.discrete import LookupClassifier


@pytest.mark.parametrize("unseen", ["fallback", "wrong"])
def test_scikit_learn_checks(unseen):
    check_estimator(LookupClassifier(unseen=unseen), on_skip=None)


@pytest.mark.parametrize("seed", range(4))
def test_both_rules_match_a_slow_twin(seed):
    random = np.random.default_rng(seed)
    x, asked = random.integers(0, 3, (80, 4)), random.integers(-1, 4, (300, 4))
    y = (x[:, 2] + (random.random(80) < 0.3)) % 3
    model = LookupClassifier().fit(x, y)
    shared = np.cumprod((asked[:, None] == x)[:, :, model.order_], axis=2).sum(axis=2)
    counts = np.array([np.bincount(y[row == row.max()], minlength=3) for row in shared])
    assert set(shared.max(axis=1)) == {0, 1, 2, 3, 4}
    assert model.order_[0] == 2
    np.testing.assert_array_equal(model.matched_features(asked), shared.max(axis=1))
    np.testing.assert_array_equal(model.predict(asked), counts.argmax(axis=1))
    np.testing.assert_allclose(model.predict_proba(asked), counts / counts.sum(axis=1, keepdims=True))
    strict = LookupClassifier(unseen="wrong").fit(x, y).predict(asked)
    np.testing.assert_array_equal(strict, np.where(shared.max(axis=1) == 4, counts.argmax(axis=1), -1))


@pytest.mark.parametrize(
    "y",
    [
        [-1, 1],
        [True, False],
        np.array([0, 255], np.uint8),
        [0.0, 1.0],
        ["unseen", "a"],
        np.array(["a", "b"]),
        pd.Categorical([3, 4]),
    ],
)
def test_an_unseen_pattern_is_wrong_whatever_the_labels(y):
    model = LookupClassifier(unseen="wrong").fit([[0], [1]], y)
    assert model.score([[0], [1]], y) == 1
    assert model.score([[0], [2]], y) == 0.5
    assert model.predict([[2]])[0] not in list(y)
    assert model.predict_proba([[2]]).tolist() == [[0.5, 0.5]]


def test_a_column_of_identifiers_does_not_spoil_the_fallback():
    random = np.random.default_rng(0)
    y = random.integers(0, 2, 600)
    x = np.c_[np.arange(600), y ^ (random.random(600) < 0.1)]
    assert LookupClassifier().fit(x[:300], y[:300]).score(x[300:], y[300:]) > 0.85


@pytest.mark.parametrize("dtype", [bool, np.uint8, float, object])
def test_symbols_match_across_dtypes(dtype):
    model = LookupClassifier(unseen="wrong").fit(np.array([[True], [False]]), ["on", "off"])
    assert model.predict(np.array([[0], [1]]).astype(dtype)).tolist() == ["off", "on"]


def test_frames_with_strings_and_their_column_order():
    frame = pd.DataFrame({"size": [1, 2, 1], "colour": ["red", "red", "blue"]})
    model = LookupClassifier().fit(frame, ["a", "a", "b"])
    assert model.predict(pd.DataFrame({"size": [5, 5], "colour": ["blue", "green"]})).tolist() == ["b", "a"]
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["colour", "size"]])


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="unseen must"):
        LookupClassifier(unseen="skip").fit([[0], [1]], [0, 1])
    with pytest.raises(ValueError, match="mixes strings"):
        LookupClassifier().fit([[0], [1]], ["a", 1])
    with pytest.raises(ValueError, match="y has 1 missing"):
        LookupClassifier().fit([[0], [1]], ["a", None])
    with pytest.raises(ValueError, match=r"X\[0, 0\] is 0.5"):
        LookupClassifier().fit([[0], [1]], [0, 1]).predict([[0.5]])
