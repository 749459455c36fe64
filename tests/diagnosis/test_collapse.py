import pytest

from benchmarks.alarms import growing
from lightning_mi import History, diagnose
from lightning_mi.diagnosis import CollapseWatch

FALLING, FULL = [25, 6, 1.4, 1.02], [25, 20, 22, 24]
SINKING, NOISE = {"rank": [25, 6, 2, 1.3], "x": [7, 5, 3, 2]}, {"x": [0.01, 0, 0, 0], "random": True}
SHRINKING = {"rank": FULL, "scale": [0.3, 0.5, 0.2, 0.1], "x": [7, 7, 6, 5]}


def collapses(history):
    return [finding for finding in diagnose(history) if finding.kind == "collapse"]


def test_a_collapse_gives_its_layer_its_start_and_its_evidence_and_is_not_called_compression(written):
    body = {"rank": [40, 20, 9, 6], "x": [7, 6, 4, 2], "y": [2.5, 2.5, 2.4, 2.4]}
    z = {"rank": FALLING, "x": [7, 5, 2, 1], "y": [2, 2.1, 1.5, 0.4]}
    collapse, best = diagnose(written(val={"body": body, "z": z, "p": {"rank": [9, 5, 1.8, 1.1]}}))
    assert (collapse.kind, collapse.split, collapse.layer, collapse.epoch) == ("collapse", "val", "z", 2)
    assert collapse.text == (
        "Layer 'z' has been collapsed since epoch 2: its effective rank fell from 25.0 at epoch 0 to 1.02, of 32 "
        "units, and I(T;Y) fell from 2.10 to 0.40 bits. 'p' has collapsed too."
    )
    assert collapse.is_alarm
    assert (best.kind, best.layer, best.is_alarm) == ("best_layer", "body", False)


COLLAPSED = {
    "while I(X;T) rises": {"z": {"rank": FALLING, "x": [0.2, 1, 1.5, 1.9]}},
    "with the label still in its last digits": {"z": {"rank": FALLING, "y": [2.4, 2.4, 2.4, 2.3]}},
    "past the peak of the label": {"z": {"rank": FALLING, "y": [1.2, 1.85, 1.6, 1.45]}},
    "a wide layer": {"z": {"rank": [400, 60, 9, 3.5], "width": 2048}},
    "dead units, without a rank": {"z": {"scale": [1, 3, 0, 0]}},
    "a dead head of one unit": {"z": {"scale": [1, 3, 0, 0], "rank": [1] * 4, "width": 1}},
    "vanishing": {"z": {"scale": [1, 0.1, 1e-2, 1e-5], "rank": FULL}},
    "shrinking and forgetting": {"z": {"scale": [1, 0.5, 0.1, 0.03], "y": [2, 1.5, 1, 0.5]}},
    "beside a probe that works": {"z": {"rank": FALLING}, "probe": {"rank": [5, 6, 7, 7], "floor": [0, 1, 2, 2]}},
    "before a narrow head": {"z": {"rank": FALLING, "y": [0.5, 0.8, 0.3, 0]}, "out": {"rank": [1] * 4, "width": 1}},
    "a classifier that has lost the label": {"z": {"rank": FALLING, "y": [1, 3, 1, 0.1], "floor": [0, 2.9, 0, 0]}},
    "under augmentation": {"z": {"rank": [(one,) for one in FALLING], "random": True}},
    "a mean that its noise drowns": {"z": SHRINKING, "sample": NOISE, "out": {"x": [5] * 4, "random": True}},
    "a mean and a log-variance in one": {"z": SHRINKING | {"width": 64}, "sample": NOISE},
    "before the features that a binary probe reads": {
        "z": SINKING | {"y": [0.8] * 4},
        "features": {"rank": FULL, "y": [0.9] * 4},
        "probe": {"rank": [1.5] * 4, "width": 2, "floor": [0, 0.5, 0.7, 0.8]},
    },
    "before features that are poor themselves": {"z": SINKING, "features": {"rank": [30, 9, 5, 4.2]}},
    "fading, and a narrow output with it": {
        "z": SINKING | {"scale": [1, 0.5, 0.1, 0.05]},
        "out": {"scale": [1, 1, 0.5, 0.3], "width": 1},
    },
    "after the probe": {"probe": {"rank": [7] * 4, "y": [2, 3, 3, 3], "floor": [0, 2, 2, 2]}, "z": SINKING},
    "shrinking on data of one factor": {"z": {"rank": [5, 3, 2, 1.2], "scale": [1, 1, 0.5, 0.3]}},
    "by a renamed estimator": {"z": {"mine/effective_rank": FALLING}},
}
HEALTHY = {
    "neural collapse": {"z": {"rank": [25, 15, 11, 9], "y": [2, 3, 3.2, 3.3]}},
    "a line that has learnt the label": {"z": {"rank": FALLING, "y": [1, 2, 2.4, 2.5]}},
    "what feeds a narrow head": {"z": {"rank": FALLING}, "out": {"rank": [1.5, 1.2, 1, 1], "width": 2}},
    "what feeds a head of four": {"z": {"rank": [400, 60, 9, 4], "width": 512}, "out": {"rank": [3] * 4, "width": 4}},
    "three units": {"z": {"rank": [2.9, 2, 1.2, 1.05], "width": 3}, "out": {"rank": FULL}},
    "low from the start": {"z": {"rank": [1.05, 1.04, 1.02, 1.02]}},
    "a head that starts at zero": {"z": {"rank": [0, 0, 1.1, 1.5], "scale": [0, 0, 0.01, 0.1]}},
    "a side layer of low rank": {"log_variance": {"rank": [8, 4, 2, 1.6]}, "out": {"rank": FULL}},
    "a model whose loss is good": {"z": {"rank": FALLING, "y": [1, 2, 1, 0.5]}, "model": {"floor": [0, 0.5, 1, 1.2]}},
    "a language model on the tokens' frequencies": {"z": {"rank": FALLING, "y": [0.33] * 4, "floor": [0] * 4}},
    "a mean that outgrows its noise": {"z": SHRINKING | {"scale": [0.3, 0.1, 1, 2]}, "sample": NOISE},
    "a log-variance that is nearly constant": {
        "z": {"rank": FALLING, "scale": [1, 0.5, 0.2, 0.2]},
        "sample": {"rank": FULL, "x": [0, 1, 2, 2], "random": True},
    },
    "fading before a narrow output that grows": {
        "z": SINKING | {"scale": [1, 0.5, 0.1, 0.05]},
        "out": {"scale": [1, 2, 3, 4], "width": 1},
    },
    "a side branch that has learnt the label": {"z": SINKING | {"y": [1, 2, 3, 3]}, "out": {"rank": FULL}},
    "saturated": {"z": {"rank": [25, 6, (1.1,), (1.02,)]}},
    "recovered": {"z": {"rank": [25, 1.02, 1.02, 12], "scale": [1, 0, 0, 2]}},
    "back from an explosion": {"z": {"scale": [1, 1e6, 10, 2]}},
}


@pytest.mark.parametrize("name", COLLAPSED)
def test_collapse(written, name):
    assert [finding.layer for finding in collapses(written(val=COLLAPSED[name]))] == ["z"]


@pytest.mark.parametrize("name", HEALTHY)
def test_no_collapse(written, name):
    assert not collapses(written(val=HEALTHY[name]))


GROWN = {"rank": [4, 5, 2, 1.2], "scale": [0.2, 1, 4, 5], "x": [3, 3, 2.5, 2.3]}
DOUBTFUL = {
    "the output on data of low rank": ({"h": {"rank": [6, 6, 4, 3]}, "z": GROWN}, "rank fell from 5.0"),
    "the output on noisy data of one factor": ({"h": {"rank": FULL, "x": [3.5] * 4}, "z": GROWN}, "rank fell from 5.0"),
    "a projector or the body of a binary classifier": (
        {"z": SINKING | {"y": [0.8, 0.8, 0.8, 0.7]}, "out": {"rank": [1] * 4, "width": 1, "y": [0.1, 0.5, 0.8, 0.9]}},
        "rank fell from 25.0",
    ),
    "an embedding that gained some of the label": (
        {"h": {"rank": FULL, "y": [0.9] * 4}, "z": SINKING | {"y": [0.4, 0.6, 0.7, 0.75]}},
        "rank fell from 25.0",
    ),
    "a branch that gained the label": (
        {"z": SINKING | {"y": [0.4, 0.6, 0.8, 0.9]}, "probe": {"rank": FULL, "floor": [0, 0.5, 0.7, 0.8]}},
        "rank fell from 25.0",
    ),
    "a layer that shrank": ({"z": SHRINKING | {"scale": [1, 0.5, 0.1, 0.02]}}, "shrank from 1 to 0.02"),
    "a generator or a decoder": ({"h": SHRINKING | {"width": 5}, "z": NOISE}, "all noise"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_what_may_be_a_collapse_is_neither_an_alarm_nor_compression(written, name):
    layers, seen = DOUBTFUL[name]
    [found] = [one for one in diagnose(written(entropy=1.0, val=layers)) if one.kind != "best_layer"]
    assert (found.kind, found.layer, found.is_alarm) == ("caution", "z", False)
    assert seen in found.text
    assert "check whether" in found.text.lower()


def test_the_same_fall_of_rank_is_a_collapse_if_the_data_are_rich(written):
    assert collapses(written(val={"h": {"rank": FULL, "x": [7] * 4}, "z": GROWN}))


def test_a_binary_classifier_whose_last_features_are_the_best_has_compressed(written):
    layers = {"z": SINKING | {"y": [0.88, 0.9, 0.9, 0.9]}, "out": {"rank": [1] * 4, "width": 1}}
    assert [one.kind for one in diagnose(written(entropy=1.0, val=layers))] == ["best_layer", "compression"]


def test_without_labels_a_layer_that_shrank_or_a_run_with_a_fading_branch_has_not_compressed(written):
    assert not diagnose(written(entropy=None, val={"z": SHRINKING}))
    body, branch = {"rank": FULL, "x": [7, 6, 5, 4]}, {"rank": [40, 20, 9, 3]}
    assert [one.kind for one in diagnose(written(entropy=None, val={"body": body}))] == ["compression"]
    assert not diagnose(written(entropy=None, val={"branch": branch, "body": body}))


def test_a_pretrained_layer_that_keeps_two_classes_on_a_line_has_not_collapsed(written):
    layers = {"z": {"rank": FALLING, "y": [0.95] * 4}}
    assert not collapses(written(entropy=1.0, val=layers))
    assert collapses(written(entropy=3.32, val=layers))


def test_a_collapse_that_is_under_way_is_not_called_compression(written):
    layers = {"z": {"rank": [48, 12, 3], "x": [7, 3, 1], "y": [1.2, 1.8, 1.55]}}
    assert [finding.kind for finding in diagnose(written(val=layers))] == ["best_layer"]
    layers["z"]["y"][-1] = 3
    assert [finding.kind for finding in diagnose(written(val=layers))] == ["best_layer", "compression"]


def test_every_split_must_show_it(written):
    dead, alive = {"z": {"rank": FALLING}}, {"z": {"rank": FULL}}
    assert not collapses(written(val=alive, noise=dead))
    assert "on split 'val'" in collapses(written(train=dead, val=dead))[0].text


def test_one_measurement_is_a_collapse_only_if_the_model_is_known_to_be_trained(written):
    layers = {"z": {"rank": [1.02]}}
    assert "effective rank is 1.02" in collapses(written(steps=[5000], val=layers))[0].text
    [caution] = diagnose(written(val=layers))
    assert (caution.kind, caution.is_alarm) == ("caution", False)
    assert "untrained" in caution.text


def announcements(history):
    watch = None
    return [len((watch := watch or CollapseWatch(so_far)).update()) for so_far in growing(history)]


def test_it_is_announced_once_and_again_after_a_recovery(written):
    assert announcements(written(val={"z": {"rank": [25, 1.1, 1.0, 12, 1.0]}})) == [0, 1, 0, 0, 1]


def test_a_dip_in_the_first_steps_is_not_announced_but_one_that_lasts_is(written):
    steps = [0, 16, 64, 128]
    assert announcements(written(steps=steps, val={"z": {"rank": [25, 1.1, 1.2, 9]}})) == [0, 0, 0, 0]
    assert announcements(written(steps=steps, val={"z": {"rank": [25, 1.1, 1.2, 1.1]}})) == [0, 0, 0, 1]


def test_the_watch_reads_each_measurement_once_and_ends_where_diagnose_does(written, monkeypatch):
    history, read, columns, watch = written(val={"z": {"rank": [*FULL, *FALLING]}}), [], History.columns, None

    def counting(self, start=0):
        read.append(len(self) - start)
        return columns(self, start)

    for so_far in growing(history):
        with monkeypatch.context() as patch:
            patch.setattr(History, "columns", counting)
            (watch := watch or CollapseWatch(so_far)).update()
    assert read == [1] * 8
    assert list(watch.collapsed.values()) == collapses(history)
