"""The SZT study's tables, from its runs' Histories."""

from collections.abc import Mapping

import pandas as pd

from lightning_mi import History

RUN = ["activation", "seed"]
Runs = Mapping[tuple[str, int], History]


def agreement(runs: Runs) -> pd.DataFrame:
    """Each proxy's Pearson correlation over training with binned I(X;T). NaN where either never moves."""
    values = _values(runs)
    proxies = values.query("quantity in ['log_clusters', 'cluster_entropy']")
    binned = values.query("estimator == 'binning' and quantity == 'i_xt'")
    pairs = proxies.merge(binned, on=[*RUN, "layer", "step"], suffixes=("", "_binned"))
    groups = pairs.groupby([*RUN, "layer", "estimator", "quantity"])
    return groups[["value", "value_binned"]].apply(lambda pair: pair.corr().iloc[0, 1]).unstack()


def compression(runs: Runs) -> pd.DataFrame:
    """How many bits each estimate of I(X;T) ends below its peak, with a column a seed."""
    series = _values(runs).query("quantity == 'i_xt'").groupby([*RUN, "layer", "estimator"]).value
    return (series.max() - series.last()).unstack("seed")


def _values(runs: Runs) -> pd.DataFrame:
    frames = {key: history.to_frame() for key, history in runs.items()}
    return pd.concat(frames, names=RUN).reset_index(RUN).reset_index(drop=True)
