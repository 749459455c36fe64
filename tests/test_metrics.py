import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score
from torchmetrics import MetricCollection

from lightning_mi import BinningEstimator, DecoderEstimator, KernelEstimator, measure, metrics
from tests.support.models import MLP, VAL, X, Y
from tests.support.runs import fit

SYMBOLS = (X[:300, 20] * 4).long()
LABELS = Y[:300]


def bits(*columns):
    return entropy(np.unique(np.stack(columns), axis=1, return_counts=True)[1], base=2)


def collection():
    return MetricCollection(
        {
            "entropy": metrics.Entropy(),
            "joint": metrics.JointEntropy(),
            "conditional": metrics.ConditionalEntropy(),
            "mutual": metrics.MutualInformation(base=math.e),
            "decoder": metrics.EstimatorMetric(DecoderEstimator(), "i_ty"),
        }
    )


def expected():
    return {
        "entropy": bits(SYMBOLS),
        "joint": bits(SYMBOLS, LABELS),
        "conditional": bits(SYMBOLS, LABELS) - bits(LABELS),
        "mutual": mutual_info_score(SYMBOLS, LABELS),
        "decoder": measure(SYMBOLS, LABELS)["decoder"]["i_ty"],
    }


def floats(results):
    return {name: float(value) for name, value in results.items()}


def test_a_collection_accumulates_and_resets():
    together = collection()
    together.update(SYMBOLS[:50] * 0, LABELS[:50])
    together.reset()
    for x, y in zip(SYMBOLS.split([100, 199, 1]), LABELS.split([100, 199, 1]), strict=True):
        assert float(together(x, y)["entropy"]) == pytest.approx(bits(x), abs=1e-6)
    assert floats(together.compute()) == pytest.approx(expected(), abs=1e-6)


def test_conditional_mutual_information():
    given = LABELS % 2
    value = bits(SYMBOLS, given) + bits(LABELS, given) - bits(SYMBOLS, LABELS, given) - bits(given)
    assert float(metrics.ConditionalMutualInformation()(SYMBOLS, LABELS, given)) == pytest.approx(value, abs=1e-6)


def test_plot_shows_the_values():
    metric = metrics.Entropy()
    values = [metric(SYMBOLS[:count]) for count in (2, 300)]
    _, axes = metric.plot(values)
    assert list(axes.lines[0].get_ydata()) == pytest.approx([float(value) for value in values])


def test_mistakes_and_saturation_are_named():
    with pytest.raises(ValueError, match="same number of rows"):
        metrics.MutualInformation().update(SYMBOLS, LABELS[1:])
    with pytest.raises(ValueError, match="pass labels"):
        metrics.EstimatorMetric(DecoderEstimator(), "i_ty")(X[:50])
    with pytest.warns(UserWarning, match="binning is saturated"):
        metrics.EstimatorMetric(BinningEstimator())(X[:50])


def test_with_self_log(tmp_path):
    class Logging(MLP):
        def build(self):
            super().build()
            self.kept = metrics.EstimatorMetric(KernelEstimator())

        def validation_step(self, batch, batch_idx):
            self.kept.update(self(batch[0]))
            self.log("kept", self.kept)

    run = fit(tmp_path, Logging, False)
    value = measure(run.model.eval()(X[VAL]))["kernel"]["i_xt"]
    assert float(run.trainer.callback_metrics["kept"]) == pytest.approx(value, abs=1e-4)


def on_two_ranks(fabric):
    for share in 70, 0:
        together, rows = collection(), slice(share) if fabric.global_rank else slice(share, None)
        for start in range(0, len(SYMBOLS[rows]), 64):
            together.update(SYMBOLS[rows][start : start + 64], LABELS[rows][start : start + 64])
        assert floats(together.compute()) == pytest.approx(expected(), abs=1e-6)
    print("agreed")


def test_two_processes_with_uneven_batches_or_none():
    script = (
        "import lightning, tests.test_metrics as t;"
        "lightning.Fabric(accelerator='cpu', devices=2, strategy='ddp_fork').launch(t.on_two_ranks)"
    )
    done = subprocess.run(
        [sys.executable, "-u", "-c", script], cwd=Path(__file__).parents[1], capture_output=True, timeout=200
    )
    assert done.stdout.count(b"agreed") == 2, done.stderr.decode()[-2000:]


def test_an_estimator_takes_groups_and_a_given_label():
    t = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    columns = {"x": t, "y": t[:, 0] > 0, "groups": torch.arange(200) // 4, "given": t[:, 0] + t[:, 1] > 0}
    metric = metrics.EstimatorMetric(DecoderEstimator(), "i_ty_conditional")
    for rows in torch.arange(200).split(70):
        metric.update(**{name: column[rows] for name, column in columns.items()})
    expected = measure(columns.pop("x"), **columns)["decoder"]["i_ty_conditional"]
    assert 0.3 < float(metric.compute()) == pytest.approx(expected)
