"""What TensorBoard gets beyond scalars: a layout that overlays the layers, and a figure as an image."""

import re
import time
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lightning_mi.history import History

_HEADLINES = {("kernel", "i_xt"): "I(X;T), kernel", ("decoder", "i_ty"): "I(T;Y), decoder"}
_COMPANIONS = "(_chance|_shuffled|_lower|_low|_high)*"
_FIRST_WAIT_SECONDS = 10
_COST_SHARE = 0.01
# TensorBoard shows one layout a run, so callbacks that share a writer must pool theirs.
_LAYOUTS: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class Dashboard:
    """Redraws the plane after the first epoch, at the end, and in between for at most 1% of the time."""

    def __init__(self, writers: list[Any], prefix: str) -> None:
        self._writers, self._prefix = writers, prefix
        self._laid_out: set[tuple[str, str]] = set()
        self._drawn, self._due = 0, time.monotonic() + _FIRST_WAIT_SECONDS

    def lay_out(self, quantities: Iterable[tuple[str, str]]) -> None:
        """A chart for each (estimator, quantity), with all layers and the baselines and error bars in it."""
        main = list(dict.fromkeys((name, re.sub(f"{_COMPANIONS}$", "", quantity)) for name, quantity in quantities))
        if self._laid_out.issuperset(main):
            return
        self._laid_out.update(main)
        headlines = {title: self._chart(*key) for key, title in _HEADLINES.items() if key in main}
        loss = ["Multiline", [f"^(?!{re.escape(self._prefix)}_).*loss"]]
        layout = {f"{self._prefix}: information plane": {**headlines, "loss": loss}}
        for name, quantity in main:
            if (name, quantity) not in _HEADLINES:
                layout.setdefault(f"{self._prefix}: {name}", {})[f"{name} {quantity}"] = self._chart(name, quantity)
        for writer in self._writers:
            _LAYOUTS.setdefault(writer, {}).update(layout)
            writer.add_custom_scalars(_LAYOUTS[writer])

    def draw(self, history: History, step: int, *, final: bool = False) -> None:
        """Put the plane under Images, if it is time and there is anything new.

        One measurement makes no trajectory, so a History that ends with one is drawn against depth.
        """
        if not self._writers or len(history) == self._drawn or (len(history) == 1 and not final):
            return
        first_epoch_done = self._drawn == 0 and history.moments[-1].epoch >= 1
        if not (final or first_epoch_done or time.monotonic() >= self._due):
            return
        # Imported here, so that runs without TensorBoard never load matplotlib.
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        from lightning_mi.figures import depth, plane

        start, self._drawn = time.monotonic(), len(history)
        if len(history) == 1 and history.columns()[0]:
            figure, tag = depth(history), f"depth/{'_'.join(history.splits)}"
        else:
            figure, tag = plane(history), "information_plane"
        figure.set_dpi(120)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        for writer in self._writers:
            pixels = np.asarray(canvas.buffer_rgba())[..., :3]
            writer.add_image(f"{self._prefix}_{tag}", pixels, step, dataformats="HWC")
            writer.flush()
        self._due = start + (time.monotonic() - start) / _COST_SHARE

    def _chart(self, name: str, quantity: str) -> list[Any]:
        return ["Multiline", [f"{re.escape(f'{self._prefix}_{name}_{quantity}')}{_COMPANIONS}/"]]
