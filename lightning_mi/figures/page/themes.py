"""The page's colours: those of the print figures, and a dark set without the ones that would sink into it."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from lightning_mi.figures.style import EPOCH_COLOURS, FLOOR_COLOUR, GREY, colours

_SHADES = np.linspace(0, 1, 65)
_BRIGHT = ["#3D9FE0", "#E69F00", "#1FBF93", "#E08FBD", "#A5DBFA", "#F2782B", "#FFFFFF"]


def themes(measured: int, count: int) -> dict[str, dict[str, Any]]:
    """Both themes for `count` layers, of which the first `measured` have activations.

    Tracks have hues of their own, after Paul Tol's, so that none is taken for a layer.
    """
    light = {
        "paper": "#FFFFFF",
        "ink": "#222222",
        "grey": GREY,
        "grid": "#EEEEEE",
        "floor": FLOOR_COLOUR,
        "layers": colours(measured) + colours(count - measured),
        "tracks": ["#332288", "#CC6677", "#117733", "#999933", "#882255", "#44AA99", "#777777"],
        "epochs": list(map(to_hex, EPOCH_COLOURS(_SHADES))),
    }
    dark = {
        "paper": "#16181D",
        "ink": "#E6E6E6",
        "grey": "#A8ADB5",
        "grid": "#2A2E36",
        "floor": "#FF8A80",
        "layers": _bright(measured) + _bright(count - measured),
        "tracks": ["#B3A2FF", "#FF99AA", "#7FD98F", "#DDCC77", "#D966B3", "#66DDDD", "#BBBBBB"],
        "epochs": list(map(to_hex, matplotlib.colormaps["viridis"](0.3 + 0.7 * _SHADES))),
    }
    return {"light": light, "dark": dark}


def _bright(count: int) -> list[str]:
    if count <= len(_BRIGHT):
        return _BRIGHT[:count]
    return list(map(to_hex, matplotlib.colormaps["plasma"](np.linspace(0.35, 0.98, count))))
