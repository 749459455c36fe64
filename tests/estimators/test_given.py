"""I(T;S | Y) against closed forms, where the stamp S agrees with the class Y nine times in ten."""

import numpy as np
import pytest
from scipy.special import softmax

from lightning_mi import DecoderEstimator, measure

COUNT = 1000


def conditional(t, stamp, y, **options):
    return measure(t, stamp, DecoderEstimator(), given=y, **options)["decoder"]["i_ty_conditional"]


def stamped(classes, stamps):
    """The classes, the stamps, each row's true log chances of all stamps given its class, and some noise."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=COUNT)
    stamp = (y + np.where(rng.random(COUNT) < 0.9, 0, rng.integers(1, stamps, size=COUNT))) % stamps
    logs = np.log(np.where(np.eye(stamps)[y % stamps] > 0, 0.9, 0.1 / (stamps - 1)))
    return y, stamp, logs, lambda t, size=0.1: t + size * rng.normal(size=t.shape)


def loss(logs, stamp):
    return -np.log2(softmax(logs, axis=1)[np.arange(COUNT), stamp]).mean()


@pytest.mark.parametrize(("classes", "stamps"), [(2, 2), (10, 10), (60, 4)])
@pytest.mark.parametrize("groups", [None, np.arange(COUNT) // 10])
def test_it_is_0_for_the_given_label_and_the_rest_of_the_entropy_for_the_stamp(classes, stamps, groups):
    y, stamp, logs, noisy = stamped(classes, stamps)
    found = measure(noisy(np.eye(classes)[y]), stamp, DecoderEstimator(), given=y, groups=groups)["decoder"]
    assert found["i_ty"] > 0.4
    assert abs(found["i_ty_conditional"]) < 0.01
    assert conditional(noisy(np.eye(stamps)[stamp]), stamp, y, groups=groups) == pytest.approx(
        loss(logs, stamp), abs=0.04
    )


def test_a_layer_that_knows_which_classes_are_alike_gains_nothing_by_it():
    y, stamp, _, noisy = stamped(200, 4)
    assert conditional(noisy(np.eye(4)[y % 4]), stamp, y) < 0.03


@pytest.mark.parametrize("holds_class", [False, True])
def test_a_noisy_stamp_is_within_reach_of_the_truth(holds_class):
    y, stamp, logs, noisy = stamped(4, 4)
    t = noisy(2 * np.eye(4)[stamp], 1)
    truth = loss(logs, stamp) - loss(logs + 2 * t, stamp)
    t = np.hstack([t, noisy(np.eye(4)[y])]) if holds_class else t
    assert truth - 0.06 < conditional(t, stamp, y) < truth + 0.01


def test_what_shows_only_together_with_the_given_label():
    rng = np.random.default_rng(0)
    y, stamp = rng.integers(2, size=(2, COUNT))
    found = measure((y ^ stamp) + rng.normal(size=COUNT) / 20, stamp, DecoderEstimator(), given=y)["decoder"]
    assert (found["i_ty"], found["i_ty_conditional"]) == pytest.approx((0, 1), abs=0.01)


def test_rows_without_the_given_label_are_not_scored():
    y, stamp, _, noisy = stamped(4, 4)
    assert abs(conditional(noisy(np.eye(4)[y]), stamp, np.where(np.arange(COUNT) % 2, y, np.nan))) < 0.01


def test_a_target_that_the_given_label_decides_has_nothing_left():
    y, _, _, noisy = stamped(10, 2)
    assert abs(conditional(noisy(np.eye(10)[y]), y % 2, y)) < 0.001
    assert conditional(np.zeros(COUNT), y % 2, y) == 0
    with pytest.raises(ValueError, match="Pass y too"):
        measure(y, given=y)
