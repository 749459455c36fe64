"""Measurements that wait for a stream's probe, each with a copy of the model as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

import safetensors.torch
import torch

from lightning_mi import files
from lightning_mi.activations.sandbox import sharded_modules
from lightning_mi.activations.snapshot import Snapshot
from lightning_mi.training.progress import Moment


class Backlog:
    """The copies live in host memory. A checkpoint that is saved meanwhile also stores their weights."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._waiting: list[tuple[Moment, float | None, Snapshot]] = []
        self._stored = 0

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def nbytes(self) -> int:
        """The size of the copies."""
        return sum(snapshot.nbytes for _, _, snapshot in self._waiting)

    def add(self, moment: Moment, loss: float | None) -> None:
        """Keep the model as it is now."""
        self._waiting.append((moment, loss, Snapshot(self._model)))

    @contextmanager
    def revisiting(self) -> Iterator[Iterator[tuple[Moment, float | None]]]:
        """Empties the backlog: the model is as it was at each moment in turn, and afterwards as it is now."""
        waiting, self._waiting, self._stored = self._waiting, [], 0
        with self._present_kept():
            yield (_visit(*entry) for entry in waiting)

    def store(self, folder: str) -> None:
        """Write the weights that are not on disk yet. Shards are left out, since no rank has them all."""
        fresh = [] if sharded_modules(self._model) else self._waiting[self._stored :]
        for moment, _, snapshot in fresh:
            with self._present_kept():
                snapshot.restore()
                weights = {name: t.to("cpu", copy=True).contiguous() for name, t in self._tensors().items()}
            files.write(folder, _file_name(moment), safetensors.torch.save(weights))
            self._stored += 1

    def state(self) -> list[list[Any]]:
        """The waiting moments and their losses, for a checkpoint."""
        return [[*astuple(moment), loss] for moment, loss, _ in self._waiting]

    @staticmethod
    def read(folder: str, entry: list[Any]) -> dict[str, torch.Tensor]:
        """The stored weights of one entry of a `state`."""
        content = files.read(folder, name := _file_name(Moment(*entry[:-1])))
        if content is None:
            raise FileNotFoundError(f"{folder}/{name} is not there.")
        return safetensors.torch.load(content)

    def add_stored(self, entry: list[Any], weights: dict[str, torch.Tensor]) -> None:
        """Take up an entry of an earlier run's `state`."""
        with self._present_kept():
            for name, tensor in self._tensors().items():
                tensor.copy_(weights[name])
            self.add(Moment(*entry[:-1]), entry[-1])

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: t.data for name, t in (*self._model.named_parameters(), *self._model.named_buffers())}

    @contextmanager
    def _present_kept(self) -> Iterator[None]:
        present = Snapshot(self._model)
        try:
            yield
        finally:
            present.restore()


def _visit(moment: Moment, loss: float | None, snapshot: Snapshot) -> tuple[Moment, float | None]:
    snapshot.restore()
    return moment, loss


def _file_name(moment: Moment) -> str:
    return f"waiting_{moment.epoch}_{moment.step}.safetensors"
