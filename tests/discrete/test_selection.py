import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mutual_info_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from lightning_mi.discrete import FeatureSelector, LookupClassifier


def information(table, labels):
    return mutual_info_score(np.unique(table, axis=0, return_inverse=True)[1].ravel(), labels) / np.log(2)


@pytest.mark.parametrize("by", ["information", "accuracy", "joint"])
def test_scikit_learn_checks(by):
    check_estimator(FeatureSelector(2, by=by), on_skip=None)


@pytest.mark.parametrize("seed", range(3))
def test_greedy_selection_matches_a_slow_twin(seed):
    random = np.random.default_rng(seed)
    x = random.integers(0, 3, (300, 8))
    y = (x[:, 0] * x[:, 3] + (random.random(300) < 0.2)) % 3
    chosen, bits = [], []
    for _ in range(5):
        scores = [information(x[:, [*chosen, j]], y) for j in range(8)]
        chosen.append(int(np.round(scores, 10).argmax()))
        bits.append(max(scores))
    selector = FeatureSelector(5, by="joint").fit(x, y)
    assert selector.selected_.tolist() == chosen
    np.testing.assert_allclose(selector.joint_information_, bits)


@pytest.mark.parametrize("by", ["information", "accuracy", "joint"])
def test_ties_go_to_the_lower_index(by):
    random = np.random.default_rng(0)
    column, y = random.integers(0, 9, 500), random.integers(0, 4, 500)
    relabelled = np.stack([random.permutation(9)[column] for _ in range(20)], axis=1)
    assert FeatureSelector(20, by=by).fit(relabelled, y).selected_.tolist() == list(range(20))


def test_once_nothing_is_left_to_gain_greedy_selection_prefers_informative_columns():
    y = np.arange(8) % 4
    assert FeatureSelector(2, by="joint").fit(np.c_[0 * y, y, y % 2], y).selected_.tolist() == [1, 2]


def test_greedy_selection_goes_on_past_a_step_without_gain():
    a, b, c = np.indices((2, 2, 2)).reshape(3, -1)
    assert FeatureSelector(2, by="joint").fit(np.c_[a, b, c], a ^ c).selected_.tolist() == [0, 2]


def test_frames_keep_their_names_and_strings():
    frame = pd.DataFrame({"noise": [1, 2, 1, 2], "colour": ["red", "red", "blue", "blue"]})
    selector = FeatureSelector(1).set_output(transform="pandas").fit(frame, ["a", "a", "b", "b"])
    assert selector.transform(frame).to_dict("list") == {"colour": ["red", "red", "blue", "blue"]}


def test_numbers_beside_strings_stay_numbers():
    rows = [["a", 1], ["b", 2]]
    assert FeatureSelector(2).fit_transform(rows, [0, 1]).tolist() == rows


def test_a_grid_search_finds_that_greedy_selection_wins(digits):
    pipeline = make_pipeline(FeatureSelector(), LookupClassifier())
    grid = {"featureselector__k": [2, 8], "featureselector__by": ["accuracy", "joint"]}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(digits[0] > 0.4, digits[1])
    assert search.best_params_ == {"featureselector__by": "joint", "featureselector__k": 8}
    assert search.best_score_ > 0.65


@pytest.mark.parametrize(
    ("selector", "x", "message"),
    [
        (FeatureSelector(0), [[0], [1]], "k must"),
        (FeatureSelector(by="gain"), [[0], [1]], "by must"),
        (FeatureSelector(), [[0], [0.5]], "lightning_mi.measure"),
        (FeatureSelector(), [["a"], [None]], "missing"),
        (FeatureSelector(), [[0]], "X has 1, y has 2"),
    ],
)
def test_bad_input_is_named(selector, x, message):
    with pytest.raises(ValueError, match=message):
        selector.fit(x, [0, 1])


def test_declared_categories_stay_symbols_through_a_pipeline():
    doses = pd.Categorical([0.25, 0.5, 2.0] * 8)
    table, labels = pd.DataFrame({"site": list("ab") * 12, "dose": doses}), [0, 1, 2] * 8
    pipeline = make_pipeline(FeatureSelector(1), LookupClassifier()).fit(table, labels)
    assert pipeline.predict(table[:3]).tolist() == [0, 1, 2]
