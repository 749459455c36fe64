"""Turning a symmetric matrix until it is tridiagonal, which is most of the work of finding its eigenvalues."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address
from scipy.linalg import eigvalsh_tridiagonal, solve_triangular

_JOINED = 160


class Tridiagonal:
    """QᵀMQ for an orthogonal Q, from the lower half of a C-contiguous matrix M, which is used up.

    Attributes:
        diagonal: (d,) in M's type.
        beside: (d − 1,) the band on either side of it.
    """

    def __init__(self, matrix: np.ndarray) -> None:
        size = len(matrix)
        diagonal, beside, factors = np.empty((3, size), matrix.dtype)
        work = np.empty(32 * size, matrix.dtype)
        order, room, status = (np.array(number, np.intc) for number in (size, len(work), 0))
        # LAPACK reads by columns, so our lower half is its upper one.
        arguments = np.array(b"U"), order, matrix, order, diagonal, beside, factors, work, room, status
        _sytrd(matrix.itemsize)(*(array.ctypes.data for array in arguments))
        self.diagonal, self.beside, self._factors, self._packed = diagonal, beside[:-1], factors[:-1], matrix

    def eigenvalues(self) -> np.ndarray:
        """M's, increasing, as float64."""
        return eigvalsh_tridiagonal(self.diagonal, self.beside, lapack_driver="sterf").astype(np.float64)

    def reflections(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Q as a product of matrices I − VᵀW on the first units, given as pairs (V, W).

        LAPACK gives single reflections. Joined into large blocks, they apply twice as fast as by its own routine.
        """
        pairs = []
        for stop in range(len(self._factors), 0, -_JOINED):
            ends = np.arange(stop - 1, max(stop - _JOINED, 0) - 1, -1)
            vectors, factors = self._packed[ends + 1, :stop], self._factors[ends]
            vectors[np.arange(stop) > ends[:, None]] = 0
            vectors[np.arange(len(ends)), ends] = 1
            # H₁H₂… = I − VᵀTV, where T⁻¹ = triu(VVᵀ, 1) + diag(1 / factors). A factor may be 0.
            joined = solve_triangular(factors[:, None] * (vectors @ vectors.T), np.diag(factors), unit_diagonal=True)
            pairs.append((vectors, joined @ vectors))
        return pairs


def turned(block: np.ndarray, reflections: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """block · Q, in place."""
    for vectors, joined in reflections:
        first = block[:, : vectors.shape[1]]
        first -= first @ vectors.T @ joined
    return block


@cache
def _sytrd(itemsize: int) -> Any:
    """SciPy's routine, called so that other threads run meanwhile, which its Python wrapper does not allow."""
    address = get_cython_function_address("scipy.linalg.cython_lapack", "ssytrd" if itemsize == 4 else "dsytrd")
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 10)(address)
