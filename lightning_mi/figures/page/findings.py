"""The findings of `diagnose` for a run, or for seeds with the number of runs in which each holds."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_mi.diagnosis import KINDS, Finding

# A best layer's sentence needs no heading.
_HEADINGS = {"best_layer": "", "attribute": "a further target held"}


def gather_findings(by_run: Mapping[str, Sequence[Finding]]) -> list[dict[str, Any]]:
    """The most urgent first, each with a heading and every run's own words. No finding is made from a mean curve.

    Runs agree on a best layer only if they name the same one. Any other finding counts in whichever layer it shows.
    """
    alike: dict[tuple[str, str | None, str | None], dict[str, Finding]] = {}
    for run, findings in by_run.items():
        for one in findings:
            alike.setdefault((one.kind, one.target, one.layer if one.kind == "best_layer" else None), {})[run] = one
    entries = []
    for (kind, *_), found in sorted(alike.items(), key=lambda entry: (KINDS.index(entry[0][0]), -len(entry[1]))):
        is_alarm = any(one.is_alarm for one in found.values())
        words = [_HEADINGS.get(kind, kind.replace("_", " "))]
        if len(by_run) > 1:
            words.append(f"in {len(found)} of {len(by_run)} runs")
        heading = " ".join(words).strip().capitalize()
        texts = [f"{run}: " * (len(by_run) > 1) + one.text for run, one in found.items()]
        entries.append({"heading": heading and f"{heading}.", "isAlarm": is_alarm, "texts": texts})
    return entries
