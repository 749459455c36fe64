from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from scipy.stats import spearmanr

from examples import szt
from examples.studies.command import begin
from examples.studies.correlation import rank_correlation
from examples.studies.training import shuffled, train
from lightning_mi import BinningEstimator, History, InformationPlaneCallback


@dataclass
class Settings:
    epochs: int = 3
    widths: tuple = (4, 2)


class Epochs(Callback):
    def __init__(self, fail_at=None):
        self.fail_at, self.seen = fail_at, []

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.fail_at:
            raise RuntimeError("power cut")
        self.seen.append(trainer.current_epoch)


def fit(folder, epochs):
    torch.manual_seed(0)
    loader, network = shuffled(szt.split()[1], 256, 0), szt.SZTNetwork(0.01)
    callback = InformationPlaneCallback("net.9", BinningEstimator(), num_samples=64, snapshots=True)

    def scores():
        return {"weight": network.net[0].weight.sum().item()}

    return train(folder, network, loader, [callback, epochs], scores, epochs=5, checkpoint_every=2)


def test_a_cut_off_run_goes_on_from_its_checkpoint_and_a_finished_one_is_skipped(tmp_path):
    whole = fit(tmp_path / "whole", Epochs())
    with pytest.raises(RuntimeError, match="power cut"):
        fit(tmp_path / "cut", Epochs(fail_at=3))
    second, third = Epochs(), Epochs()
    resumed = fit(tmp_path / "cut", second)
    assert second.seen == [2, 3, 4]
    assert resumed["weight"] == whole["weight"]
    assert History.load(tmp_path / "cut").to_frame().equals(History.load(tmp_path / "whole").to_frame())
    assert fit(tmp_path / "cut", third) == resumed
    assert third.seen == []


def test_a_folder_belongs_to_one_setting(tmp_path):
    begin(tmp_path, Settings())
    begin(tmp_path, Settings())
    with pytest.raises(SystemExit, match="epochs was 3 and is 4"):
        begin(tmp_path, Settings(epochs=4))


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "runs.csv").write_text("mine")
    with pytest.raises(SystemExit, match="not empty"):
        begin(tmp_path, Settings())
    assert [path.name for path in tmp_path.iterdir()] == ["runs.csv"]


def test_rank_correlation_equals_scipy_and_its_interval_is_near_fishers():
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    x, y = pd.Series(x.round(1)), pd.Series(x + 2 * noise)
    result = rank_correlation(x, y)
    assert result.rho == pytest.approx(spearmanr(x, y).statistic)
    fisher = np.tanh(np.arctanh(result.rho) + np.array([-1.96, 1.96]) * np.sqrt(1.06 / 197))
    assert [result.low, result.high] == pytest.approx(fisher, abs=0.03)


def test_strata_undo_simpsons_paradox():
    strata, within = pd.Series(np.repeat([0, 1, 2], 8)), np.tile(np.arange(8), 3)
    x, y = 10 * strata + within, 10 * strata - within
    assert rank_correlation(x, y).rho > 0.7
    assert rank_correlation(x, y, strata).tolist() == pytest.approx([-1, -1, -1])
