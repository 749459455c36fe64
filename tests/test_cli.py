import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lightning_mi import History
from lightning_mi.cli import main


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.arange(40) % 4
    np.savez("activations.npz", fc=np.random.default_rng(0).normal(size=(40, 3)) + labels[:, None])
    np.save("labels.npy", labels)


def call(line):
    try:
        return main(shlex.split(line))
    except SystemExit as stop:
        return stop.code


def test_the_demo_ends_with_tensorboard_and_the_reports_path(capsys):
    assert call("demo --epochs 1 --logdir 'my runs'") == 0
    *_, board, last = capsys.readouterr().out.splitlines()
    assert board.endswith("tensorboard --logdir 'my runs'")
    page = Path(last.removeprefix("Report: "))
    assert page.resolve() == Path("my runs/version_0/report.html").resolve()
    assert "net.9" in page.read_text("utf-8")
    assert call("analyze 'my runs' -o out") == 1
    assert "snapshots=True" in capsys.readouterr().err


def test_analyze_and_then_the_command_that_it_suggests(capsys):
    options = "--estimators kernel decoder --eps 0.5 percentile --bins 4 8 --range -3 6"
    assert call(f"analyze activations.npz --labels labels.npy -o 'out 1' {options}") == 0
    printed = capsys.readouterr()
    assert "Measuring: 100%" in printed.err
    assert "40 samples, H(Y) = 2.000 bits, layers fc" in printed.out
    names = "kernel decoder dbscan_eps0.5 dbscan_percentile binning_bins4 binning_bins8 layer"
    assert History.load("out 1").to_frame().estimator.unique().tolist() == names.split()
    assert call(printed.out.splitlines()[-1].partition("lightning-mi ")[2]) == 0
    assert "dbscan_percentile" in Path("out 1/report.html").read_text("utf-8")


@pytest.mark.parametrize("command", ["", "demo", "report", "analyze"])
def test_help_has_an_example(command, capsys):
    assert call(f"{command} --help") == 0
    assert f"example:\n  lightning-mi {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("", 2, "required"),
        ("demo --epochs 0", 2, "above 0"),
        ("demo --epochs 1 --logdir labels.npy", 1, "labels.npy"),
        ("analyze activations.npz", 2, "--output"),
        ("analyze activations.npz -o out --eps big", 2, "'big' is not a number"),
        ("analyze activations.npz -o out --eps -1", 1, "eps must be"),
        ("analyze activations.npz -o out --shuffles -1", 1, "shuffles must be"),
        ("analyze activations.npz -o out --labels typo.npy", 1, "typo.npy does not exist"),
        ("analyze activations.npz -o labels.npy/out", 1, "not a folder"),
        ("analyze typo -o out", 1, "typo does not exist"),
        ("report typo", 1, "typo does not exist"),
        ("report .", 1, "holds no information_plane"),
        ("report labels.npy", 1, "not a run"),
        ("report . -o labels.npy", 1, "is not a report"),
        ("report", 1, "Give the runs"),
        ("report -e relu", 1, "a name and then its runs"),
        ("report . -o .", 1, "is a folder"),
    ],
)
def test_errors_are_one_line_and_change_nothing(line, code, cause, capsys):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert call(line) == code
    (error,) = capsys.readouterr().err.splitlines()
    assert cause in error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_real_process_fails_cleanly_and_loads_no_plotting_library():
    script = (
        "import sys; from lightning_mi.cli import main; code = main(['analyze', 'typo', '-o', 'out']);"
        "print('plotly' in sys.modules, 'lightning_mi.figures' in sys.modules); sys.exit(code)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "False False\n")
    assert done.stderr == "lightning-mi: error: typo does not exist.\n"
