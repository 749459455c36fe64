"""The information plane of any PyTorch Lightning model."""

from lightning_mi import datasets, discrete
from lightning_mi.estimators import (
    BinningEstimator,
    ConditionalEstimator,
    DBSCANEstimator,
    DBSCANSweepEstimator,
    DecoderEstimator,
    Estimator,
    KernelEstimator,
    Layer,
    MatrixEntropyEstimator,
    NoisyChannelEstimator,
    check_estimator,
    default_estimators,
    measure,
)
from lightning_mi.history import History

__all__ = [
    "BinningEstimator",
    "ConditionalEstimator",
    "DBSCANEstimator",
    "DBSCANSweepEstimator",
    "DecoderEstimator",
    "Estimator",
    "History",
    "KernelEstimator",
    "Layer",
    "MatrixEntropyEstimator",
    "NoisyChannelEstimator",
    "check_estimator",
    "datasets",
    "default_estimators",
    "discrete",
    "measure",
]
