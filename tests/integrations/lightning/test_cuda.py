"""What only a real GPU shows: cuDNN's own state, and the allocator."""

import gc

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support import models
from tests.support.runs import fit, fit_untouched

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Dropping(models.PaddedLSTM):
    def build(self):
        super().build()
        self.lstm = nn.LSTM(6, 7, num_layers=2, dropout=0.5)


@pytest.mark.parametrize("options", [{}, {"gradients": True}])
def test_an_lstm_with_dropout_trains_alike(tmp_path, options):
    assert len(fit_untouched(tmp_path, Dropping, options, accelerator="cuda").steps) == 6


def test_training_goes_on_after_a_measurement_ran_out_of_memory(tmp_path):
    class Greedy(models.MLP):
        def forward(self, x):
            # A hundredth of the device for each sample, so only the probe's batch is too large.
            ballast = x.new_empty(len(x), torch.cuda.mem_get_info()[1] // 4000)
            return self.net(x + 0 * len(x.new_empty(len(x), 10 * ballast.shape[1])))

    class Held(pl.Callback):
        def on_train_batch_end(self, *_):
            assert torch.cuda.memory_allocated() < 1e8

    large = DataLoader(Greedy().dataset(slice(400)), 400)
    gc.disable()
    try:
        with pytest.warns(UserWarning, match="out of memory"):
            run = fit(
                tmp_path,
                Greedy,
                {"data": large},
                lambda m: DataLoader(m.dataset(slice(8)), 2),
                lambda: [Held()],
                accelerator="cuda",
            )
    finally:
        gc.enable()
    assert run.trainer.global_step == 8
