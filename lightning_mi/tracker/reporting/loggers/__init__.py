"""The places that a run is watched in. None of their libraries is imported before it is used."""

from lightning_mi.tracker.reporting.loggers.logger import Entry, Logger, ScalarsOnly
from lightning_mi.tracker.reporting.loggers.mlflow import MLflow
from lightning_mi.tracker.reporting.loggers.tensorboard import TensorBoard
from lightning_mi.tracker.reporting.loggers.wandb import WandB

__all__ = ["Entry", "Logger", "MLflow", "ScalarsOnly", "TensorBoard", "WandB"]
