"""How often `diagnose` catches a planted fault, and how often it is wrong: `python -m benchmarks.alarms`. Needs MNIST.

Histories are kept in --folder, so a second call tries the rules again without training.
"""

import argparse
import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from benchmarks.alarm_runs import HARD_RECIPES, NEW_RECIPES, RECIPES, run
from benchmarks.timing import use_one_thread
from lightning_mi import History, diagnose
from lightning_mi.diagnosis import CollapseWatch
from lightning_mi.history import LayerReading, Value

EVERY_RECIPE = RECIPES | NEW_RECIPES | HARD_RECIPES
_PLAIN = [*RECIPES, *NEW_RECIPES]
# Recipes, their encoder and their first seed. No rule was chosen on the held-out set.
SETS = {
    "tuning": [(RECIPES, "relu", 0), (RECIPES, "tanh", 100)],
    "development": [
        (_PLAIN, "convolutional", 1000),
        (_PLAIN, "residual", 1100),
        (HARD_RECIPES, "convolutional", 2000),
        (HARD_RECIPES, "residual", 2100),
    ],
    "held-out": [
        (HARD_RECIPES, "convolutional", 2400),
        (HARD_RECIPES, "residual", 2500),
        (_PLAIN[::2], "convolutional", 2200),
        (_PLAIN[1::2], "residual", 2300),
    ],
}


def truth(checks: dict[str, float]) -> str | None:
    """What a model's own outputs show: a kind of fault, "" for health, or None for something between."""
    if "spread" in checks:
        return "collapse" if checks["spread"] < 0.02 else "" if checks["spread"] > 0.1 else None
    gap = checks["train"] - checks["val"]
    if checks["train"] < 0.05:
        return "collapse"
    return "memorisation" if gap > 0.3 else "" if gap < 0.15 and checks["val"] > 0.25 else None


def growing(history: History) -> Iterator[History]:
    """One History that takes in another's measurements, one at a time."""
    copy, (keys, values, saturated), splits = History(), history.columns(), history.splits
    for split, facts in splits.items():
        copy.describe(split, facts.num_samples, facts.label_entropy)
    for moment, row, marks in zip(history.moments, values, saturated, strict=True):
        readings = {
            split: {k: LayerReading(width=w, random=history.is_random(split, k)) for k, w in facts.widths.items()}
            for split, facts in splits.items()
        }
        for place in np.flatnonzero(~np.isnan(row)):
            split, layer, estimator, quantity, _ = keys[place]
            reading = readings[split].setdefault(layer, LayerReading())
            reading.values[estimator, quantity] = Value(row[place], marks[place])
        copy.record(*moment, readings)
        yield copy


def announced(history: History) -> bool:
    """Whether a collapse would have been announced at any time during the run."""
    watch = None
    return any((watch := watch or CollapseWatch(so_far)).update() for so_far in growing(history))


def stored(folder: Path, recipe: str, encoder: str, seed: int) -> tuple[History, dict[str, float]]:
    """A run's History and checks. It is trained if the folder does not have them."""
    place = folder / f"{recipe}, {encoder}"
    if not (place / "checks.json").exists():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            history, checks = run(EVERY_RECIPE[recipe], encoder, seed)
        history.save(place)
        (place / "checks.json").write_text(json.dumps(checks))
    return History.load(place), json.loads((place / "checks.json").read_text())


def score(recipe: str, history: History, checks: dict[str, float]) -> dict[str, object]:
    """One run's line. It counts only if its checks confirm what its recipe was meant to give."""
    fault, findings = EVERY_RECIPE[recipe].fault, diagnose(history)
    alarms = {finding.kind for finding in findings if finding.is_alarm}
    live = {"collapse"} if announced(history) else set()
    return {
        "planted": fault or "none",
        "recipe": recipe,
        "confirmed": truth(checks) == fault,
        "caught": fault in alarms,
        "announced": fault in live,
        "false alarm": bool((alarms | live) - {fault}),
        "caution": any(finding.kind == "caution" for finding in findings),
        "called compression": fault == "collapse" and any(finding.kind == "compression" for finding in findings),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", choices=SETS, default="held-out")
    parser.add_argument("--folder", type=Path, default=Path("lightning_logs/alarms"))
    arguments = parser.parse_args(argv)
    use_one_thread()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    parts, lines = SETS[arguments.set], []
    runs = [(name, encoder, seed + place) for names, encoder, seed in parts for place, name in enumerate(names)]
    for recipe, encoder, seed in tqdm(runs, unit="run", disable=None):
        history, checks = stored(arguments.folder / arguments.set, recipe, encoder, seed)
        lines.append(line := score(recipe, history, checks))
        missed = line["planted"] != "none" and not line["caught"]
        if missed or line["false alarm"] or not line["confirmed"]:
            what = "Not confirmed" if not line["confirmed"] else "Missed" if missed else "False alarm"
            said = [finding.kind for finding in diagnose(history) if finding.is_alarm]
            tqdm.write(f"{what}: {recipe}, {encoder}. Alarms at the end: {said}. Checks: {checks}")
    frame = pd.DataFrame(lines).query("confirmed")
    print(frame.groupby(["planted", "recipe"], sort=False).sum().to_string(), end="\n\n")
    print(frame.drop(columns="recipe").groupby("planted", sort=False).sum().to_string())


if __name__ == "__main__":
    main()
