import numpy as np
import pytest

from lightning_mi import History, figures
from lightning_mi.figures.series import FLOOR_NAME
from lightning_mi.history import LayerReading, Value
from tests.figures.test_figures import line, render, texts

FLOORS = [-0.5, 1.0, 2.5]


@pytest.fixture
def history():
    """Two targets of different H(Y), and a loss that proves nothing at first."""
    history = History()
    history.describe("val", 256, 3.0, targets={"digit": 3.0, "$stamp": 1.0})
    for epoch, floor in enumerate(FLOORS):
        readings = {}
        for depth, name in enumerate(["a", "b"]):
            own = {("kernel", "i_xt"): Value(5 + depth), ("decoder", "i_ty"): Value(epoch + depth / 2)}
            stamp = {("decoder", "i_ty"): Value(0.9 - depth / 2), ("decoder", "i_ty_conditional"): Value(epoch / 10)}
            readings[name] = LayerReading(own, 3, further={"$stamp": LayerReading(stamp)})
        readings["model"] = LayerReading({("loss", "i_ty_floor"): Value(floor)})
        history.record(epoch, epoch, {"val": readings})
    return history


def lines(ax, label):
    return [list(one.get_ydata()) for one in ax.lines if one.get_label() == label and one.get_visible()]


def test_the_main_target_is_the_default_and_another_has_its_own_ceiling(history):
    ax = figures.plane(history).axes[0]
    assert line(ax, "b")[:, 1].tolist() == [0.5, 1.5, 2.5]
    assert (ax.get_ylabel(), "H(Y) = 3.00" in texts(ax)) == ("I(T;Y), decoder (bits)\nY = digit", True)
    for draw in figures.plane, figures.curves, figures.depth, figures.grid:
        figure = draw(history, target="$stamp")
        render(figure)
        assert "H(Y) = 1.00" in texts(figure)
        assert FLOOR_NAME not in texts(figure)
    assert lines(figures.curves(history, "decoder", target="$stamp").axes[0], "b") == [[0.4] * 3]
    with pytest.raises(ValueError, match=r"No target matches 'colour'. There are: digit, \$stamp"):
        figures.plane(history, target="colour")


def test_depth_shows_targets_together_and_what_needs_none_once(history):
    across, up, given = figures.depth(history, target="*").axes
    assert lines(across, "epoch 2") == [[5, 6]]
    assert lines(up, "epoch 2") == [[2, 2.5], [0.9, 0.4]]
    assert lines(given, "epoch 2") == [[0.2, 0.2]]
    assert {"H(digit) = 3.00", "H($stamp) = 1.00", "digit, epoch 2", "$stamp, epoch 2"} <= set(texts(up.figure))


def test_conditional_information_finds_its_target(history):
    for figure in (
        figures.curves(history, "decoder/i_ty_conditional"),
        figures.plane(history, y="decoder/i_ty_conditional"),
        figures.grid(history, "i_ty_conditional"),
    ):
        assert lines(figure.axes[0], "a") == [[0, 0.1, 0.2]]
        assert figure.axes[0].get_ylabel().endswith("Y = $stamp")


def test_what_the_loss_proves_is_a_labelled_line_and_no_layer(history):
    plane, curves, depth = figures.plane(history), figures.curves(history), figures.depth(history)
    assert lines(plane.axes[0], FLOOR_NAME) == [[2.5, 2.5]]
    assert [lines(ax, FLOOR_NAME) for ax in curves.axes] == [[], [np.clip(FLOORS, 0, None).tolist()]]
    assert [lines(ax, FLOOR_NAME) for ax in depth.axes] == [[], [[1, 1], [2.5, 2.5]]]
    for figure in plane, curves, depth:
        assert FLOOR_NAME in texts(figure)
    for figure in plane, curves, depth, figures.grid(history):
        assert not any(text.startswith("model") for text in texts(figure))
