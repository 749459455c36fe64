"""The History of a run."""

import copy
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import pandas as pd

from lightning_mi.files import Folder
from lightning_mi.history.finding import find_history
from lightning_mi.history.loading import check_replaceable, check_version, load_folder
from lightning_mi.history.reading import LayerReading, Value
from lightning_mi.history.saving import FORMAT_VERSION, FolderWriter
from lightning_mi.history.table import Table


class History:
    """Every measurement of a run.

    Attributes:
        meta: What `meta.json` holds: the format version, settings, library versions, and for each split
            its sample size, H(Y), and layers in execution order with their widths and radii.
        folder: Where it was loaded from, which is where its snapshots are looked for; None otherwise.

    >>> history = History()
    >>> history.describe("val", num_samples=8, label_entropy=1.0)
    >>> history.record(0, 0, {"val": {"fc": LayerReading({("kernel", "i_xt"): Value(2.5)}, width=3)}})
    >>> history.to_frame()
       epoch  step split layer estimator quantity  value  saturated
    0    0.0     0   val    fc    kernel     i_xt    2.5      False
    """

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self.meta: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "settings": dict(settings or {}),
            "splits": {},
            "versions": {name: version(name) for name in ("lightning-mi", "lightning", "torch", "numpy")},
        }
        self.tables = {
            "history": Table("split", "layer", "estimator", "quantity", flagged=True),
            "radii": Table("split", "layer", "clusters"),
            "loss": Table(),
        }
        self.folder: str | None = None

    def __len__(self) -> int:
        """The number of measurements."""
        return len(self.tables["history"].moments)

    def __repr__(self) -> str:
        return f"History({len(self)} measurements of splits {list(self.meta['splits'])})"

    def to_frame(self) -> pd.DataFrame:
        """A row a value: epoch, step, split, layer, estimator, quantity, value, saturated.

        `epoch` counts finished epochs, with fractions inside one, and `step` is the trainer's
        `global_step`. Values are in bits, but for scales and norms. Layers stand in execution order.
        """
        frame = self.tables["history"].frame()
        layers = [(split, name) for split, facts in self.meta["splits"].items() for name in facts["layers"]]
        rank = {layer: place for place, layer in enumerate(layers)}
        frame["rank"] = [rank.get(layer, len(rank)) for layer in zip(frame.split, frame.layer, strict=True)]
        return frame.sort_values(["step", "epoch", "rank"], ignore_index=True).drop(columns="rank")

    def radius_frame(self) -> pd.DataFrame:
        """epoch, step, split, layer, clusters, radius: the least DBSCAN radius that leaves at most that
        many clusters. Empty if no estimator needed the spanning tree."""
        return self.tables["radii"].frame().rename(columns={"value": "radius"})

    def loss_frame(self) -> pd.DataFrame:
        """epoch, step, loss: the mean training loss since the measurement before."""
        return self.tables["loss"].frame().rename(columns={"value": "loss"})

    def describe(self, split: str, num_samples: int, label_entropy: float | None) -> None:
        """Note a split's sample size and its H(Y) in bits, None without labels."""
        facts = self.meta["splits"].setdefault(split, {"layers": {}})
        facts.update(num_samples=num_samples, label_entropy=label_entropy)

    def calibrations(self, split: str, layer: str) -> dict[str, dict[str, float]]:
        """By estimator, what it has learnt from a layer, such as {"dbscan": {"eps": 0.1}}."""
        return self.meta["splits"][split]["layers"].get(layer, {}).get("calibrations", {})

    def record(
        self, epoch: float, step: int, readings: Mapping[str, Mapping[str, LayerReading]], loss: float | None = None
    ) -> None:
        """Append a measurement: `readings[split][layer]`, for splits that have been described."""
        values, radii = {}, {}
        for split, layers in readings.items():
            for layer, reading in layers.items():
                values.update({(split, layer, *key): value for key, value in reading.values.items()})
                radii.update({(split, layer, count): Value(r) for count, r in reading.radii.items()})
                if reading.width is not None:
                    known = self.meta["splits"][split]["layers"]
                    known[layer] = {
                        "width": reading.width,
                        "random": reading.random or known.get(layer, {}).get("random", False),
                        "calibrations": self.calibrations(split, layer) | reading.calibrations,
                    }
            # A layer that could not be measured at first still takes its place in the order of execution.
            known = self.meta["splits"][split]["layers"]
            if known.keys() <= layers.keys():
                self.meta["splits"][split]["layers"] = {name: known[name] for name in layers if name in known}
        self.tables["history"].add(epoch, step, values)
        self.tables["radii"].add(epoch, step, radii)
        self.tables["loss"].add(epoch, step, {} if loss is None else {(): Value(loss)})

    def save(self, folder: Folder) -> None:
        """Write `history.csv`, `radii.csv`, `loss.csv` and `meta.json` into a folder.

        A History that is there is replaced in one step. Other files of those names are refused.
        """
        check_replaceable(folder, self.tables)
        FolderWriter(folder).write(self.meta, self.tables)

    @classmethod
    def load(cls, folder: Folder) -> "History":
        """Read what `save` or the callback wrote, from that folder or from the run's log folder.

        The tables may have been through a spreadsheet. Files that no longer hold the rows that were
        written raise a ValueError that names the cause.
        """
        history = cls()
        history.folder = find_history(folder)
        history.meta = load_folder(history.folder, history.tables)
        return history

    def state_dict(self) -> dict[str, Any]:
        """The whole History as built-in types and tensors."""
        tables = {name: table.state() for name, table in self.tables.items()}
        return {"meta": copy.deepcopy(self.meta), "tables": tables}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "History":
        """The inverse of `state_dict`."""
        check_version(state["meta"]["format_version"], "The checkpoint's history")
        history = cls()
        history.meta = copy.deepcopy(state["meta"])
        for name, table in history.tables.items():
            table.restore(state["tables"][name])
        return history
