"""One measurement of one split, shared out among the ranks by layer."""

import itertools
import math
from dataclasses import dataclass, field

import torch

from lightning_mi.activations.norms import read_statistics
from lightning_mi.activations.observing import Activations
from lightning_mi.discrete.counting import code_entropy
from lightning_mi.history import History, LayerReading
from lightning_mi.training.measuring.split import Split
from lightning_mi.training.ranks import Ranks
from lightning_mi.training.settings import Settings


@dataclass
class Measurement:
    """What all ranks know after measuring a split, but for `activations`, which are this rank's own.

    Attributes:
        name: The split's name in the History.
        readings: By layer, in execution order.
        failures: What went wrong beyond single layers.
    """

    name: str = ""
    readings: dict[str, LayerReading] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    num_samples: int = 0
    label_entropy: float | None = None
    failures: list[Exception] = field(default_factory=list)
    activations: Activations | None = None


def measure_split(
    split: Split, model: torch.nn.Module, settings: Settings, history: History, ranks: Ranks
) -> Measurement:
    """Every rank passes the whole probe, since a forward pass may need them all, and estimates its share."""
    # BatchNorm statistics differ between ranks, and a checkpoint holds rank 0's.
    statistics = ranks.share(read_statistics(model)) if ranks.count > 1 else None
    weights = next(model.parameters(), None)
    device = weights.device if weights is not None and weights.is_cuda else None
    own: list[Activations] = []

    def share_of_the_work() -> Measurement:
        assert split.probe is not None
        found = split.observe(split.probe, statistics)
        assert split.plan is not None
        own.append(found)
        part = Measurement(order=[tap.name for tap in split.plan.taps])
        part.num_samples = max(map(len, found.layers.values()), default=0)
        part.label_entropy = None if split.labels is None else code_entropy(split.labels)
        part.name = _name_in(history, split.name, part)
        known = part.name in history.meta["splits"]
        for name in part.order[ranks.rank :: ranks.count]:
            if name in found.problems:
                part.readings[name] = LayerReading(problems=[found.problems[name]])
                continue
            learnt = history.calibrations(part.name, name) if known else {}
            arrays = found.layers[name], split.labels, found.second_passes.get(name)
            part.readings[name] = settings.suite.read_or_explain(*arrays, learnt, device)
        return part

    outcomes = ranks.attempt(share_of_the_work)
    parts = [outcome for outcome in outcomes if isinstance(outcome, Measurement)]
    whole = parts[0] if parts else Measurement()
    readings = {name: reading for part in parts for name, reading in part.readings.items()}
    whole.readings = {name: readings[name] for name in whole.order if name in readings}
    whole.failures = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    whole.activations = own[0] if own else None

    if settings.gradients and (probe := split.probe) is not None:
        gradients = ranks.attempt(lambda: split.gradients(probe))[0]
        if isinstance(gradients, Exception):
            whole.failures.append(gradients)
        else:
            for name, values in gradients.items():
                whole.readings.setdefault(name, LayerReading()).values.update(values)
    return whole


def _name_in(history: History, split: str, sample: Measurement) -> str:
    """The split's name, or `val_2` and so on if a later `fit` brings other data: n and H(Y) are a split's own."""

    def fits(name: str) -> bool:
        facts = history.meta["splits"].get(name)
        if facts is None:
            return True
        entropies = [-1 if bits is None else bits for bits in (facts["label_entropy"], sample.label_entropy)]
        return facts["num_samples"] == sample.num_samples and math.isclose(*entropies)

    return next(filter(fits, itertools.chain([split], (f"{split}_{number}" for number in itertools.count(2)))))
