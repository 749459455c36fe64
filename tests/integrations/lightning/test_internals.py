"""Pins each private name of Lightning that the package uses."""

from datetime import timedelta

import pytest
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import SubsetRandomSampler

from lightning_mi.integrations.lightning import internals
from lightning_mi.tracker.probes.rows import _users_own
from tests.support.models import GAN, MLP
from tests.support.runs import events, fit


@pytest.fixture(scope="module")
def gan(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("gan"), GAN, False, max_epochs=1)


def test_logger_step_counts_batches_not_optimisers(gan):
    assert (internals.logger_step(gan.trainer), gan.trainer.global_step) == (10, 20)


def test_stepping_optimizers_are_what_the_module_gets(gan):
    assert internals.stepping_optimizers(gan.trainer) == gan.model.optimizers()


def test_key_lead_is_what_a_logger_puts_before_a_key(tmp_path):
    for prefix, key in ("", "loss"), ("fold1", "fold1-loss"):
        logger = TensorBoardLogger(tmp_path, prefix=prefix)
        logger.log_metrics({"loss": 1}, 0)
        logger.finalize("success")
        assert events(logger.log_dir).Tags()["scalars"] == [internals.key_lead(logger) + "loss"] == [key]


def test_request_val_loaders(tmp_path):
    seen = []

    class Ask(Callback):
        def on_train_start(self, trainer, module):
            seen.append((trainer.val_dataloaders, len(internals.request_val_loaders(trainer).dataset)))

    fit(tmp_path, callback=False, extra=lambda: [Ask()], num_sanity_val_steps=0, check_val_every_n_epoch=2)
    assert seen == [(None, 120)]


def test_before_transfer():
    model = MLP()
    model.on_before_batch_transfer = lambda batch, index: batch + index
    assert internals.before_transfer(model, 1, 2) == 3


def test_wrapped_sampler():
    sampler = SubsetRandomSampler([3, 4])
    assert _users_own(DistributedSamplerWrapper(sampler, num_replicas=2, rank=0)) is sampler


def test_checkpoint_interval():
    assert internals.checkpoint_interval(ModelCheckpoint(every_n_train_steps=7)) == 7


def test_the_timers_of_validation_and_of_checkpoints(tmp_path):
    saver, seen = ModelCheckpoint(tmp_path, train_time_interval=timedelta(hours=2)), []

    class Ask(Callback):
        def on_train_batch_end(self, trainer, *_):
            seen[:] = internals.seconds_to_validation(trainer), internals.seconds_to_checkpoint(saver)

    options = {"val_check_interval": timedelta(hours=1), "enable_checkpointing": True, "max_epochs": 1}
    fit(tmp_path, callback=False, extra=lambda: [Ask(), saver], **options)
    assert seen == pytest.approx([3600, 7200], abs=600)


def test_skips_backward(gan):
    assert internals.skips_backward(gan.trainer) is False
