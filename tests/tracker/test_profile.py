"""`profile` on a model and on files of weights as people save them."""

import argparse
import copy
import os
from collections import defaultdict, deque

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_mi import History, KernelEstimator, measure, profile
from tests.support import models
from tests.support.models import MLP, VAL, X, Y
from tests.support.runs import assert_right, fit, loaders

DATA = X[VAL], Y[VAL]


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 3), nn.Tanh(), nn.Linear(3, 10))


def outputs(checkpoints, model=None):
    """The steps, and the output's I(X;T) at each."""
    history = profile(model or network(99), DATA, checkpoints=checkpoints, estimators=KernelEstimator())
    curve = history.to_frame().query("estimator == 'kernel'").groupby("step").value.last()
    return history.clock, curve.to_dict()


def by_hand(seeds):
    return pytest.approx({step: measure(network(seed)(X[VAL]))["kernel"]["i_xt"] for step, seed in seeds.items()})


def test_a_trained_model_in_one_call(tmp_path):
    model = fit(tmp_path, callback=False, accelerator="cpu").model
    history = profile(model, DATA, log_dir=tmp_path)
    assert_right(history.to_frame(), model)
    assert History.load(tmp_path).to_frame().equals(history.to_frame())


@pytest.mark.parametrize(("saving", "clock"), [({}, "epoch"), ({"every_n_train_steps": 5}, "step")])
def test_lightning_checkpoints_give_the_live_curves_and_leave_the_model(tmp_path, saving, clock):
    saver = ModelCheckpoint(tmp_path / "checkpoints", "{val_loss:.2f}-{step}", save_top_k=-1, save_last=True, **saving)
    options = {"extra": lambda: [saver], "enable_checkpointing": True, "accelerator": "cpu"}
    run = fit(tmp_path, models.ResNet, {"every_n_steps": 5}, **options)
    model = models.ResNet()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    history = profile(model, {"val": loaders(model)[1]}, checkpoints=tmp_path)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (before, random), rtol=0, atol=0)
    steps = [5, 10, 15, 20] if saving else [10, 20]
    assert (history.clock, history.moments) == (clock, [(step if saving else step / 10, step) for step in steps])
    found, live = (
        f.query("estimator == 'kernel' and step in @steps", local_dict={"steps": steps})
        for f in (history.to_frame(), run.frame)
    )
    assert found.value.tolist() == live.value.tolist()


SAVERS = {
    "state dict": lambda weights, path: torch.save(weights, f"{path}.pt"),
    "safetensors": lambda weights, path: safetensors.torch.save_file(weights, f"{path}.safetensors"),
    "old format": lambda weights, path: torch.save(weights, f"{path}.PTH", _use_new_zipfile_serialization=False),
    "wrapped": lambda weights, path: torch.save({f"module._orig_mod.{k}": v for k, v in weights.items()}, f"{path}.pt"),
    "with more": lambda weights, path: torch.save(
        {"model": weights, "args": argparse.Namespace(lr=1), "logs": defaultdict(list, loss=deque([1]))}, f"{path}.pt"
    ),
}


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize(
    ("name", "clock"),
    [("net{}", "step"), ("resnet18_{}_acc0.91", "step"), ("epoch_{}", "epoch"), ("v2-step={}", "step")],
)
def test_files_are_put_in_order_by_their_names(tmp_path, kind, name, clock):
    for number in 2, 10, 100:
        SAVERS[kind](network(number).state_dict(), tmp_path / name.format(number))
    (tmp_path / "notes.txt").write_text("not weights")
    assert outputs(tmp_path) == (clock, by_hand({2: 2, 10: 10, 100: 100}))


def test_a_score_in_the_names_never_decides_the_order(tmp_path):
    for number, score in (2, 93), (3, 88):
        torch.save(network(number).state_dict(), tmp_path / f"net_{number}_acc{score}.pt")
        torch.save(network(number).state_dict(), tmp_path / f"other_{number}_{score}.pt")
    assert outputs(tmp_path / "net_*")[1] == by_hand({2: 2, 3: 3})
    with pytest.raises(ValueError, match="two orders"):
        outputs(tmp_path / "other_*")


def test_a_files_own_step_outranks_its_name(tmp_path):
    for name, step in ("best", 30), ("1", 50), ("2", 0):
        torch.save({"model_state_dict": network(step).state_dict(), "step": step}, tmp_path / f"{name}.pt")
    assert outputs(str(tmp_path / "*.pt"))[1] == by_hand({0: 0, 30: 30, 50: 50})
    assert outputs([tmp_path / "1.pt", tmp_path / "best.pt"])[1] == by_hand({30: 30, 50: 50})


def test_a_part_of_a_lightning_module_and_tied_weights(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    model[2].weight = model[0].weight
    safetensors.torch.save_model(nn.ModuleDict({"net": model, "other": nn.Linear(2, 2)}), tmp_path / "tied.safetensors")
    expected = measure(model(X[VAL]))["kernel"]["i_xt"]
    nn.init.normal_(model[0].weight)
    assert outputs(tmp_path, model)[1] == pytest.approx({0: expected})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_file_never_runs(tmp_path, zipped):
    content = {"state_dict": network(1).state_dict(), "extra": Trap(str(tmp_path / "ran"))}
    torch.save(content, tmp_path / "1.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=r"1\.pt .*never loaded"):
        outputs(tmp_path)
    assert not (tmp_path / "ran").exists()


GOOD = network(0).state_dict()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("2.pt", MLP().state_dict(), r"2\.pt does not fit the model: it lacks 2.weight"),
        ("2.pt", GOOD | {"3.weight": torch.ones(1)}, r"2\.pt does not fit.*also has 3.weight"),
        (
            "2.pt",
            GOOD | {"0.bias": torch.ones(5)},
            r"2\.pt does not fit.*0.bias has shape \(5,\) and the model's \(3,\)",
        ),
        ("2.pt", {f"{net}.{k}": v for net in ("a", "b") for k, v in GOOD.items()}, "more than once"),
        ("2.pt", network(0), r"2\.pt .*never loaded"),
        ("2.pt", {"state": {}, "param_groups": []}, r"2\.pt holds no state dict"),
        ("2.pt", b"PK\x03\x04 cut off", r"2\.pt is cut off"),
        ("2.safetensors", b"", r"2\.safetensors is cut off"),
        ("step_2k.pt", GOOD, r"step_2k\.pt has no step"),
        ("best.pt", GOOD, r"best\.pt has no step"),
        ("step_1.ckpt", network(5).state_dict(), "both of step 1, and differ"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_does_not_fit_is_named_before_any_work(tmp_path, name, content, message):
    torch.save(GOOD, tmp_path / "step_1.pt")
    (tmp_path / name).write_bytes(content) if isinstance(content, bytes) else torch.save(content, tmp_path / name)
    with pytest.raises(ValueError, match=message):
        profile(network(9), DATA, checkpoints=tmp_path, log_dir=tmp_path / "logs")
    assert not (tmp_path / "logs").exists()


def test_the_model_is_as_it_was_after_a_failure(tmp_path):
    torch.save(GOOD, tmp_path / "1.pt")
    model = network(3)
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        profile(model, DATA, checkpoints=tmp_path, forward=lambda model, batch: 1 / 0)
    torch.testing.assert_close(model.state_dict(), network(3).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("path", "message"), [("nowhere", "does not exist"), (".", "holds no .ckpt")])
def test_missing_files_are_named(tmp_path, path, message):
    with pytest.raises(FileNotFoundError, match=message):
        outputs(tmp_path / path)
