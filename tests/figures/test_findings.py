from lightning_mi.figures.findings import findings
from lightning_mi.figures.tracks import Track


def said(history):
    return findings(Track({"run": history}, "val"))


def test_compression_is_the_fall_from_the_peak_and_never_from_saturation_alone(written):
    curves = {"a": [3, 6, 2.5], "b": [(8,), 5, 6], "c": [3, 3.1, 3], "d": [5, 6, (0,)], "e": [5, 1, None]}
    history = written({layer: {"kernel/i_xt": values} for layer, values in curves.items()})
    assert said(history)["Compression"] == [
        "a compressed by 3.50 bits: kernel I(X;T) fell from 6.00 at epoch 1 to 2.50 at the end.",
        "b compressed by at least 2.00 bits: kernel I(X;T) fell from 8.00 at epoch 0 to 6.00 at the end.",
        "c did not compress: kernel I(X;T) ends within 0.25 bits of its peak.",
        "Nothing can be said of d and e: the last kernel I(X;T) is saturated or missing.",
    ]


def test_the_advice_names_an_estimator_that_is_clear_on_those_layers(written):
    series = {"binning/i_xt": [4, (8,), (8,)], "kernel/i_xt": [(8,), 3, 3], "dbscan_sweep/i_xt": [3, 3, 3]}
    assert said(written({"a": series | {"binning/i_ty": [(1,)] * 3}}))["Saturation"] == [
        "binning I(X;T) is saturated on a (67% of measurements). Use dbscan_sweep instead.",
        "kernel I(X;T) is saturated on a (33% of measurements). Use dbscan_sweep instead.",
        "binning I(T;Y) is saturated on a (100% of measurements). Measure again with the decoder estimator.",
    ]


def test_disagreement_leaves_saturated_estimates_out(written):
    falling = {"kernel/i_xt": [5, 4, 3]}
    layers = {
        "a": falling | {"binning/i_xt": [2, 4, 6], "layer/scale": [1, 5, 12]},
        "b": falling | {"binning/i_xt": [2, 4, (8,)]},
        "c": falling | {"binning/i_xt": [6, 5, 4.5]},
        "d": falling | {"binning/i_xt": [7, 5, 1]},
    }
    assert said(written(layers))["Agreement"] == [
        "Estimators disagree on a: compression shows in kernel (2.00 bits), but not in binning (0.00). "
        "Its scale changed 12-fold, which a fixed radius or bin follows.",
        "Estimators agree that d compressed, but not by how much: kernel (2.00 bits) and binning (6.00 bits).",
        "The unsaturated estimates of I(X;T) agree on whether c compressed.",
    ]


def test_one_measurement_and_label_information_above_input_information(written):
    sentences = said(written({"a": {"kernel/i_xt": [0.5], "decoder/i_ty": [0.9]}}, [0]))["Depth"]
    assert "one measurement" in sentences[0]
    assert sentences[2] == "decoder I(T;Y) is highest on a, with 0.90 bits."
    assert sentences[3].startswith("I(T;Y) exceeds I(X;T) on a.")


def test_the_highest_layer_is_never_a_saturated_one(written):
    history = written({"a": {"kernel/i_xt": [(8,)]}, "b": {"kernel/i_xt": [5]}, "c": {"kernel/i_xt": [2]}}, [0])
    assert said(history)["Depth"][1] == (
        "kernel I(X;T) is highest on b, with 5.00 bits, and 2.00 on c. Saturated layers are left out."
    )


def test_a_run_without_epochs_is_told_in_steps(written):
    history = written({"a": {"kernel/i_xt": [3, 6, 2], "decoder/i_ty": [0.2, 1, 1]}}, [0, 50, 100])
    history.clock = "step"
    assert said(history)["Compression"] == [
        "a compressed by 4.00 bits: kernel I(X;T) fell from 6.00 at step 50 to 2.00 at the end.",
        "a ends with 1.00 of the label's 1.00 bits, from 0.20 at step 0 (decoder I(T;Y)).",
    ]
