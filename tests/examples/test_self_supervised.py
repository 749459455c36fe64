import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples import self_supervised
from lightning_mi import History, diagnose


@pytest.mark.usefixtures("mnist_folder")
def test_only_the_run_without_stop_gradient_collapses_by_our_word_and_by_the_papers_check(tmp_path):
    self_supervised.main(["--quick", "--logdir", str(tmp_path)])
    kinds, spreads = {}, {}
    for name in "with", "without":
        folder = tmp_path / f"{name}-stop-gradient" / "version_0"
        kinds[name] = {finding.kind: finding.layer for finding in diagnose(History.load(folder))}
        assert "i_ty_floor" not in set(History.load(folder).to_frame().quantity), "An embedding scores no classes."
        spreads[name] = EventAccumulator(str(folder)).Reload().Scalars("val_spread")[-1].value
    assert spreads["without"] < 0.01 < 0.5 < spreads["with"]
    assert list(kinds["with"]) == ["best_layer", "compression"]
    assert list(kinds["without"]) == ["collapse", "best_layer"]
    assert kinds["without"]["collapse"] == "projector"
    assert (tmp_path / "self-supervised.png").exists()
