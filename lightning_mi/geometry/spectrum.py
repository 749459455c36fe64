"""A layer's singular values, from the smaller of XᵀX and XXᵀ."""

from collections.abc import Callable

import numpy as np

from lightning_mi.geometry.distances import Distances
from lightning_mi.geometry.products import gram, working_type
from lightning_mi.geometry.scatter import Scatter
from lightning_mi.geometry.tridiagonal import Tridiagonal

# On trained layers, float32 moves the small eigenvalues by about this share of the largest.
_USUAL_ERROR = 4e-9
_TOLERANCE = 0.001


def singular_shares(distances: Distances, weights: np.ndarray, scatter: Callable[[], Scatter]) -> np.ndarray:
    """The uncentred rows' singular values over their sum, leaving out those that are 0 but for rounding.

    Squaring loses the smallest ones. So float32 is kept only where its errors cannot move the sum by 0.1%.
    """
    if not distances.points.any():
        return np.zeros(0)
    for dtype in working_type(distances.points.shape, distances.device), np.float64:
        squares = Tridiagonal(_gram(distances, weights, scatter, dtype)).eigenvalues()
        error = max(-squares[0], squares[-1] * (_USUAL_ERROR if dtype == np.float32 else 1e-15))
        values, above = np.sqrt(squares[squares > error]), np.sqrt(np.maximum(squares + error, 0))
        if dtype == np.float64 or above.sum() < (1 + _TOLERANCE) * values.sum():
            break
    return values / values.sum()


def _gram(distances: Distances, weights: np.ndarray, scatter: Callable[[], Scatter], dtype: type) -> np.ndarray:
    points = distances.points
    highest, lowest = points.max(0), points.min(0)
    largest = max(float(highest.max()), -float(lowest.min()), 1e-30 if points.itemsize == 4 else 0)
    factors = np.sqrt(weights) / largest
    if dtype == distances.dtype == np.float32 and len(points) < points.shape[1]:
        # The distances already hold the products between the points.
        matrix = np.empty((len(points), len(points)), dtype)
        for rows, strip in distances.products():
            matrix[rows] = strip * factors[rows, None] * factors
        return matrix
    # A dead unit adds a singular value of exactly 0, which would look like a rounding error.
    alive = np.flatnonzero((highest > 0) | (lowest < 0))
    if dtype == np.float32 and len(points) >= points.shape[1]:
        matrix = scatter().plain_gram(1 / largest)
        return matrix if len(alive) == len(matrix) else matrix[np.ix_(alive, alive)]

    def blocks(rows: slice, units: slice) -> np.ndarray:
        block = points[rows, units] if len(alive) == len(highest) else points[rows].take(alive[units], axis=1)
        return np.multiply(block, factors[rows, None].astype(np.result_type(dtype, block))).astype(dtype, copy=False)

    return gram(blocks, (len(points), len(alive)), distances.device)
