"""Where a run's files go, without overwriting another run's."""

import itertools
import os
from typing import Any

from lightning.pytorch import Trainer

from lightning_mi import files
from lightning_mi.history import History
from lightning_mi.history.saving import FOLDER_NAME


def run_folder(trainer: Trainer, suffix: str) -> str | None:
    """`<log_dir>/information_plane<suffix>`, or None under `fast_dev_run`."""
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return None
    logger: Any = trainer.logger
    root = getattr(logger, "log_dir", None)
    if logger is None:
        root = trainer.default_root_dir
    elif root is None:
        # Such loggers share their save_dir between runs. This is where Lightning puts their checkpoints.
        version = f"version_{logger.version}" if isinstance(logger.version, int) else str(logger.version or "")
        root = os.path.join(logger.save_dir or trainer.default_root_dir, logger.name or "", version)
    root = os.fspath(root)
    return f"{root if '://' in root else os.path.abspath(root)}/{FOLDER_NAME}{suffix}"


def make_room(folder: str, history: History) -> str | None:
    """If the folder holds anything that `history` does not, rename it to `<folder>.1` or so, and say that."""
    system, path = files.locate(folder)
    if not system.exists(path) or not system.ls(path) or _is_beginning_of(history, folder):
        return None
    number = next(number for number in itertools.count(1) if not system.exists(f"{path}.{number}"))
    system.mv(path, f"{path}.{number}", recursive=True)
    return f"{folder}.{number}"


def _is_beginning_of(history: History, folder: str) -> bool:
    try:
        stored = History.load(folder).to_frame()
    except (OSError, ValueError):
        return False
    return stored.equals(history.to_frame().iloc[: len(stored)])
