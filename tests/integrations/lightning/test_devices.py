"""What goes wrong only on an accelerator. TEST_ACCELERATOR chooses a real one or a stand-in."""

import gc

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data as D

from lightning_mi import BinningEstimator, capture, measure, profile
from tests.integrations.lightning.test_resuming import saving
from tests.support import models
from tests.support.models import LENGTHS, TOKENS, TRAIN, X, Y
from tests.support.runs import ACCELERATOR, assert_right, fit, fit_untouched, without_dbscan

pytestmark = pytest.mark.skipif(ACCELERATOR == "cpu", reason="needs an accelerator or its stand-in")
needs_standin = pytest.mark.skipif(ACCELERATOR == "cuda", reason="sets the stand-in's memory")
DEVICE = "cuda:0" if ACCELERATOR == "cuda" else "sim:0"


@pytest.fixture
def memory():
    """The stand-in's books, with the collector off, as between two of its rare full passes."""
    from tests.support.standin import stats

    gc.collect()
    gc.disable()
    yield stats
    stats.limit = float("inf")
    gc.enable()


@needs_standin
def test_a_pass_that_ran_out_of_memory_gives_it_all_back(tmp_path, memory):
    class Wide(models.ResNet):
        def forward(self, x):
            held = [x.repeat(1, 64) for _ in range(3)]
            return super().forward(held[0][:, :64])

    class Limit(pl.Callback):
        def on_train_start(self, *_):
            memory.limit = memory.used + 5_000_000

    options = {"data": D.DataLoader(D.TensorDataset(X[:128], Y[:128]), 128), "estimators": BinningEstimator()}
    plain = fit(tmp_path, Wide, False)
    with pytest.warns(UserWarning, match="out of memory"):
        run = fit(tmp_path, Wide, options, extra=lambda: [Limit()])
    torch.testing.assert_close(run.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


@needs_standin
def test_the_device_holds_one_batch_and_restoring_needs_no_memory(memory):
    model = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Linear(512, 512)).to(DEVICE)
    memory.limit = memory.used + 8 * 16 * 512 * 4
    assert capture(model, X, batch_size=16)["2"].shape == (1797, 512)


def test_a_stream_keeps_its_lengths_on_the_host(tmp_path):
    class OnHost(models.PackedLSTM):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch[0].to(device), batch[1], batch[2].to(device)

        def forward(self, tokens, lengths):
            assert lengths.is_cpu
            return super().forward(tokens, lengths.to(tokens.device))

    def data(model):
        return (batch for batch in D.DataLoader(D.TensorDataset(TOKENS[TRAIN], LENGTHS[TRAIN], Y[TRAIN]), 16))

    run = fit_untouched(tmp_path, OnHost, data=data, max_epochs=1)
    assert_right(run.frame, run.model, TRAIN)


def test_data_and_a_sampler_that_live_on_the_device(tmp_path):
    def data(model):
        sampler = D.SubsetRandomSampler(torch.arange(160).to(DEVICE))
        return D.DataLoader(D.TensorDataset(X.to(DEVICE), Y.to(DEVICE)), 16, sampler=sampler)

    run = fit_untouched(tmp_path, data=data)
    assert_right(run.frame, run.model, TRAIN)


@pytest.mark.parametrize(
    ("layer", "shape", "average"),
    [
        (nn.Conv1d, (13,), lambda t: F.adaptive_avg_pool1d(t, 4)),
        (nn.Conv2d, (7, 3), lambda t: F.adaptive_avg_pool2d(t, (4, 3))),
        (nn.Conv3d, (5, 3, 4), lambda t: F.adaptive_avg_pool3d(t, 2)),
    ],
)
def test_maps_of_any_size_are_pooled(layer, shape, average):
    model, inputs = nn.Sequential(layer(2, 3, 1)), torch.randn(6, 2, *shape)
    expected = average(model(inputs)).flatten(1).detach()
    torch.testing.assert_close(capture(model.to(DEVICE), inputs)["0"], expected, atol=1e-5, rtol=1e-4)


def test_a_monitored_checkpoint_loads_onto_the_device(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "best", "mi_kernel_i_xt/net.4")
    run = fit(tmp_path, extra=lambda: [saver], enable_checkpointing=True)
    state = torch.load(tmp_path / "best.ckpt", map_location=DEVICE)["callbacks"][run.callback.state_key]
    callback = type(run.callback)()
    callback.load_state_dict(state)
    beginning = run.frame.query(f"step <= {callback.history.moments[-1].step}")
    assert without_dbscan(callback.history.to_frame()).equals(without_dbscan(beginning))


def test_profile_and_measure_give_the_hosts_values(tmp_path):
    model = fit(tmp_path, callback=False, **saving(tmp_path)).model
    on_host = profile(model.cpu(), (X[:300], Y[:300]), checkpoints=tmp_path).to_frame().query("estimator == 'kernel'")
    found = (
        profile(model.to(DEVICE), (X[:300], Y[:300]), checkpoints=tmp_path).to_frame().query("estimator == 'kernel'")
    )
    assert found.value.tolist() == pytest.approx(on_host.value.tolist(), abs=1e-3)
    expected = measure(X[:300], Y[:300])
    for name, values in measure(X[:300].to(DEVICE), Y[:300].to(DEVICE)).items():
        assert values == pytest.approx(expected[name], abs=1e-3)
