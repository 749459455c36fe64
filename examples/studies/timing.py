"""The processor time that each estimator takes by itself."""

import time
import timeit
from collections.abc import Mapping
from functools import partial

import pandas as pd
from torch import Tensor

from lightning_mi import (
    DBSCANEstimator,
    NoisyChannelEstimator,
    default_estimators,
    measure,
)


def estimator_times(layers: Mapping[str, Tensor], labels: Tensor) -> pd.DataFrame:
    """Milliseconds for one measurement, by estimator and layer: the best of three, geometry included."""
    estimators = [
        *default_estimators(),
        DBSCANEstimator("percentile", name="dbscan_percentile"),
        NoisyChannelEstimator(),
    ]
    times = {
        name: {
            estimator.name: min(
                timeit.repeat(partial(measure, t, labels, estimator), timer=time.process_time, number=1, repeat=3)
            )
            for estimator in estimators
        }
        for name, t in layers.items()
    }
    return 1000 * pd.DataFrame(times).rename_axis("estimator")
