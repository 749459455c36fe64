"""Gradients, error bars, baselines and snapshots inside a run."""

import pytest
import torch
from torch.nn import functional as F

from lightning_mi import figures
from lightning_mi.tracker.reporting import reporter
from tests.integrations.lightning.test_resuming import Steady
from tests.support import models
from tests.support.models import X, Y
from tests.support.runs import fit, fit_untouched


def test_gradient_statistics_equal_those_by_hand(tmp_path):
    run = fit_untouched(tmp_path, Steady, {"gradients": True, "data": "train"})
    weight, batches = run.model.net[3].weight, run.callback.state_dict()["probes"]["train"].split(16)
    gradients = torch.stack([torch.autograd.grad(F.cross_entropy(run.model(X[b]), Y[b]), weight)[0] for b in batches])
    signal, noise = gradients.mean(0).norm().item(), gradients.std(0).norm().item()
    found = run.frame.query("step == 20 and layer == 'net.3'").set_index("quantity").value.to_dict()
    expected = {"norm": weight.norm().item(), "mean_norm": signal, "std_norm": noise, "snr": signal / noise}
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (models.ResNet, {"accumulate_grad_batches": 3, "precision": "bf16-mixed"}),
        (models.Stateful, {}),
        (models.GAN, {}),
        (models.Frozen, {}),
    ],
)
def test_gradients_leave_training_untouched(tmp_path, kind, options):
    frame = fit_untouched(tmp_path, kind, {"gradients": True}, **options).frame
    assert (frame.query("quantity == 'snr'").groupby("step").size() >= 2).tolist() == [True] * frame.step.nunique()


def test_error_bars_and_baselines_are_recorded(tmp_path):
    run = fit_untouched(tmp_path, callback={"subsamples": 3, "shuffles": 1, "every_n_epochs": 2})
    values = run.frame.query("estimator == 'decoder' and layer == 'net.5' and step == 20").set_index("quantity").value
    assert abs(values["i_ty_shuffled"]) < 0.1 < values["i_ty"]
    assert values["i_ty_low"] < values["i_ty"] < values["i_ty_high"]


def test_snapshots_announce_their_size_and_serve_figures(tmp_path, capsys):
    run = fit_untouched(tmp_path, callback={"snapshots": True}, max_epochs=30, limit_train_batches=2)
    stored = sum(path.stat().st_size for path in tmp_path.glob("information_plane/snapshots/*")) / 1e3
    announced = float(capsys.readouterr().out.partition("about ")[2].partition("kB")[0])
    assert announced == pytest.approx(stored, rel=0.2)
    assert figures.points(run.callback.history, "net.4").axes


def test_a_full_disk_costs_the_snapshots_not_the_run(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(reporter, "save_snapshot", full)
    with pytest.warns(UserWarning, match="Snapshots stop at step 0.*No space"):
        assert fit(tmp_path, callback={"snapshots": True}).steps[-1] == 20
