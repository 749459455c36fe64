"""Labels as integer codes."""

from typing import Any

import numpy as np
import pandas as pd
import torch

# The class of a row that has no label.
UNLABELLED = -1


def label_codes(labels: Any, count: int) -> np.ndarray:
    """Number the classes of `count` labels from 0.

    Labels may be integers, booleans, strings, or rows of class probabilities, which count as their likeliest
    class. Continuous targets become deciles: those are floats with over ten values, unless they are whole numbers
    that look like classes, with under n/4 values.

    >>> label_codes(["b", "a", "b"], 3).tolist()
    [1, 0, 1]
    >>> np.bincount(label_codes(np.linspace(0, 1, 50), 50)).tolist()
    [5, 5, 5, 5, 5, 5, 5, 5, 5, 5]
    """
    values = _one_each(labels, count)
    missing = np.flatnonzero(pd.isna(values))
    if len(missing):
        raise ValueError(f"Label {missing[0]} is missing (NaN or None). Leave unlabelled samples out.")
    codes, classes = pd.factorize(values, sort=True)
    if values.dtype.kind == "f" and len(classes) > 10 and (4 * len(classes) > count or (classes % 1).any()):
        # Tied values go by their middle rank, so that a target that is mostly at its cap keeps two classes.
        ranks = pd.Series(values, dtype=float).rank().to_numpy() - 1
        codes = pd.factorize(10 * ranks // count, sort=True)[0]
    return codes.astype(np.int64)


def partial_codes(labels: Any, count: int, taken: np.ndarray | None = None) -> np.ndarray:
    """`label_codes`, with `UNLABELLED` for a label that is missing or that is not `taken`.

    >>> partial_codes([7.0, float("nan"), -1.0], 3).tolist()
    [1, -1, 0]
    """
    values, codes = _one_each(labels, count), np.full(count, UNLABELLED, np.int64)
    known = ~pd.isna(values) & (True if taken is None else taken)
    if known.any():
        codes[known] = label_codes(values[known], int(known.sum()))
    return codes


def group_codes(groups: Any, count: int) -> np.ndarray:
    """Number the groups of `count` rows from 0. Any values may name them, and each row of a table is one name.

    >>> group_codes([0.25, 1e9, 0.25], 3).tolist(), group_codes([["a", 1], ["a", 2], ["a", 1]], 3).tolist()
    ([0, 1, 0], [0, 1, 0])
    """
    values = on_host(groups)
    if values.ndim == 0 or len(values) != count:
        raise ValueError(f"There are {count} rows but groups of shape {values.shape}. Give one group for each row.")
    columns = np.stack([pd.factorize(column, sort=True)[0] for column in values.reshape(count, -1).T], 1)
    if (missing := np.flatnonzero((columns < 0).any(1))).size:
        raise ValueError(f"The group of row {missing[0]} is missing (NaN or None). Give it a group of its own.")
    return np.unique(columns, axis=0, return_inverse=True)[1].reshape(-1).astype(np.int64)


def on_host(labels: Any) -> np.ndarray:
    """Labels as a NumPy array, which may share their memory. NumPy has no bfloat16, so floats are widened."""
    if isinstance(labels, torch.Tensor):
        labels = labels.detach().cpu()
        labels = labels.double() if labels.is_floating_point() else labels
    if np.ma.is_masked(labels):
        return labels.astype(float if labels.dtype.kind in "biuf" else object).filled(np.nan)
    values = np.asarray(labels)
    # Beside strings, NumPy would turn NaN into the class "nan".
    if values.dtype.kind in "US" and not isinstance(labels, np.ndarray):
        return mixed if pd.isna(mixed := np.asarray(labels, object)).any() else values
    return values


def is_distribution(values: np.ndarray) -> bool:
    """Whether the rows of an (n, c) array are class probabilities. Some may be all 0 or NaN, for no label."""
    if values.dtype.kind not in "biuf":
        return False
    rows = values[np.nan_to_num(values).any(1)]
    # The tolerance is for smoothed labels in bfloat16.
    return bool(len(rows) and (rows >= 0).all() and (abs(rows.sum(1) - 1) < 0.01).all())


def likeliest(values: np.ndarray) -> np.ndarray:
    """The likeliest class of each row of probabilities, or NaN for a row without any."""
    known = np.nan_to_num(values).any(1)
    return values.argmax(1) if known.all() else np.where(known, values.argmax(1), np.nan)


def _one_each(labels: Any, count: int) -> np.ndarray:
    values = on_host(labels)
    if values.ndim == 0 or len(values) != count:
        raise ValueError(f"There are {count} samples but labels of shape {values.shape}. Give one per sample.")
    values = values.reshape(count, -1)
    if values.shape[1] != 1 and not is_distribution(values):
        raise ValueError(
            f"Each sample has {values.shape[1]} labels, which are not one-hot or probabilities. Give one class or "
            "one number per sample, for instance one column."
        )
    return values[:, 0] if values.shape[1] == 1 else likeliest(values)
