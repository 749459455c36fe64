import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import entropy
from torch import nn
from torch.utils.data import TensorDataset

from lightning_mi import DecoderEstimator, History, diagnose, profile


def said(history, kind):
    return [finding for finding in diagnose(history) if finding.kind == kind]


def holding(*values):
    return {"head": {"y": list(values)}}


def test_memorisation_is_the_gap_that_opened_between_the_splits(written):
    history = written(train=holding(0.5, 1, 2.5, 3.3), val=holding(0.5, 0.9, 0.8, 0.6))
    first, *_ = diagnose(history)
    assert (first.kind, first.split, first.layer, first.epoch) == ("memorisation", "val", "head", 2)
    assert "holds 3.30 of the 3.32 bits of the label on split 'train', but only 0.60 on 'val'" in first.text


@pytest.mark.parametrize(
    "splits",
    [
        {"train": holding(1, 3.3), "val": holding(1, 2.8)},
        {"train": holding(0.5, 3.3)},
        {"val": holding(0.5, 0)},
        {"test": holding(0.5, 3.3), "val": holding(0.5, 0.5)},
        {"train": holding(0.5, (3.3,)), "val": holding(0.5, 0.5)},
        {"train": holding(2.5, 3.0), "val": holding(0.5, 1.0)},
        {"train": holding(1, 3.3), "val": holding(1, 3.1), "shifted": holding(1, 1)},
    ],
    ids=["usual gap", "train alone", "val alone", "no train", "saturated", "harder from the start", "one split lags"],
)
def test_no_memorisation(written, splits):
    assert not said(written(**splits), "memorisation")


@pytest.mark.parametrize(
    ("rows", "val", "kinds"),
    [
        (150, {"body": {"y": [0, 0.3]}, "head": {"y": [0, 1.6]}}, []),
        (50, {"body": {"y": [0, 0]}, "head": {"y": [0, 1.1]}}, []),
        (30, {"body": {"y": [0, 0]}, "head": {"y": [0, 0], "floor": [0, 1.8]}}, []),
        (30, {"body": {"y": [0, 0]}, "head": {"y": [0, 0]}}, ["caution"]),
        (30, {"body": {"y": [0, 0]}, "head": {"y": [0, 0], "floor": [0, 0]}}, ["memorisation"]),
        (150, {"body": {"y": [0, 0.3]}, "head": {"y": [0, 0.3]}}, ["memorisation"]),
    ],
    ids=["the output holds it", "within noise", "the loss proves it", "too few to tell", "a bad loss", "no layer"],
)
def test_a_decoder_that_reads_less_from_a_small_split_is_no_sign_of_memorisation(written, rows, val, kinds):
    history = written(train={"body": {"y": [0, 1.7]}, "head": {"y": [0, 2]}}, val=val)
    history.describe("val", rows, 3.32)
    assert [one.kind for one in diagnose(history) if one.kind != "best_layer"] == kinds


@pytest.mark.parametrize("name", [r"$\frac$", "it's", "a\tb"])
def test_names_are_printed_as_they_are(written, name):
    def texts(**splits):
        return [one.text for one in diagnose(written(**splits))]

    layers = {name: {"y": [1, 2], "x": [7, 4]}, f"{name}2": {"y": [1, 2]}}
    found = texts(train={name: {"y": [1, 3.3]}}, **{name: layers})
    found += texts(val={name: {"rank": [25, 1]}}) + texts(val={name: {"scale": [1, 0.01]}})
    found += texts(val={name: {"y": [1, None]}})
    assert len(found) == 6
    assert all(f"'{name}'" in text for text in found)
    assert not any(repr(name)[:-1] in text for text in found)


def test_splits_of_unequal_entropy_are_compared_by_share(written):
    history = written(train=holding(1, 3.3), val=holding(0.3, 0.95))
    history.describe("val", 2048, 1.0)
    assert not said(history, "memorisation")


def test_the_best_layer_admits_ties_that_depend_on_the_sample_size_or_on_intervals(written):
    layers = {"a": {"y": [2.42]}, "b": {"y": [2.5]}, "c": {"y": [(3.3,)]}, "d": {"y": [1]}}
    [best] = diagnose(written(val=layers, rows=512))
    assert (best.kind, best.layer, best.target) == ("best_layer", "b", "label")
    assert best.text == (
        "Layer 'b' is the best to read the label from: it holds 2.50 of 3.32 bits (decoder I(T;Y)). 'a' is as good, "
        "within the noise of 0.11 bits. The later 'd' has 1.00. There is no unsaturated value for 'c'."
    )
    assert "as good" not in diagnose(written(val=layers, rows=8192))[0].text
    layers["b"] |= {"decoder/i_ty_low": [2.3], "decoder/i_ty_high": [2.7]}
    assert "'a' is as good, within the noise of 0.20" in diagnose(written(val=layers, rows=8192))[0].text


def test_no_layer_is_best_at_noise_and_the_models_loss_is_no_layer(written):
    assert not diagnose(written(val={"a": {"y": [0.02]}, "b": {"y": [-0.01]}, "model": {"floor": [2.0]}}))


def test_compression_is_the_fall_from_an_unsaturated_peak_in_a_layer_that_kept_the_label(written):
    kept = {"y": [2, 2.5, 3]}
    layers = {
        "a": kept | {"x": [3, 6, 4], "binning/i_xt": [2, 4, 6], "dbscan/i_xt": [(9,), 5, 5]},
        "b": kept | {"x": [(11,), 5, 4.5]},
        "level": kept | {"x": [3, 3.1, 3]},
        "saturated": kept | {"x": [5, 6, (0,)]},
        "forgot": {"x": [7, 4, 1], "y": [2, 1, 0.8]},
    }
    [found] = said(written(val=layers), "compression")
    assert (found.layer, found.epoch) == ("a", 1)
    assert found.text == (
        "Layer 'a' compressed by 2.00 bits: kernel I(X;T) fell from 6.00 at epoch 1 to 4.00, while I(T;Y) went from "
        "2.50 to 3.00. 'b' compressed less. It depends on the estimator: binning shows no such fall."
    )


def test_without_labels_only_the_rank_can_tell_compression_from_collapse(written):
    falling = {"dbscan/log_clusters": [7, 2]}
    assert not diagnose(written(entropy=None, val={"z": falling}))
    history = written(entropy=None, steps=[0, 1500], val={"z": falling | {"rank": [20, 9]}})
    history.clock = "step"
    assert [one.text for one in diagnose(history)] == [
        "Layer 'z' compressed by 5.00 bits: dbscan log₂ clusters fell from 7.00 at step 0 to 2.00."
    ]


def test_without_labels_or_rank_a_layer_must_have_kept_its_size_and_the_doubt_is_stated(written):
    [found] = diagnose(written(entropy=None, val={"z": {"x": [7, 4], "scale": [1, 2]}}))
    assert "a partial collapse would look the same" in found.text
    assert not diagnose(written(entropy=None, val={"z": {"x": [7, 4], "scale": [1, 0.2]}}))
    assert not diagnose(written(entropy=None, val={"z": {"x": [7, 1], "scale": [1, 2]}}))


def test_a_diverged_run_is_not_judged_by_its_last_good_values(written):
    lost = {"x": [7, 3, None, None], "y": [1, 3, None, None]}
    [found] = diagnose(written(val={"a": lost, "b": lost}))
    assert (found.kind, found.layer, found.epoch, found.is_alarm) == ("divergence", "a", 2, True)
    partly = written(val={"a": {"x": [7, 5, 3, 3], "y": [1] * 4}, "b": lost})
    assert [(one.kind, one.layer) for one in diagnose(partly)] == [("divergence", "b"), ("best_layer", "a")]


def test_a_split_that_a_resumed_run_left_behind_is_passed_over(written):
    [best] = diagnose(written(val=holding(3, None), val_2=holding(None, 2)))
    assert (best.kind, best.split) == ("best_layer", "val_2")


def test_an_empty_history_a_stored_one_of_format_1_and_a_folder():
    assert diagnose(History()) == []
    folder = Path(__file__).parents[1] / "fixtures" / "format_1"
    history = History.load(folder)
    final = history.to_frame().query("estimator == 'decoder' and quantity == 'i_ty' and step == step.max()")
    assert [one.layer for one in said(history, "best_layer")] == [final.layer[final.value.idxmax()]]
    with pytest.raises(TypeError, match=r"History\.load"):
        diagnose(folder)


def test_an_attribute_is_what_a_layer_holds_beyond_the_label():
    """The shade follows the class in nine rows of ten, and only the first layer sees where it does not."""
    torch.manual_seed(0)
    classes = torch.randint(2, (600,))
    shades = torch.where(torch.rand(600) < 0.9, classes, 1 - classes)
    inputs = torch.stack([classes, shades], 1) + 0.1 * torch.randn(600, 2)
    model = nn.Sequential(nn.Linear(2, 6), nn.Linear(6, 1, bias=False))
    model[1].weight.data = torch.linalg.pinv(model[0].weight.detach())[:1]
    options = {"labels": {"class": 1, "shade": 2}, "forward": lambda module, batch: module(batch[0])}
    history = profile(model, TensorDataset(inputs, classes, shades), estimators=DecoderEstimator(), **options)
    found, *best = diagnose(history)
    assert (found.kind, found.layer, found.target, found.is_alarm) == ("attribute", "0", "shade", False)
    left = (entropy(np.unique(2 * classes + shades, return_counts=True)[1]) - entropy(classes.bincount())) / np.log(2)
    assert float(re.search(r"holds (\S+) bits about 'shade' beyond", found.text)[1]) == pytest.approx(left, abs=0.05)
    assert "In the later '1' it is down to 0.0" in found.text
    assert "does not show that the model relies on it" in found.text
    assert [(one.kind, one.target) for one in best] == [("best_layer", "class"), ("best_layer", "shade")]
    assert "'1' is as good" in best[0].text or "'0' is as good" in best[0].text
    assert (best[1].layer, "as good" in best[1].text) == ("0", False)
