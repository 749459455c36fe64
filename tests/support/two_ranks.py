"""Run as a script by the tests: two real processes on gloo, which store what they saw in a folder."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, SubsetRandomSampler

from lightning_mi import InformationPlaneCallback
from tests.support import models
from tests.support.data import Stream
from tests.support.runs import Run, fit, footprint, loaders

KEY = "mi_kernel_i_xt/fc"


class Sharded(models.ResNet):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in self.layer1, self.layer2, self.fc, self.stem, self.bn:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class ShardedLanguageModel(models.LanguageModel):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        self.net = torch.nn.Sequential(self.embed, self.mix, self.act, self.head)
        for part in self.mix, self.head, self.net:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]).mT, batch[1], ignore_index=0)


class Report(pl.Callback):
    """Stores each rank's footprint and history, while the processes are still connected."""

    def __init__(self, path):
        self.path = path

    def on_fit_end(self, trainer, module):
        found = footprint(Run(module, trainer, None))
        found = torch.utils._pytree.tree_map(lambda v: v.to_local() if hasattr(v, "to_local") else v, found)
        ours = [one.history.state_dict() for one in trainer.callbacks if isinstance(one, InformationPlaneCallback)]
        torch.save({"footprint": found, "history": ours}, f"{self.path}.{trainer.global_rank}.pt")


def sampled(model):
    val = DataLoader(model.dataset(slice(None)), 16, sampler=SubsetRandomSampler(range(160, 280)))
    return loaders(model)[0], val


def streamed(model):
    """Each rank reads its own half."""
    model.train_dataloader = lambda: DataLoader(Stream(slice(model.global_rank, 160, 2)), 16)
    return ()


def failing(module, batch):
    assert (module.global_rank, module.current_epoch) != (1, 1), "this rank is unwell"
    return module(batch[0])


def main(folder, strategy):
    torch.set_num_threads(1)
    kind = Sharded if strategy == "sharded" else models.ResNet
    cases = {"plain": (False, sampled), "measured": ({}, sampled)}
    if strategy == "ddp":
        cases |= {"failing": ({"forward": failing}, sampled), "streamed": ({}, streamed)}
    if strategy == "sharded":
        cases |= {"plain tokens": (False, sampled), "tokens": ({}, sampled)}
    for name, (callback, data) in cases.items():
        kind, key, epochs = (ShardedLanguageModel, "mi_kernel_i_xt/head", 1) if "tokens" in name else (kind, KEY, 4)
        extra = [
            Report(folder / name),
            ModelCheckpoint(folder / name, monitor=None if callback is False else key),
        ]
        chosen = pl.strategies.ModelParallelStrategy(2, 1) if strategy == "sharded" else strategy
        options = {"strategy": chosen, "devices": 2, "accelerator": "cpu", "enable_checkpointing": True}
        run = fit(folder / name, kind, callback, data, extra.copy, max_epochs=epochs, **options)
        if run.callback and strategy == "ddp_spawn":
            torch.save(run.callback.history.state_dict(), folder / "parent.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
