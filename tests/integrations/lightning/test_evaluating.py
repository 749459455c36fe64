"""`trainer.validate` and `trainer.test` measure once, beside the fit."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_mi import History, InformationPlaneCallback
from tests.integrations.lightning.test_resuming import saving
from tests.support.data import Stream
from tests.support.models import MLP, X, Y
from tests.support.runs import assert_right, events, fit, loaders, make_trainer, without_dbscan

ROWS = slice(300, 400)


class Tested(MLP):
    __test__ = False

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), batch_size=1)


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_was_never_fitted(tmp_path, stage, stream):
    model, callback = Tested(), InformationPlaneCallback()
    loader = DataLoader(Stream(ROWS) if stream else model.dataset(ROWS), 16)
    plain = getattr(make_trainer(tmp_path, []), stage)(model, loader, verbose=False)
    assert getattr(make_trainer(tmp_path, [callback]), stage)(model, loader, verbose=False) == plain
    assert callback.history is callback.evaluation
    assert (len(callback.history), list(callback.history.splits)) == (1, [stage])
    assert_right(callback.history.to_frame(), model, ROWS)
    assert History.load(tmp_path).folder == f"{tmp_path}/information_plane-{stage}"
    assert not callback.state_dict()["history"]["meta"]["splits"]


def test_the_fit_keeps_its_history_files_and_curves(tmp_path):
    run = fit(tmp_path, Tested, {"data": {"train": "train", "val": "val"}}, logger=True)
    before, folder = run.frame, run.trainer.log_dir
    run.trainer.test(run.model, DataLoader(run.model.dataset(ROWS), 16), verbose=False)
    assert run.frame.equals(before)
    assert History.load(folder).to_frame().equals(before)
    assert run.callback.evaluation.moments == [(2, 20)]
    assert_right(run.callback.evaluation.to_frame(), run.model, ROWS)
    board = events(folder)
    assert (len(board.Scalars("mi_kernel_i_xt/val/net.4")), len(board.Scalars("mi_kernel_i_xt/test/net.4"))) == (6, 1)

    run.trainer.fit_loop.max_epochs = 3
    run.trainer.fit(run.model, *loaders(run.model))
    assert (run.steps, set(run.frame.split)) == ([0, 2, 4, 8, 10, 20, 30], {"train", "val"})
    assert History.load(f"{folder}/information_plane-test").to_frame().equals(run.callback.evaluation.to_frame())


def test_a_checkpoint_is_measured_at_its_own_step_and_its_history_stays(tmp_path):
    run = fit(tmp_path, **saving(tmp_path))
    model, callback = MLP(), InformationPlaneCallback()
    trainer = make_trainer(tmp_path, [callback])
    trainer.validate(model, loaders(model)[1], ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    assert without_dbscan(callback.history.to_frame()).equals(without_dbscan(run.frame.query("step <= 10")))
    assert callback.evaluation.moments == [(1, 10)]
    assert_right(callback.evaluation.to_frame(), model)
    assert History.load(tmp_path).to_frame().equals(run.frame)

    trainer.fit(model, *loaders(model))
    assert callback.history.moments[0] == (0, 0)
    assert len(callback.history) == 6
    assert History.load(tmp_path / "information_plane-validate").moments == [(1, 10)]


def test_a_second_evaluation_keeps_the_first(tmp_path):
    model, callback = MLP(), InformationPlaneCallback(data={"val": "val", "own": (X[:40], Y[:40])})
    for count in 50, 60:
        make_trainer(tmp_path, [callback]).validate(model, DataLoader(model.dataset(slice(count)), 16), verbose=False)
    kept = [History.load(tmp_path / f"information_plane-validate{end}").splits for end in (".1", "")]
    assert [{name: facts.num_samples for name, facts in splits.items()} for splits in kept] == [
        {"validate": 50, "own": 40},
        {"validate": 60, "own": 40},
    ]


@pytest.mark.parametrize("options", [{"layers": "nowhere"}, {"labels": "lable"}])
def test_a_mistake_does_not_cost_the_users_result(tmp_path, options):
    model, callback = MLP(), InformationPlaneCallback(**options)
    with pytest.warns(UserWarning, match="nowhere|lable"):
        assert "val_loss" in make_trainer(tmp_path, [callback]).validate(model, loaders(model)[1], verbose=False)[0]
    assert callback.evaluation is None


def test_the_files_that_a_test_step_writes_are_its_own(tmp_path):
    class Predicting(MLP):
        def test_step(self, batch, batch_idx):
            with open(tmp_path / "submission.csv", "a") as file:
                file.writelines(f"{digit}\n" for digit in self(batch[0]).argmax(1).tolist())

    model, callback = Predicting(), InformationPlaneCallback()
    make_trainer(tmp_path, [callback]).test(model, DataLoader(model.dataset(ROWS), 16), verbose=False)
    assert len((tmp_path / "submission.csv").read_text().split()) == 100
    assert_right(callback.history.to_frame(), model, ROWS)


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_moment_is_that_of_the_weights(tmp_path, weights_only):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=8, save_weights_only=weights_only)
    run = fit(tmp_path, max_steps=13, extra=lambda: [saver], enable_checkpointing=True)
    found = []
    for checkpoint in None, tmp_path / "step=8.ckpt", None:
        run.trainer.validate(run.model, loaders(run.model)[1], ckpt_path=checkpoint, verbose=False)
        found.append((run.callback.evaluation.clock, *run.callback.evaluation.moments[0]))
    assert found == [("epoch", 1.3, 13), ("step", 8, 8), ("step", 8, 8)]
