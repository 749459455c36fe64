"""Codes for the patches of binary images."""

from numbers import Integral
from typing import Any

import numpy as np

from lightning_mi.discrete.symbols import to_array


def patch_codes(images: Any, size: int = 3) -> np.ndarray:
    """One integer for every overlapping size × size patch: its pixels in reading order, as binary digits.

    Args:
        images: (n, height, width) of 0 and 1, such as `images > 0`.
        size: From 1 to 8.

    Returns:
        (n, height − size + 1, width − size + 1), in the smallest unsigned type that holds size² bits.

    >>> patch_codes([[[1, 0, 1], [0, 1, 1]]], size=2).tolist()
    [[[9, 7]]]
    """
    array = to_array(images, "images")
    if array.ndim != 3:
        raise ValueError(f"images must have shape (n, height, width), not {array.shape}.")
    largest = min(8, *array.shape[1:])
    if not isinstance(size, Integral) or not 1 <= size <= largest:
        raise ValueError(f"size must be a whole number from 1 to {largest} for these images, not {size!r}.")
    if array.dtype != bool:
        if not ((array == 0) | (array == 1)).all():
            raise ValueError("images must hold only 0 and 1. Binarise them first, as with images > 0.")
        array = array == 1
    height, width = array.shape[1] - size + 1, array.shape[2] - size + 1
    codes = np.zeros((len(array), height, width), np.min_scalar_type(2 ** int(size * size) - 1))
    for top, left in np.ndindex(size, size):
        codes <<= 1
        codes |= array[:, top : top + height, left : left + width]
    return codes
