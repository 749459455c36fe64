"""What the studies' commands share: their options, and an output folder that belongs to one setting."""

import argparse
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from matplotlib.figure import Figure


def options(name: str, description: str | None) -> argparse.ArgumentParser:
    """A parser with --out and --quick."""
    parser = argparse.ArgumentParser(
        f"python -m examples.studies.{name}",
        description=description,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("--out", type=Path, default=Path("runs", name), metavar="DIR", help="give it again to resume")
    parser.add_argument("--quick", action="store_true", help="a tiny version that downloads nothing")
    return parser


def begin(out: Path, settings: Any) -> None:
    """Claim a folder for a dataclass of settings, or stop if it holds anything else."""
    wanted, file = json.loads(json.dumps(asdict(settings))), out / "settings.json"
    if file.exists():
        found = json.loads(file.read_text())
        if changed := [key for key in wanted | found if found.get(key) != wanted.get(key)]:
            changes = "; ".join(f"{key} was {found.get(key)} and is {wanted.get(key)}" for key in changed)
            raise SystemExit(f"{out} was made with other settings: {changes}. Give another --out.")
    elif out.exists() and any(out.iterdir()):
        raise SystemExit(f"{out} is not empty and is no study's folder. Give another --out.")
    else:
        out.mkdir(parents=True, exist_ok=True)
        write_json(file, wanted)
    # Lightning would repeat its advice on devices and workers for every run.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", PossibleUserWarning)


def write_json(file: Path, content: Any) -> None:
    """Whole or not at all, since a later command takes the file's presence as a fact."""
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(content, indent=1))
    draft.replace(file)


def publish(out: Path, **results: pd.DataFrame | Figure) -> None:
    """Save figures as `<name>.png` and tables as `<name>.csv`, and print the tables."""
    for name, result in results.items():
        if isinstance(result, Figure):
            result.savefig(out / f"{name}.png", dpi=130)
        else:
            result.to_csv(out / f"{name}.csv")
            print(f"\n{name}\n{result.to_string(float_format='{:.3f}'.format)}")
    print(f"\nFigures and tables are in {out}")
