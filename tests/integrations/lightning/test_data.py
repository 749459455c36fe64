"""Every kind of data: the probe is the right sample, and the user's loaders are never disturbed."""

import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils import data as D

from lightning_mi import InformationPlaneCallback
from tests.support.data import Stream, streams
from tests.support.models import MLP, TRAIN, VAL, PaddedLSTM, X, Y
from tests.support.runs import assert_right, fit, fit_untouched, loaders, seed

MODULE_LEVEL = np.random.default_rng()


def facts(run, split="val"):
    return run.callback.history.meta["splits"][split]


class Augmented(D.Dataset):
    """Draws from every kind of generator, and caches what it drew."""

    def __init__(self, rows):
        self.x, self.y, self.cache = X[rows], Y[rows], {}
        self.visits = np.zeros(len(self.x))
        self.own = np.random.default_rng(0), torch.Generator().manual_seed(0), random.Random(0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = self.own[0].random() + torch.rand(1, generator=self.own[1]) + self.own[2].random()
        self.visits[index] += 1
        noise += self.visits[index] + torch.rand(1) + np.random.rand() + random.random() + MODULE_LEVEL.random()
        return self.x[index] + (noise + self.cache.setdefault(index, noise)) / 100, self.y[index]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_random_datasets_generators_and_workers(tmp_path, options):
    def data(model):
        MODULE_LEVEL.bit_generator.state = np.random.default_rng(0).bit_generator.state
        train = D.DataLoader(Augmented(TRAIN), 16, True, generator=torch.Generator().manual_seed(0), **options)
        return train, D.DataLoader(Augmented(VAL), 16, **options)

    run = fit_untouched(tmp_path, callback={"data": {"train": "train", "val": "val"}}, data=data)
    assert (facts(run, "train")["num_samples"], facts(run)["num_samples"]) == (160, 120)


def test_a_dataset_with_workers_is_never_read_in_the_main_process(tmp_path):
    class InWorker(D.TensorDataset):
        def __getitem__(self, index):
            assert D.get_worker_info() is not None
            return super().__getitem__(index)

    run = fit(tmp_path, data=lambda model: D.DataLoader(InWorker(X[TRAIN], Y[TRAIN]), 16, num_workers=1))
    assert_right(run.frame, run.model, TRAIN)


def test_datamodule_transfer_hooks_run_once_and_as_in_validation(tmp_path):
    class Module(pl.LightningDataModule):
        transfers = 0

        def train_dataloader(self):
            return D.DataLoader(D.TensorDataset(X[TRAIN] * 4 + 1, Y[TRAIN]), 16, shuffle=True)

        def val_dataloader(self):
            torch.rand(1)
            return D.DataLoader(D.TensorDataset(X[VAL] * 4 + 1, Y[VAL]), 16)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0] - 1, batch[1]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.transfers += 1
            return batch[0] / 4 + (torch.rand(1).item() / self.transfers if self.trainer.training else 0), batch[1]

    run = fit_untouched(tmp_path, data=lambda model: Module(), num_sanity_val_steps=0, check_val_every_n_epoch=2)
    assert run.trainer.datamodule.transfers == 2 * 10 + 8
    assert_right(run.frame, run.model)


class OwnSampler(D.Sampler):
    def __iter__(self):
        return iter((torch.randperm(120) + 160).tolist())

    def __len__(self):
        return 120


class OwnLoader(D.DataLoader):
    def __iter__(self):
        return ((x / 2, y) for x, y in super().__iter__())


WHOLE = D.TensorDataset(X, Y)
VAL_LOADERS = {
    "subset sampler": lambda: D.DataLoader(WHOLE, 16, sampler=D.SubsetRandomSampler(range(160, 280))),
    "index list": lambda: D.DataLoader(WHOLE, 16, sampler=list(range(160, 280))),
    "weights": lambda: D.DataLoader(WHOLE, 16, sampler=D.WeightedRandomSampler([0] * 160 + [1] * 120, 50)),
    "own sampler": lambda: D.DataLoader(WHOLE, 16, sampler=OwnSampler()),
    "own loader": lambda: OwnLoader(D.TensorDataset(2 * X[VAL], Y[VAL]), 16),
    "iterable": lambda: D.DataLoader(Stream(VAL), 16),
    "list of batches": lambda: [D.DataLoader(WHOLE, batch_sampler=torch.arange(160, 280).view(6, 20).tolist())],
    "several": lambda: [D.DataLoader(D.Subset(WHOLE, range(160, 280)), 16), D.DataLoader(WHOLE, 900)],
    "several streams": lambda: {"a": D.DataLoader(Stream(VAL), 16), "b": D.DataLoader(Stream(TRAIN), 16)},
}


@pytest.mark.parametrize("name", VAL_LOADERS)
def test_validation_loaders_give_exactly_the_validation_rows(tmp_path, name):
    run = fit_untouched(tmp_path, data=lambda model: (loaders(model)[0], VAL_LOADERS[name]()))
    assert_right(run.frame, run.model)
    if name in ("iterable", "several streams"):
        assert run.steps == [10, 20]
    else:
        assert run.steps == [0, 2, 4, 8, 10, 20]
        seed()
        assert_right(run.frame, MLP(), step=0)


def test_a_stream_gives_the_same_curves_as_a_dataset(tmp_path):
    streamed = fit_untouched(tmp_path, data=lambda model: streams(model)[0]).frame
    drawn = fit(tmp_path, data=lambda model: D.DataLoader(model.dataset(TRAIN), 16)).frame
    drawn = drawn.query("step >= 10").reset_index(drop=True)
    smooth = drawn.estimator == "kernel"
    assert streamed.drop(columns="value")[smooth].equals(drawn.drop(columns="value")[smooth])
    np.testing.assert_allclose(streamed.value[smooth], drawn.value[smooth], atol=1e-4)


def test_a_one_shot_generator_is_not_drained(tmp_path):
    run = fit_untouched(tmp_path, data=lambda model: (batch for batch in loaders(model)[0]), max_epochs=1)
    assert run.trainer.global_step == 10
    assert_right(run.frame, run.model, TRAIN)


def test_an_endless_stream_is_measured_while_it_runs(tmp_path):
    lengths = []

    class Watch(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            lengths.extend(len(one.history) for one in trainer.callbacks if hasattr(one, "history"))

    def data(model):
        return D.DataLoader(Stream(TRAIN, endless=True), 16)

    options = {"max_epochs": -1, "max_steps": 100, "extra": lambda: [Watch()]}
    run = fit_untouched(tmp_path, callback={"num_samples": 32}, data=data, **options)
    assert run.steps == [1, 2, 4, 8, 16, 32, 64, 100]
    assert lengths[70] == 7
    assert run.frame.epoch.is_monotonic_increasing
    assert run.frame.epoch.nunique() == 8


def test_a_validation_stream_that_comes_too_late_gives_way_to_train(tmp_path):
    run = fit_untouched(tmp_path, data=streams, check_val_every_n_epoch=2)
    assert set(run.frame.split) == {"train"}
    assert_right(run.frame, run.model, TRAIN)


def test_combined_training_loaders(tmp_path):
    class Combined(MLP):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["labelled"]) + batch["other"][0].mean()

    def data(model):
        return {"labelled": loaders(model)[0], "other": loaders(model)[0]}

    run = fit_untouched(tmp_path, Combined, data=data)
    assert_right(run.frame, run.model, TRAIN)


def test_a_time_first_stream(tmp_path):
    class TimeFirst(PaddedLSTM):
        def forward(self, tokens):
            return super().forward(tokens.T)

    def data(model):
        return ([tokens.T, y] for tokens, y in D.DataLoader(model.dataset(TRAIN), 20))

    run = fit(tmp_path, TimeFirst, data=data, max_epochs=1)
    assert_right(run.frame, run.model, TRAIN)


@pytest.mark.parametrize("kind", [D.TensorDataset, Stream])
def test_a_class_sorted_set_gives_every_class(tmp_path, kind):
    order = Y.argsort()
    val = Stream(order) if kind is Stream else kind(X[order], Y[order])
    run = fit(tmp_path, callback={"num_samples": 400}, data=lambda m: (loaders(m)[0], D.DataLoader(val, 8)))
    assert facts(run)["label_entropy"] > 3


def test_drop_last_keeps_whole_batches_only(tmp_path):
    class Rigid(MLP):
        def forward(self, x):
            return self.net(x.view(16, 64))

    run = fit(tmp_path, Rigid, data=lambda model: D.DataLoader(model.dataset(VAL), 16, drop_last=True))
    assert facts(run, "train")["num_samples"] == 112


def test_overfit_batches_probes_only_what_is_trained_on(tmp_path):
    def data(model):
        return D.DataLoader(model.dataset(TRAIN), 16)

    run = fit_untouched(tmp_path, callback={"data": "train"}, data=data, overfit_batches=4)
    assert_right(run.frame, run.model, slice(0, 64))


@pytest.mark.parametrize(
    "data",
    [
        (X[300:400], Y[300:400]),
        (X[300:400].double().numpy(), [f"digit {y}" for y in Y[300:400].tolist()]),
        D.TensorDataset(X[300:400], Y[300:400]),
        D.DataLoader(D.TensorDataset(X[300:400], Y[300:400]), 7, shuffle=True),
        Stream(slice(300, 400)),
    ],
    ids=["tensors", "arrays", "dataset", "loader", "iterable"],
)
def test_data_of_its_own(tmp_path, data):
    run = fit_untouched(tmp_path, callback={"data": data})
    assert_right(run.frame, run.model, slice(300, 400))


def test_the_trainers_own_stream_as_data_is_not_read_twice(tmp_path):
    batches = (batch for batch in loaders(MLP())[0])
    run = fit(tmp_path, callback={"data": batches}, data=lambda model: batches, max_epochs=1)
    assert run.trainer.global_step == 10
    assert_right(run.frame, run.model, TRAIN)


def test_train_and_validation_side_by_side(tmp_path):
    run = fit_untouched(tmp_path, callback={"data": {"train": "train", "val": "val"}})
    assert_right(run.frame.query("split == 'train'"), run.model, TRAIN)
    assert_right(run.frame.query("split == 'val'"), run.model, VAL)
    assert "mi_kernel_i_xt/train/net.1" in run.trainer.callback_metrics


def test_the_seed_alone_chooses_the_probe(tmp_path):
    probes = [fit(tmp_path, callback={"num_samples": 50, "seed": s}, max_steps=1) for s in (0, 0, 1)]
    first, same, other = (run.callback.state_dict()["probes"]["val"].tolist() for run in probes)
    assert first == same != other
    assert len(set(first)) == 50


def test_a_mistake_with_a_validation_stream_raises_before_the_first_update(tmp_path):
    with pytest.raises(ValueError, match=r"batch\['lable'\]"):
        fit(tmp_path, callback={"labels": "lable"}, data=streams)


def test_one_validation_sample_falls_back_to_train(tmp_path):
    run = fit(tmp_path, data=lambda model: (loaders(model)[0], D.DataLoader(model.dataset(slice(1)))))
    assert set(run.frame.split) == {"train"}


@pytest.mark.parametrize(
    ("data", "message"), [("val", "no validation"), (D.TensorDataset(X[:1], Y[:1]), "fewer than 2 samples")]
)
def test_missing_data_is_named(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        fit(tmp_path, callback={"data": data}, data=lambda model: loaders(model)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X, Y[:5])}, "1797 samples but labels of shape"),
        ({"data": (X[:0], Y[:0])}, "0 samples"),
        ({"data": "test"}, "not 'test'"),
        ({"data": X}, "not a Tensor"),
        ({"num_samples": 1}, "at least 2"),
        ({"num_samples": 10**6}, "limit of 200,000"),
        ({"every_n_epochs": 0}, "every_n_epochs"),
        ({"every_n_steps": 2.5}, "every_n_steps"),
        ({"pool": "max"}, "pool must be"),
        ({"labels": Y}, r"data=\(inputs, labels\)"),
        ({"prefix": "../up"}, "prefix must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        InformationPlaneCallback(**options)
