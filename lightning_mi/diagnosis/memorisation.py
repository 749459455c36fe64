"""Memorisation: a layer that tells the labels of training samples far better than those of others."""

import re

import numpy as np

from lightning_mi.diagnosis.evidence import Curves, Evidence
from lightning_mi.diagnosis.finding import Finding, bits, quoted

# The least gap between the splits, as a share of what the training split shows, and as a share of H(Y).
_OF_TRAINING, _OF_ENTROPY = 1 / 3, 0.15
# A decoder with fewer rows for each class may read nothing where there is much.
_ROWS_PER_CLASS = 10


def is_training(split: str) -> bool:
    """Whether a split's name says that the model was trained on it.

    >>> [is_training(name) for name in ("train", "Training set", "clean_train", "train_2", "val", "untrained")]
    [True, True, True, True, False, False]
    """
    return bool(re.search(r"(?<![a-z])train(ing|set)?(?![a-z])", split.lower()))


def memorisation(train: Evidence, held_out: list[Evidence]) -> Finding | None:
    """Every held-out split must lag, since one that alone does is data of another kind. The least gap is reported."""
    gaps = [_widest_gap(train, other) for other in held_out if train.main in other.targets]
    found = [gap for gap in gaps if gap]
    return min(found, key=lambda gap: (gap[1].is_alarm, gap[0]))[1] if found and len(found) == len(gaps) else None


def _widest_gap(train: Evidence, other: Evidence) -> tuple[float, Finding] | None:
    target = train.main
    if target is None or not (train.targets[target] > 0 and other.targets[target] > 0):
        return None
    seen = train.current("i_ty", target)
    unseen = next((one for one in other.all_curves("i_ty", target) if one.estimator == seen.estimator), None)
    if unseen is None:
        return None
    entropy, candidates = train.targets[target], []
    least = max(_OF_ENTROPY * entropy, train.noise + other.noise)
    # A decoder reads less from fewer rows, so a smaller split is given its greater noise as well.
    handicap, proven = max(other.noise - train.noise, 0), _proven(other, unseen)
    for layer in (layer for layer in seen.latest() if layer in unseen.latest()):
        # The splits may differ in H(Y), and in how hard they are even for the untrained model.
        gap = seen.layers[layer] - proven[layer] * entropy / other.targets[target]
        if other.steps[0] == 0 and len(gap) > 1:
            gap = gap - np.fmax(gap[0], 0)
        is_wide = gap > np.fmax(least, _OF_TRAINING * seen.layers[layer]) + handicap
        if is_wide[-1]:
            after = max(np.flatnonzero(~is_wide & ~np.isnan(gap)), default=-1) + 1
            candidates.append((gap[-1], layer, int(after + is_wide[after:].argmax())))
    if not candidates:
        return None
    width, layer, began = max(candidates, key=lambda one: one[0])
    evidence = (
        f"layer {quoted(layer)} holds {bits(seen.layers[layer][-1])} of the "
        f"{entropy:.2f} bits of {train.named(target)} on split {quoted(train.split)}, but only "
        f"{bits(unseen.layers[layer][-1])} on {quoted(other.split)} ({seen.estimator} I(T;Y))."
    )
    if other.rows < min(train.rows / 2, _ROWS_PER_CLASS * 2**entropy) and np.isnan(other.floor[-1]):
        text = (
            f"The model may or may not have memorised training samples: {evidence} A decoder also reads less from "
            f"{other.rows:,} rows than from {train.rows:,}. Compare the model's own loss on the two splits, or give "
            f"{quoted(other.split)} more rows."
        )
        return width, Finding("caution", other.split, layer, float(train.epochs[-1]), text, target)
    text = f"The model has memorised training samples: {evidence}"
    if began:
        text += f" The gap has been wide since {train.when(began)}."
    text += f" It would look the same if {quoted(other.split)} were data of another kind."
    return width, Finding("memorisation", other.split, layer, float(train.epochs[began]), text, target)


def _proven(split: Evidence, curves: Curves) -> dict[str, np.ndarray]:
    """By layer, the most that it, a later layer or the model's own loss shows, since no layer adds information.

    From few rows, a decoder reads a wide early layer far worse than the output. The loss needs no decoder at all.
    """
    proven, most = {}, split.floor
    for layer, values in reversed(curves.layers.items()):
        most = np.fmax(most, values)
        proven[layer] = np.where(np.isnan(values), np.nan, most)
    return proven
