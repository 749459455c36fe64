"""What the page shows, as JSON data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from lightning_mi.figures.epochs import EpochScale, epoch_text
from lightning_mi.figures.experiments import cohort_name, cohort_notes, cohorts_of
from lightning_mi.figures.findings import findings
from lightning_mi.figures.placing import tick_names
from lightning_mi.figures.series import ABOUT_INPUT, Series, plane_axes
from lightning_mi.figures.style import EPOCH_COLOURS, colours
from lightning_mi.figures.tracks import Curve, Track, ending_notes, size_notes
from lightning_mi.history import History
from lightning_mi.history.ladders import factor_of, name_at

_FACTORS = [factor_of(rung) for rung in (-8, -4, -2, 0, 2, 4, 8)]


def page_content(runs: Mapping[str, History]) -> dict[str, Any]:
    """Each split of each run, and then the means of those that can be averaged."""
    splits = list(dict.fromkeys(split for run in runs.values() for split in run.splits))
    splits.sort(key=lambda split: split != "val")
    means, singles, notes = [], [], []
    for split in splits:
        cohorts, suffix = cohorts_of(runs, split), f" ({split})" if len(splits) > 1 else ""
        notes += cohort_notes(cohorts, split)
        means += [Track(c, split, f"Mean of {cohort_name(c)}{suffix}") for c in cohorts if len(c) > 1]
        measured = [name for name in runs if any(name in cohort for cohort in cohorts)]
        singles += [Track({name: runs[name]}, split, f"{name}{suffix}") for name in measured]
    tracks = [track for track in singles + means if track.series]
    if not tracks:
        raise ValueError("There is nothing to report: no measurement has a value.")
    notes += size_notes(singles, notes)
    notes += [note for track in means for note in ending_notes(track)]
    notes += [f"{name} has no measurements." for name, run in runs.items() if not len(run)]
    return {
        "runs": list(runs),
        "notes": list(dict.fromkeys(notes)),
        "epochColours": [[place, to_hex(EPOCH_COLOURS(place))] for place in np.linspace(0, 1, 17).tolist()],
        "tracks": [_track(track) for track in tracks],
    }


def _track(track: Track) -> dict[str, Any]:
    scale = EpochScale([track.epochs])
    layers = list(dict.fromkeys([*track.widths, *(name for s in track.series for name in track.layers(s))]))
    palette = colours(len(track.widths)) + colours(len(layers) - len(track.widths))
    ticks, labels = scale.ticks()
    facts = [f"n = {track.num_samples:,}", f"split {track.split}"]
    facts += [] if track.label_entropy is None else [f"H(Y) = {track.label_entropy:.3f} bits"]
    end = f"{track.clock} {epoch_text(track.epochs[-1])}"
    # A model that is measured outside any run has no epoch, which is stored as 0.
    once = "one measurement" + f" at {end}" * bool(track.epochs[-1])
    facts += [f"{len(track.epochs):,} measurements to {end}" if len(track.epochs) > 1 else once]
    loss, drawn = track.loss(), [series for series in track.series if not series.is_companion]
    return {
        "label": track.label,
        "facts": " · ".join(facts),
        "band": track.band_meaning,
        "clock": track.clock,
        "epochs": [epoch_text(epoch) for epoch in track.epochs],
        "places": _numbers(scale.norm(track.epochs)),
        "colours": [to_hex(colour) for colour in EPOCH_COLOURS(scale.norm(track.epochs))],
        "ticks": {"places": _numbers(scale.norm(np.array(ticks))), "labels": labels},
        "layers": [
            {"name": name, "tick": tick, "colour": colour, "width": track.widths.get(name)}
            for name, tick, colour in zip(layers, tick_names(layers), palette, strict=True)
        ],
        "series": [_series(track, series, layers) for series in drawn],
        "radii": _radii(track, drawn, layers),
        "views": _views(track),
        "loss": loss
        and {
            **_curve(loss),
            "places": _numbers(scale.norm(loss.epochs)),
            "epochs": [epoch_text(epoch) for epoch in loss.epochs],
        },
        "findings": list(findings(track).items()),
    }


def _series(track: Track, series: Series, layers: list[str]) -> dict[str, Any]:
    having = track.layers(series)
    return {
        "key": str(series),
        "label": series.label,
        "symbol": series.symbol,
        "inBits": series.in_bits,
        "unit": series.unit,
        "ceiling": track.ceiling(series),
        "curves": [_curve(track.curve(layer, series)) if layer in having else None for layer in layers],
    }


def _radii(track: Track, drawn: list[Series], layers: list[str]) -> list[dict[str, Any]]:
    """For some multiples of the default radius, the curves that take the place of the series' own."""
    runs = track.runs.values()
    laddered = [series for series in drawn if all(_has_ladder(run, track.split, series.estimator) for run in runs)]
    if not laddered:
        return []
    wider = Track({name: run.at_radii(_FACTORS) for name, run in track.runs.items()}, track.split)
    options = []
    for factor in _FACTORS:
        others = {one: Series(name_at(one.estimator, factor), one.quantity) for one in laddered if factor != 1}
        learnt = [
            (name, run.calibrations(track.split, name).get(laddered[0].estimator)) for run in runs for name in layers
        ]
        radii = [f"{name} {factor * one['eps']:.3g}" for name, one in learnt if one]
        options.append(
            {
                "label": "default" if factor == 1 else f"{factor:.3g} × default",
                "text": f"DBSCAN's radius: {', '.join(radii)}." if len(runs) == 1 else "Each run has its own radius.",
                "curves": {str(one): _series(wider, other, layers)["curves"] for one, other in others.items()},
            }
        )
    return options


def _has_ladder(run: History, split: str, estimator: str) -> bool:
    return any(key[::2] == (split, estimator) for key in run.ladders)


def _views(track: Track) -> list[dict[str, Any]]:
    """The planes to switch between: the default one, and one for every other series about the input."""
    default = plane_axes(track.series)
    others = [plane_axes(track.series, str(s)) for s in track.series if s.in_bits and s.quantity in ABOUT_INPUT]
    views = []
    for across, up in dict.fromkeys([default, *others]):
        if across is None:
            across, up = up or track.series[0], None
        label = f"{across.estimator} {across.symbol}"
        if up:
            label += " and I(T;Y)" if up.estimator == across.estimator else f", {up.estimator} I(T;Y)"
        views.append({"label": label, "x": str(across), "y": up and str(up)})
    return views


def _curve(curve: Curve) -> dict[str, Any]:
    return {
        "values": _numbers(curve.values),
        "saturated": curve.saturated.astype(int).tolist(),
        "reach": None if curve.reach is None else _numbers(curve.reach),
    }


def _numbers(values: Any) -> list[float | None]:
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in np.asarray(values).tolist()]
