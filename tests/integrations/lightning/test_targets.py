"""Positions, several targets and groups through a whole fit: the History, loggers, monitors, snapshots and resuming."""

import math

import pandas as pd
import pytest
import scipy.stats
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_mi import DecoderEstimator, KernelEstimator, analyze, profile
from tests.support.models import MLP, TOKENS, TRAIN, VAL, LanguageModel, X, Y
from tests.support.runs import fit

QUICK = {"estimators": [DecoderEstimator(), KernelEstimator()], "every_n_epochs": 1}


class Eager(LanguageModel):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def test_a_language_models_targets_reach_everything(tmp_path):
    best = ModelCheckpoint(tmp_path / "best", monitor="mi_decoder_i_ty.present/act", mode="max", save_last=True)
    options = QUICK | {"labels": {"next": None, "present": 0}, "snapshots": True}
    logger = CSVLogger(tmp_path)
    run = fit(tmp_path, Eager, options, extra=lambda: [best], logger=logger, enable_checkpointing=True)
    found = run.frame.query("step == 20").set_index(["layer", "quantity", "target"]).value.sort_index()

    with torch.no_grad():
        layers, tokens = run.model.eval().reference(VAL)
    proved = scipy.stats.entropy(tokens.bincount(), base=2) - F.cross_entropy(layers["head"], tokens) / math.log(2)
    assert 0.2 < found["head", "i_ty_floor", "next"].item() == pytest.approx(proved.item(), abs=1e-4)
    assert found["act", "i_ty_conditional", "present"].item() > 0.5

    present = run.frame.query(
        "layer == 'act' and estimator == 'decoder' and quantity == 'i_ty' and target == 'present'"
    )
    assert best.best_model_score.item() == pytest.approx(present.value.iloc[1:].max())
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert logged["mi_decoder_i_ty.present/act"].dropna().tolist() == pytest.approx(present.value.tolist())
    pd.testing.assert_frame_equal(analyze(logger.log_dir, progress=False).to_frame(), run.frame, check_like=True)

    resumed = fit(tmp_path, Eager, options, ckpt_path=best.last_model_path, max_epochs=3)
    assert (list(resumed.callback.history.splits), resumed.steps) == (["val"], [0, 10, 20, 30])


def test_a_stream_of_sequences_fills_its_rows_from_few_batches(tmp_path):
    def stream(model):
        return (batch for batch in DataLoader(model.dataset(slice(0, 320)), 16))

    run = fit(tmp_path, LanguageModel, QUICK | {"num_samples": 256, "every_n_epochs": None}, stream, max_epochs=1)
    assert run.callback.history.splits["train"].num_samples == 256
    # As many samples as rows would be 16 batches.
    assert run.steps[0] < 8


def test_views_of_one_item_vote_for_each_other_only_without_groups(tmp_path):
    items, coins = torch.arange(len(X)) // 5, torch.rand(len(X), generator=torch.Generator().manual_seed(0)) < 0.5

    class Views(MLP):
        columns = (X[items] + 0.01 * X, items, coins[items].long(), Y[items])

        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[3])

    def coin(**options):
        options |= QUICK | {"labels": {"digit": None, "coin": 2}, "layers": "net.0"}
        frame = fit(tmp_path, Views, options, max_epochs=1, limit_train_batches=1).frame
        return frame.query("estimator == 'decoder' and quantity == 'i_ty' and target == 'coin'").value.max()

    assert coin(groups=1) < 0.1 < 0.7 < coin()


def test_a_vector_target_needs_no_arguments(tmp_path, capsys):
    class Halves(MLP):
        columns = (X, X[:, 20:30] + 0)

        def loss(self, batch):
            return F.mse_loss(self(batch[0]), batch[1])

    frame = fit(tmp_path, Halves, QUICK, max_epochs=1).frame
    assert "the target of mse_loss, 10 numbers a row, clustered into 3 classes" in capsys.readouterr().out
    assert 0.3 < frame.query("estimator == 'decoder' and quantity == 'i_ty'").value.max() < math.log2(3)
    assert "i_ty_floor" not in set(frame.quantity)


def test_a_pair_with_a_label_for_each_token_needs_no_loss():
    model = LanguageModel()
    model.forward = lambda tokens: model.head(model.states(tokens))
    history = profile(model, (TOKENS[TRAIN, :-1], TOKENS[TRAIN, :-1] % 2), num_samples=320)
    assert history.splits["probe"].num_samples == 320
    assert history.splits["probe"].label_entropy == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": {}}, "one or more names"),
        ({"labels": {"digit": Y}}, r"labels\['digit'\] must be a key.*Let the dataset yield"),
        ({"groups": Y}, "groups must be a key"),
        ({"rows": "tokens"}, "'samples', 'positions' or None"),
    ],
)
def test_wrong_options_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        fit(tmp_path, MLP, options)
