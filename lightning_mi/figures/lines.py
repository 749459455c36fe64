"""Drawing curves against epoch, with their bands, saturated stretches and ceilings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from lightning_mi.figures.epochs import EpochScale
from lightning_mi.figures.series import Series
from lightning_mi.figures.style import DASHES, GREY, PLAIN, SMALL, plain_log_ticks, saturated_key
from lightning_mi.figures.tracks import Curve, Track, clock_of


class Pen:
    """Draws the curves of one figure, and remembers what its legend must explain."""

    def __init__(self, tracks: Sequence[Track]) -> None:
        self.tracks, self.clock = tracks, clock_of(tracks)
        self.scale = EpochScale(track.epochs for track in tracks)
        self._keys: dict[str, Artist] = {}
        for track in tracks if len(tracks) > 1 else []:
            self._keys[track.label] = Line2D([], [], color=GREY, lw=1.2, ls=self._dashes(track))

    def keys(self) -> list[tuple[Artist, str]]:
        """Legend entries for the line styles and marks that were used."""
        return [(handle, label) for label, handle in self._keys.items()]

    def series(self, ax: Axes, track: Track, layer: str, series: Series, colour: str) -> None:
        """A layer's series, with its chance level if it has one."""
        self.curve(ax, track, track.curve(layer, series), colour, layer)
        if baseline := track.baseline(series):
            ax.plot(track.epochs, track.curve(layer, baseline).values, color=colour, lw=0.8, ls=":")
            self._keys["shuffled labels"] = Line2D([], [], color=GREY, lw=0.8, ls=":")

    def curve(self, ax: Axes, track: Track, curve: Curve, colour: str, label: str) -> None:
        """A firm line through the values that can be believed, and a faint one with rings elsewhere."""
        epochs, values = curve.epochs, curve.values
        style: dict[str, Any] = {"color": colour, "ls": self._dashes(track)}
        sound = np.where(curve.saturated, np.nan, values)
        known = np.pad(~np.isnan(sound), 1)
        alone = known[1:-1] & ~known[:-2] & ~known[2:]
        dots: dict[str, Any] = {"marker": "o", "ms": 3, "markevery": alone.tolist()} if alone.any() else {}
        ax.plot(epochs, sound, lw=1.3, label=label, **style, **dots)
        if curve.reach is not None:
            ax.fill_between(epochs, values - curve.reach, values + curve.reach, color=colour, alpha=0.18, lw=0)
            self._keys[track.band_meaning] = Patch(color=GREY, alpha=0.25, lw=0)
        flagged = np.flatnonzero(curve.saturated & ~np.isnan(values))
        if len(flagged):
            ax.plot(epochs, values, lw=0.8, alpha=0.45, zorder=1.8, **style)
            # Late measurements crowd on a log axis, where rings would merge into a solid line.
            slots = np.floor(28 * np.asarray(self.scale.norm(epochs[flagged])))
            rings = flagged[np.unique(slots, return_index=True)[1]]
            ax.plot(epochs[rings], values[rings], "o", ms=3.2, mfc="white", mec=colour, mew=0.7)
            self._keys["saturated"] = saturated_key()[0]

    def _dashes(self, track: Track) -> Any:
        return DASHES[self.tracks.index(track) % len(DASHES)]


def draw_ceilings(
    ax: Axes, tracks: Sequence[Track], series: Series, *, upright: bool = False, named: bool = True
) -> float:
    """Draw a series' ceilings, and return the highest; 0 if it has none."""
    ceilings = sorted({ceiling for track in tracks if (ceiling := track.ceiling(series))}, key=lambda c: c[1])
    for _, value in ceilings:
        (ax.axvline if upright else ax.axhline)(value, color=GREY, lw=0.6, ls=(0, (5, 3)), zorder=1)
    if not ceilings:
        return 0.0
    name, value = ceilings[-1]
    if named:
        text = f"{name} = {value:.2f}" if value - ceilings[0][1] < 0.005 else name
        style: dict[str, Any] = {"fontsize": SMALL, "color": GREY, "va": "bottom", **PLAIN}
        if upright:
            place = ax.get_xaxis_transform()
            ax.annotate(text, (value, 0), (3, 4), place, "offset points", rotation=90, **style)
        else:
            ax.annotate(text, (0, value), (4, 2), ax.get_yaxis_transform(), "offset points", **style)
    return value


def log_if_wide(ax: Axes) -> None:
    """Make the y axis logarithmic if what is drawn spans more than a factor of 30."""
    low, high = ax.dataLim.intervaly
    if 0 < 30 * low < high:
        ax.set_yscale("log")
        plain_log_ticks(ax.yaxis)


def limits(low: float, high: float, ceiling: float, room: float = 0.1, floor: float = 0) -> tuple[float, float]:
    """An axis in bits from the floor to above the ceiling, widened for any value beyond either."""
    low, high = min(low, floor), max(high, ceiling)
    span = high - low or 1.0
    return low - 0.03 * span, low + (1 + room) * span
