"""The information plane of any PyTorch Lightning model."""

from lightning_mi import datasets, discrete, metrics
from lightning_mi.activations import capture
from lightning_mi.analysis import analyze
from lightning_mi.callback import InformationPlaneCallback
from lightning_mi.estimators import (
    BinningEstimator,
    ConditionalEstimator,
    DBSCANEstimator,
    DBSCANLocalEstimator,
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
    "DBSCANLocalEstimator",
    "DBSCANSweepEstimator",
    "DecoderEstimator",
    "Estimator",
    "History",
    "InformationPlaneCallback",
    "KernelEstimator",
    "Layer",
    "MatrixEntropyEstimator",
    "NoisyChannelEstimator",
    "analyze",
    "capture",
    "check_estimator",
    "datasets",
    "default_estimators",
    "discrete",
    "measure",
    "metrics",
]
