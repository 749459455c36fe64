"""Spearman's rank correlation with a bootstrap interval."""

import numpy as np
import pandas as pd
from scipy.stats import rankdata

RESAMPLES = 4000


def rank_correlation(x: pd.Series, y: pd.Series, strata: pd.Series | None = None) -> pd.Series:
    """`rho`, and the `low` and `high` ends of its 95% percentile interval. NaN if a variable is constant.

    With `strata`, ranks are taken and rows resampled within each stratum, so that whatever the strata
    differ in cannot make a correlation.
    """
    # Values that differ by rounding alone, such as two layers at log n, are ties.
    pairs, generator = np.stack([x, y]).round(9), np.random.default_rng(0)
    parts = []
    for rows in x.groupby(np.zeros(len(x)) if strata is None else strata).indices.values():
        draws = np.vstack([rows, generator.choice(rows, (RESAMPLES, len(rows)))])
        parts.append((rankdata(pairs[:, draws], axis=2) - (len(rows) + 1) / 2) / len(rows))
    first, second = np.concatenate(parts, axis=2)
    with np.errstate(invalid="ignore"):
        rhos = pd.Series((first * second).sum(1) / np.sqrt((first**2).sum(1) * (second**2).sum(1)))
    return pd.Series({"rho": rhos[0], "low": rhos[1:].quantile(0.025), "high": rhos[1:].quantile(0.975)})
