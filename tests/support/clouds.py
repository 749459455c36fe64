"""Point clouds that trip up approximate distances."""

import numpy as np


def _blobs(rng, n, d, spread=0.1):
    return rng.normal(size=(5, d))[rng.integers(5, size=n)] + spread * rng.normal(size=(n, d))


def _outliers(rng, n, d):
    t = rng.normal(size=(n, d))
    t[:3] = 1e9 + rng.normal(size=(3, d))
    return t


CLOUDS = {
    "noise": lambda rng, n, d: rng.normal(size=(n, d)).astype(np.float32),
    "blobs": lambda rng, n, d: _blobs(rng, n, d).astype(np.float32),
    "duplicates": lambda rng, n, d: rng.normal(size=(n, d)).astype(np.float32)[rng.integers(n // 3, size=n)],
    "offset": lambda rng, n, d: 1e7 + 1e-2 * _blobs(rng, n, d),
    "offset float32": lambda rng, n, d: (1e4 + _blobs(rng, n, d)).astype(np.float32),
    "saturated tanh": lambda rng, n, d: np.tanh(5 * np.sign(_blobs(rng, n, d, 0)) + rng.normal(size=(n, d))).astype(
        np.float32
    ),
    "lattice": lambda rng, n, d: 0.1 * (rng.integers(4, size=(n, d)) * (rng.random((n, d)) < 3 / d)),
    "dead relu": lambda rng, n, d: np.maximum(rng.normal(size=(n, d)) - 2, 0).astype(np.float32),
    "outliers": _outliers,
    "huge": lambda rng, n, d: (1e30 * _blobs(rng, n, d)).astype(np.float32),
    "tiny": lambda rng, n, d: (1e-30 * _blobs(rng, n, d)).astype(np.float32),
}
