"""Whether a few rows of huge norm, such as attention sinks, outweigh all the others."""

import numpy as np

from lightning_mi.estimators.layer import Layer

_HUGE, _FEW = 8, 0.05


def is_outweighed(layer: Layer) -> bool:
    """Whether at most 5% of the rows have over 8 times the median norm, and yet most of the sum of squares.

    >>> t = np.ones((100, 3))
    >>> is_outweighed(Layer(t)), is_outweighed(Layer(t * np.r_[30, np.ones(99)][:, None]))
    (False, True)
    """

    def compute() -> bool:
        squares = np.einsum("ij,ij->i", layer.t, layer.t)
        median = np.median(squares)
        huge = squares > _HUGE**2 * median
        return bool(median > 0 and huge.mean() <= _FEW and squares[huge].sum() > squares[~huge].sum())

    return layer.shared("outweighed", compute)
