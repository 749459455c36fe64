"""Plain sentences about a track, computed from its values."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lightning_mi.figures.epochs import epoch_text
from lightning_mi.figures.series import Series, best, plane_axes
from lightning_mi.figures.tracks import Curve, Track

# The least fall that is called compression, in bits. A curve's wobble alone gives its peak a small lead.
LEAST_FALL = 0.25
_WIDE_GAP = 1.0


class Fall(NamedTuple):
    """How far a curve ends below its peak. A saturated peak makes that a lower bound."""

    bits: float
    peak: float
    peak_epoch: float
    end: float
    at_least: bool


def fall_of(curve: Curve) -> Fall | None:
    """None if the last value is missing or saturated, since nothing can then be said."""
    if np.isnan(curve.values[-1]) or curve.saturated[-1]:
        return None
    top = int(np.nanargmax(curve.values))
    peak, end = float(curve.values[top]), float(curve.values[-1])
    return Fall(peak - end, peak, float(curve.epochs[top]), end, bool(curve.saturated[top]))


def findings(track: Track) -> dict[str, list[str]]:
    """Sentences under the headings Compression, Saturation and Agreement; for one measurement, Depth and Saturation."""
    across, up = plane_axes(track.series)
    if len(track.epochs) == 1:
        return {"Depth": _depth(track, across, up), "Saturation": _saturation(track)}
    return {
        "Compression": _compression(track, across) + _label_information(track, across, up),
        "Saturation": _saturation(track),
        "Agreement": _agreement(track),
    }


def _depth(track: Track, across: Series | None, up: Series | None) -> list[str]:
    sentences = ["There is one measurement, so nothing can be said of change over training."]
    for series in filter(None, (across, up)):
        curves = {layer: track.curve(layer, series) for layer in track.layers(series)}
        sound = {layer: float(curve.values[0]) for layer, curve in curves.items() if not curve.saturated[0]}
        if sound:
            top, last = max(sound, key=sound.__getitem__), list(sound)[-1]
            sentence = f"{series.estimator} {series.symbol} is highest on {top}, with {sound[top]:.2f} bits"
            sentence += f", and {sound[last]:.2f} on {last}" * (top != last)
            sentences.append(sentence + "." + " Saturated layers are left out." * (len(sound) < len(curves)))
    return sentences + _above_the_input(track, across, up)


def _falls(track: Track, series: Series) -> dict[str, Fall | None]:
    return {layer: fall_of(track.curve(layer, series)) for layer in track.layers(series)}


def _compression(track: Track, series: Series | None) -> list[str]:
    if series is None:
        return ["No estimate of I(X;T) was recorded."]
    falls, source = _falls(track, series), f"{series.estimator} {series.symbol}"
    sentences = [
        f"{layer} compressed by {'at least ' * fall.at_least}{fall.bits:.2f} bits: {source} fell from "
        f"{fall.peak:.2f} at {track.clock} {epoch_text(fall.peak_epoch)} to {fall.end:.2f} at the end."
        for layer, fall in falls.items()
        if fall and fall.bits >= LEAST_FALL
    ]
    if level := [layer for layer, fall in falls.items() if fall and fall.bits < LEAST_FALL]:
        sentences.append(f"{_listed(level)} did not compress: {source} ends within {LEAST_FALL} bits of its peak.")
    if unknown := [layer for layer, fall in falls.items() if fall is None]:
        sentences.append(f"Nothing can be said of {_listed(unknown)}: the last {source} is saturated or missing.")
    return sentences


def _label_information(track: Track, across: Series | None, up: Series | None) -> list[str]:
    if up is None or track.label_entropy is None:
        return []
    sentences, layer = [], track.layers(up)[-1]
    curve = track.curve(layer, up)
    if not (curve.saturated[[0, -1]].any() or np.isnan(curve.values[[0, -1]]).any()):
        start = f", from {curve.values[0]:.2f} at {track.clock} {epoch_text(curve.epochs[0])}"
        sentences.append(
            f"{layer} ends with {curve.values[-1]:.2f} of the label's {track.label_entropy:.2f} bits{start} "
            f"({up.estimator} I(T;Y))."
        )
    return sentences + _above_the_input(track, across, up)


def _above_the_input(track: Track, across: Series | None, up: Series | None) -> list[str]:
    sentences = []
    if across and up and across.quantity == "i_xt" and across.estimator != up.estimator:
        gaps = {name: track.curve(name, up).values - track.curve(name, across).values for name in track.layers(up)}
        if above := [name for name, gap in gaps.items() if (gap > 0.05).any()]:
            sentences.append(
                f"I(T;Y) exceeds I(X;T){' at times' * (len(track.epochs) > 1)} on {_listed(above)}. That can happen "
                f"because {up.estimator} and {across.estimator} see the layer at different resolutions."
            )
    return sentences


def _saturation(track: Track) -> list[str]:
    sentences = []
    for quantity in ("i_xt", "i_ty"):
        candidates = [series for series in track.series if series.quantity == quantity]
        shares = {series: _saturated_shares(track, series) for series in candidates}
        for series, layers in shares.items():
            if not layers:
                continue
            sound = [s for s in candidates if set(layers) <= set(track.layers(s)) - set(shares[s])]
            if other := best(sound, [quantity]):
                advice = f"Use {other.estimator} instead."
            elif not any(s.estimator in ("kernel", "decoder") for s in candidates):
                advice = f"Measure again with the {'kernel' if quantity == 'i_xt' else 'decoder'} estimator."
            else:
                advice = "No estimator of this run is clear on all of those; more samples raise the ceiling."
            parts = [f"{layer} ({_percent(share)})" for layer, share in layers.items()]
            where = _listed([f"{parts[0][:-1]} of measurements)", *parts[1:]] if len(track.epochs) > 1 else layers)
            sentences.append(f"{series.estimator} {series.symbol} is saturated on {where}. {advice}")
    return sentences or ["No estimate of I(X;T) or I(T;Y) is saturated."]


def _saturated_shares(track: Track, series: Series) -> dict[str, float]:
    curves = {layer: track.curve(layer, series) for layer in track.layers(series)}
    return {layer: float(curve.saturated.mean()) for layer, curve in curves.items() if curve.saturated.any()}


def _agreement(track: Track) -> list[str]:
    falls = {series.estimator: _falls(track, series) for series in track.series if series.quantity == "i_xt"}
    sentences, agreed = [], []
    for layer in track.widths:
        bits = {name: fall.bits for name, by_layer in falls.items() if (fall := by_layer.get(layer))}
        yes = [f"{name} ({fall:.2f} bits)" for name, fall in bits.items() if fall >= LEAST_FALL]
        no = [f"{name} ({fall:.2f})" for name, fall in bits.items() if fall < LEAST_FALL]
        if yes and no:
            sentence = f"Estimators disagree on {layer}: "
            sentence += f"compression shows in {_listed(yes)}, but not in {_listed(no)}."
            scale = track.curve(layer, Series("layer", "scale")).values
            if scale[0] > 0 and not 0.5 < (growth := scale[-1] / scale[0]) < 2 and not np.isnan(growth):
                sentence += f" Its scale changed {growth:.3g}-fold, which a fixed radius or bin follows."
            sentences.append(sentence)
        elif len(yes) > 1 and max(bits.values()) - min(bits.values()) > _WIDE_GAP:
            sentences.append(f"Estimators agree that {layer} compressed, but not by how much: {_listed(yes)}.")
        elif len(bits) > 1:
            agreed.append(layer)
    if agreed:
        sentences.append(f"The unsaturated estimates of I(X;T) agree on whether {_listed(agreed)} compressed.")
    return sentences or ["No layer has two unsaturated curves of I(X;T) to compare."]


def _percent(share: float) -> str:
    return f"{min(max(share, 0.01), 0.99 if share < 1 else 1):.0%}"


def _listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
