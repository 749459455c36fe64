"""Labels as integer codes."""

from typing import Any

import numpy as np
import pandas as pd
import torch


def label_codes(labels: Any, count: int) -> np.ndarray:
    """Number the classes of `count` labels from 0.

    Labels may be integers, booleans, strings or one-hot rows. Continuous targets become deciles: those are
    floats with over ten values, unless they are whole numbers that look like classes, with under n/4 values.

    >>> label_codes(["b", "a", "b"], 3).tolist()
    [1, 0, 1]
    >>> np.bincount(label_codes(np.linspace(0, 1, 50), 50)).tolist()
    [5, 5, 5, 5, 5, 5, 5, 5, 5, 5]
    """
    values = on_host(labels)
    if values.ndim == 0 or len(values) != count:
        raise ValueError(f"There are {count} samples but labels of shape {values.shape}. Give one per sample.")
    values = values.reshape(count, -1)
    if values.shape[1] != 1 and not is_one_hot(values):
        raise ValueError(
            f"Each sample has {values.shape[1]} labels, which are not one-hot. Give one class or one number "
            "per sample, for instance one column."
        )
    values = values[:, 0] if values.shape[1] == 1 else values.argmax(1)
    missing = np.flatnonzero(pd.isna(values))
    if len(missing):
        raise ValueError(f"Label {missing[0]} is missing (NaN or None). Leave unlabelled samples out.")
    codes, classes = pd.factorize(values, sort=True)
    if values.dtype.kind == "f" and len(classes) > 10 and (4 * len(classes) > count or (classes % 1).any()):
        # Tied values go by their middle rank, so that a target that is mostly at its cap keeps two classes.
        ranks = pd.Series(values, dtype=float).rank().to_numpy() - 1
        codes = pd.factorize(10 * ranks // count, sort=True)[0]
    return codes.astype(np.int64)


def on_host(labels: Any) -> np.ndarray:
    """Labels as a NumPy array, which may share their memory. NumPy has no bfloat16, so floats are widened."""
    if isinstance(labels, torch.Tensor):
        labels = labels.detach().cpu()
        labels = labels.double() if labels.is_floating_point() else labels
    return np.asarray(labels)


def is_one_hot(values: np.ndarray) -> bool:
    """Whether every row of an (n, c) array is a single 1 among zeros."""
    return bool(((values == 0) | (values == 1)).all() and ((values == 1).sum(1) == 1).all())
