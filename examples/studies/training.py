"""One run of a study: skipped if it has finished, and continued from its checkpoint if it was cut off."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

from examples.studies.command import write_json
from examples.szt import Rows


def shuffled(rows: Any, batch_size: int, seed: int, collate_fn: Callable[[Any], Any] = tuple) -> DataLoader:
    """A loader whose order depends on seed and epoch alone, so a resumed run sees the same batches."""
    sampler: DistributedSampler = DistributedSampler(rows, num_replicas=1, rank=0, seed=seed)
    return DataLoader(rows, batch_size, sampler=sampler, collate_fn=collate_fn)


@torch.no_grad()
def accuracy(network: LightningModule, rows: Rows) -> float:
    """The share of rows whose label scores highest."""
    return float((network(rows.inputs).argmax(1) == rows.labels).double().mean())


def train(
    folder: Path,
    network: LightningModule,
    loader: DataLoader,
    callbacks: Sequence[Callback],
    scores: Callable[[], dict[str, float]],
    *,
    epochs: int,
    checkpoint_every: int,
    **trainer_options: Any,
) -> dict[str, float]:
    """Fit, and return `scores()` with `cpu_seconds`, which for a resumed run counts its last part only."""
    result, checkpoint = folder / "result.json", folder / "latest.ckpt"
    if not result.exists():
        print(f"{'Resuming' if checkpoint.exists() else 'Starting'} {folder}", flush=True)
        start = time.process_time()
        saver = ModelCheckpoint(folder, "latest", every_n_epochs=checkpoint_every, enable_version_counter=False)
        Trainer(
            max_epochs=epochs,
            callbacks=[*callbacks, saver],
            default_root_dir=folder,
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **trainer_options,
        ).fit(network, loader, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
        write_json(result, {"cpu_seconds": time.process_time() - start} | scores())
    checkpoint.unlink(missing_ok=True)
    return json.loads(result.read_text())
