"""Input checks that the scikit-learn estimators share."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from lightning_mi.discrete.symbols import check_lengths, to_array, to_table


def read_features(estimator: BaseEstimator, X: Any, *, reset: bool) -> np.ndarray:
    """X as an (n, d) array. Its width and column names are recorded (`reset`) or compared."""
    array = check_array(to_array(X, "X"), dtype=None, ensure_all_finite=False, estimator=estimator)
    validate_data(estimator, X if hasattr(X, "columns") else array, skip_check_array=True, reset=reset)
    return array


def read_labels(estimator: BaseEstimator, y: Any, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each sample's place among them."""
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    array = column_or_1d(to_array(y, "y"), warn=True)
    check_lengths(X=features, y=array)
    if array.dtype == object:
        to_table(array, "y")
        if len({isinstance(label, str) for label in array}) > 1:
            raise ValueError("y mixes strings with other labels, so the classes cannot be sorted. Use one kind.")
        if not isinstance(y, np.ndarray):
            # Categorical and nullable integers arrive as objects, which scikit-learn's scores refuse.
            array = to_array(array.tolist(), "y")
    check_classification_targets(array)
    return np.unique(array, return_inverse=True)
