"""What a bottleneck returns."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class Bottleneck:
    """The best encoder found for one β. Clusters stand from the largest to the smallest.

    Attributes:
        beta: What a bit about Y is worth, in bits about X.
        i_xt: I(X;T) in bits, which is H(T) for the deterministic form.
        i_ty: I(T;Y) in bits.
        converged: Whether every start settled within `max_iter` rounds.
        iterations: The rounds that the best start took; 0 if none beat a single cluster.
        encoder: (|X|, K) q(t|x), a row for each of `x_symbols`. A symbol that never occurs gets q(t), or
            the largest cluster in the deterministic form.
        decoder: (K, |Y|) q(y|t), a column for each of `y_symbols`.
        x_symbols: The sorted distinct samples; for a table, its index or else 0, 1, 2, …
        y_symbols: Likewise.
    """

    beta: float
    i_xt: float
    i_ty: float
    converged: bool
    iterations: int
    encoder: np.ndarray = field(repr=False)
    decoder: np.ndarray = field(repr=False)
    x_symbols: np.ndarray = field(repr=False)
    y_symbols: np.ndarray = field(repr=False)

    @property
    def objective(self) -> float:
        """`i_xt` − β·`i_ty`, in bits; lower is better."""
        return self.i_xt - self.beta * self.i_ty

    @property
    def clusters(self) -> int:
        """K, the number of clusters in use."""
        return self.encoder.shape[1]

    @property
    def assignment(self) -> np.ndarray:
        """(|X|,) the likeliest cluster of each of `x_symbols`."""
        return self.encoder.argmax(axis=1)


class BottleneckCurve(tuple[Bottleneck, ...]):
    """A tuple with one `Bottleneck` for each β, in the order asked for."""

    def to_frame(self) -> pd.DataFrame:
        """One row a β: `beta, i_xt, i_ty, objective, clusters, converged, iterations`."""
        columns = ["beta", "i_xt", "i_ty", "objective", "clusters", "converged", "iterations"]
        return pd.DataFrame({column: [getattr(point, column) for point in self] for column in columns})
