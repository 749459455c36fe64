"""What a real event file holds beside the scalars."""

import io
import itertools
import re

import matplotlib.image
import torch
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn

from lightning_mi import BinningEstimator, InformationPlaneCallback, profile
from lightning_mi.tracker.schedule import Schedule
from tests.support.runs import events, fit, loaders


def charts(board):
    """Each chart's title, and the tags that it shows."""
    layout = Layout.FromString(board.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    tags = board.Tags()["scalars"]
    return {
        (category.title, chart.title): {tag for tag in tags if re.match(chart.multiline.tag[0], tag)}
        for category in layout.category
        for chart in category.chart
    }


def test_the_layout_overlays_the_layers_with_the_headlines_first(tmp_path):
    board = events(fit(tmp_path, logger=True).trainer.log_dir)
    shown, layers = charts(board), ("net.1", "net.4", "net.5")
    assert list(shown.values())[:3] == [
        {f"mi_kernel_i_xt/{layer}" for layer in layers},
        {f"mi_decoder_i_ty/{layer}" for layer in layers},
        {"train_loss", "val_loss"},
    ]
    together = {f"mi_dbscan_{quantity}/{layer}" for quantity in ("i_ty", "i_ty_chance") for layer in layers}
    assert {tag.partition("@eps=")[0] for tag in shown["mi: dbscan", "dbscan i_ty"]} == together
    ours = sorted(tag for tags in shown.values() for tag in tags if tag.startswith("mi_"))
    assert ours == sorted(tag for tag in board.Tags()["scalars"] if tag.startswith("mi_"))


def test_two_callbacks_share_one_layout(tmp_path):
    other = InformationPlaneCallback(estimators=BinningEstimator(), prefix="raw")
    shown = charts(events(fit(tmp_path, extra=lambda: [other], logger=True).trainer.log_dir))
    assert {"mi: binning", "raw: binning"} <= {category for category, _ in shown}


def test_the_plane_is_drawn_during_training_and_at_its_end_but_seldom(tmp_path):
    images = events(fit(tmp_path, logger=True, max_epochs=12).trainer.log_dir).Images("mi_information_plane")
    assert images[0].step <= 9
    assert images[-1].step == 119
    assert len(images) < 6
    first, last = (matplotlib.image.imread(io.BytesIO(image.encoded_image_string)) for image in (images[0], images[-1]))
    assert first.std() > 0.05
    assert (first != last).any()


def test_the_default_schedule_thins_out():
    epochs = [epoch for epoch in range(1, 10_001) if Schedule().after_epoch(epoch)]
    assert epochs[:100] == list(range(1, 101))
    assert all(1.02 < later / earlier < 1.04 for earlier, later in itertools.pairwise(epochs[101:]))


def test_a_single_measurement_is_drawn_against_depth(tmp_path):
    profile(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), (torch.randn(40, 4), torch.arange(40) % 2), log_dir=tmp_path)
    assert events(tmp_path).Tags()["images"] == ["mi_depth/probe"]


def test_an_evaluation_adds_its_depth_figure_beside_the_fits_plane(tmp_path):
    run = fit(tmp_path, logger=True, max_epochs=1)
    run.trainer.validate(run.model, loaders(run.model)[1], verbose=False)
    assert sorted(events(run.trainer.log_dir).Tags()["images"]) == ["mi_depth/validate", "mi_information_plane"]
