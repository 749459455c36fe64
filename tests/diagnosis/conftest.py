import pytest

from lightning_mi import History
from lightning_mi.history import LayerReading, Value

SERIES = {
    "rank": ("spectrum", "effective_rank"),
    "scale": ("layer", "scale"),
    "y": ("decoder", "i_ty"),
    "x": ("kernel", "i_xt"),
    "floor": ("loss", "i_ty_floor"),
}


@pytest.fixture
def written():
    """A History from {layer: {series: values}} by split. None is a missing value, and (value,) a saturated one."""

    def written(entropy=3.32, steps=None, rows=2048, **splits):
        history = History()
        count = max(
            len(v)
            for layers in splits.values()
            for one in layers.values()
            for k, v in one.items()
            if k not in ("width", "random")
        )
        for epoch, step in enumerate(steps or range(0, 500 * count, 500)):
            readings = {}
            for split, layers in splits.items():
                history.describe(split, rows, entropy)
                for layer, series in layers.items():
                    reading = LayerReading(
                        width=None if layer == "model" else series.get("width", 32), random=series.get("random", False)
                    )
                    for name, values in series.items():
                        if name not in ("width", "random") and (value := values[epoch]) is not None:
                            value = Value(*value, True) if isinstance(value, tuple) else Value(value)
                            reading.values[SERIES.get(name) or tuple(name.split("/"))] = value
                    readings.setdefault(split, {})[layer] = reading
            history.record(epoch, step, readings)
        return history

    return written
