import numpy as np
import pytest

from lightning_mi import History
from lightning_mi.history import LayerReading, Value


@pytest.fixture
def grow():
    """Append measurements of random values to a History, a new one by default."""

    def grow(count, history=None, layers=("net.1", "net.3"), seed=0):
        if history is None:
            history = History({"seed": seed})
            history.describe("val", 64, 1.0)
        for _ in range(count):
            index = len(history)
            random = np.random.default_rng([seed, index])
            readings = {
                layer: LayerReading(
                    {
                        ("kernel", "i_xt"): Value(6 * random.random()),
                        ("decoder", "i_ty"): Value(random.random() - 0.2, index % 3 == 1),
                        ("layer", "scale"): Value(2000 * random.random()),
                    },
                    width=3,
                    radii={1: 1 + random.random(), 8: random.random()},
                    calibrations={"dbscan": {"eps": 0.1}},
                )
                for layer in layers
            }
            history.record(index**2 / 3, 10 * index**2, {"val": readings}, random.random() if index else None)
        return history

    return grow


@pytest.fixture
def same():
    def same(first, second):
        frames = ("to_frame", "radius_frame", "loss_frame")
        return first.meta == second.meta and all(getattr(first, f)().equals(getattr(second, f)()) for f in frames)

    return same
