"""No run loses its files to another, wherever they lie."""

import shutil

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from lightning_mi import History, Tracker, analyze
from tests.support.models import MLP, X, Y


class Objects(MemoryFileSystem):
    """Like an object store, it cannot append."""

    protocol = "store"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("store:/"))

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode.replace("a", "w"), **options)


fsspec.register_implementation("store", Objects, clobber=True)


def tracker(folder, samples):
    made = Tracker(MLP(), (X[:samples], Y[:samples]), log_dir=folder, snapshots=True, layers="net.4")
    # TensorBoard's writer knows fewer kinds of folder than the History does.
    made._host.loggers = lambda prefix: []
    return made


@pytest.mark.parametrize("root", ["{}/plain", "{}/net::v2", "store:/{}/lr=[1,2]*", "memory:/{}/net::v2"])
def test_runs_that_share_a_folder_at_one_time_each_keep_everything(tmp_path, root):
    folder, runs = root.format(tmp_path), []
    for step in range(4):
        runs += [tracker(folder, 40 + step)] * (step < 3)
        for run in runs:
            run.measure(step)
    assert [run.history.folder.removeprefix(folder) for run in runs] == [
        f"/information_plane{end}" for end in (".1", ".2", "")
    ]
    for run in runs:
        assert History.load(run.history.folder).to_frame().equals(run.history.to_frame())
        assert analyze(run.history.folder, progress=False).to_frame().equals(run.history.to_frame())
    assert [path.name for path in tmp_path.iterdir()] == ([] if "://" in folder else [root[3:]])


def test_a_folder_that_is_deleted_during_the_run_is_written_again(tmp_path):
    run = tracker(tmp_path, 40)
    run.measure(0)
    shutil.rmtree(tmp_path / "information_plane")
    run.measure(1)
    assert len(History.load(tmp_path)) == 2
