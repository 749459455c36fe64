"""The MNIST study of Harrigan, "Estimation of Mutual Information for Image Classification"."""

import pytest
from sklearn.pipeline import make_pipeline

from lightning_mi.datasets import mnist
from lightning_mi.discrete import (
    FeatureSelector,
    LookupClassifier,
    PatchClassifier,
    entropy,
    feature_information,
    mutual_information,
)

KS = [1, 10, 12, 14, 30, 50]
JOINT_INFORMATION = [0.3485, 1.6786, 1.9275, 2.2258, 3.0884, 3.2855]
TEST_ACCURACY = {
    "information": [0.1852, 0.4988, 0.5298, 0.5552, 0.3664, 0.1790],
    "accuracy": [0.1936, 0.5146, 0.5172, 0.5140, 0.3128, 0.1278],
    "joint": [0.1852, 0.6906, 0.6354, 0.5534],
}


@pytest.fixture(scope="module")
def study(mnist_folder):
    images, labels = mnist(mnist_folder)
    pixels = images[:10_000].flatten(1) > 0
    return (pixels[:5000], labels[:5000]), (pixels[5000:], labels[5000:10_000])


def test_single_pixels(study):
    x, y = study[0]
    bits = feature_information(x, y)
    assert [entropy(y), bits.max(), bits.mean()] == pytest.approx([3.3178, 0.3485, 0.0907], abs=5e-5)
    assert (bits.argmax(), bits.min()) == (155, 0)


def test_joint_information(study):
    x, y = study[0]
    selector = FeatureSelector(50).fit(x, y)
    direct = [mutual_information(x[:, selector.selected_[:k]], y) for k in KS]
    assert direct == pytest.approx(JOINT_INFORMATION, abs=5e-5)
    assert [selector.joint_information_[k - 1] for k in KS] == pytest.approx(direct)


@pytest.mark.parametrize("by", TEST_ACCURACY)
def test_accuracy_by_the_papers_rule(study, by):
    for k, expected in zip(KS, TEST_ACCURACY[by], strict=False):
        model = make_pipeline(FeatureSelector(k, by=by), LookupClassifier(unseen="wrong"))
        assert model.fit(*study[0]).score(*study[1]) == pytest.approx(expected, abs=1e-9)


def test_the_fallback_does_not_collapse(study):
    model = make_pipeline(FeatureSelector(50, by="joint"), LookupClassifier())
    assert model.fit(*study[0]).score(*study[1]) > max(TEST_ACCURACY["joint"])


def test_patches_pass_95_percent(study):
    assert PatchClassifier().fit(*study[0]).score(*study[1]) > 0.95
