import pandas as pd
import pytest
from matplotlib.image import imread
from sklearn.pipeline import make_pipeline

from examples import pixels
from lightning_mi.discrete import FeatureSelector, LookupClassifier


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pixels") / "new"
    pixels.main(["--quick", "--out", str(folder)])
    return folder


@pytest.mark.parametrize("name", ["maps", "curves", "comparison"])
def test_figures_are_drawn_in_colour(out, name):
    image = imread(out / f"pixels_{name}.png")
    assert (image[..., 0] != image[..., 1]).mean() > 0.005


def test_accuracy_falls_while_information_rises(out):
    curve = pd.read_csv(out / "curves.csv").query("ranking == 'joint'")
    assert curve.joint_information.diff().min() > -1e-12
    assert curve.accuracy_paper.iloc[-1] < curve.accuracy_paper.max() - 0.2
    assert curve.accuracy_fallback.iloc[-1] > curve.accuracy_paper.max()


@pytest.mark.parametrize(("unseen", "column"), [("wrong", "accuracy_paper"), ("fallback", "accuracy_fallback")])
def test_the_curves_are_what_a_pipeline_scores(out, unseen, column):
    train, test = ((images.reshape(-1, 64), labels) for images, labels in pixels.load(None, quick=True))
    model = make_pipeline(FeatureSelector(12, by="joint"), LookupClassifier(unseen=unseen)).fit(*train)
    curves = pd.read_csv(out / "curves.csv", index_col=["ranking", "k"])
    assert curves.loc[("joint", 12), column] == pytest.approx(model.score(*test))


def test_patches_beat_every_lookup(out):
    accuracy = pd.read_csv(out / "results.csv").test_accuracy
    assert accuracy.iloc[-1] > accuracy.iloc[:4].max() + 0.05


def test_validation_scores_each_setting():
    (images, labels), _ = pixels.load(None, quick=True)
    scores = pixels.validate((images[:150], labels[:150]), levels=1).set_index("settings").accuracy
    assert scores["defaults"] == scores["{'levels': 2}"] > 0.7
    assert scores.nunique() > 2
