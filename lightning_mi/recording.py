"""From observations to readings, and from readings into a History: the one path for live runs and for `analyze`."""

import itertools
import math
import zlib
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from lightning_mi.discrete.counting import code_entropy
from lightning_mi.estimators.reference import Reference
from lightning_mi.estimators.suite import Calibrations, Suite
from lightning_mi.history import History, LayerReading, Problem, SplitFacts
from lightning_mi.observation import Moment, Observation

# By split and layer, what drift compares with. `read` adds to it, and it lives in memory only.
References = dict[tuple[str, str], Reference]


@dataclass
class SplitReading:
    """One measurement of one split: its name in the History, its facts, and the readings by layer.

    `remarks` is what the estimators have to say about its labels.
    """

    name: str
    facts: SplitFacts
    layers: dict[str, LayerReading] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)


def facts_of(observation: Observation) -> SplitFacts:
    """The sample size, H(Y) and widths of an observation."""
    labels, layers = observation.labels, observation.layers
    return SplitFacts(
        max(map(len, layers.values()), default=0),
        None if labels is None else code_entropy(labels),
        None if labels is None else zlib.crc32(np.asarray(labels, "<i8").tobytes()),
        {name: math.prod(t.shape[1:]) for name, t in layers.items()},
    )


def name_in(history: History, split: str, facts: SplitFacts) -> str:
    """The split's name, or `val_2` and so on if the History has curves of that name on other rows, labels or units."""
    known = history.splits
    names = itertools.chain([split], (f"{split}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in known or _continues(known[name], facts))


def read(
    observation: Observation,
    suite: Suite,
    learnt: Callable[[str, str], Calibrations],
    references: References,
    *,
    only: Container[str] | None = None,
    device: torch.device | None = None,
) -> dict[str, LayerReading]:
    """Run the estimators on an observation's layers. One that cannot be measured gives only its problem.

    Args:
        observation: The activations and labels.
        suite: The estimators.
        learnt: `learnt(split, layer)` is what the estimators have learnt from a layer so far, such as a radius.
        references: The same dictionary at every measurement of a run.
        only: The layers to read; all by default.
        device: A GPU for the heavy work.
    """
    readings = {name: LayerReading(problems=[Problem(reason)]) for name, reason in observation.missing.items()}
    for name, t in observation.layers.items():
        if only is None or name in only:
            second_pass, calibrations = observation.second_passes.get(name), learnt(observation.split, name)
            reference = references.setdefault((observation.split, name), Reference())
            readings[name] = suite.read_or_explain(t, observation.labels, second_pass, calibrations, device, reference)
    return readings


def record(history: History, moment: Moment, readings: Iterable[SplitReading], loss: float | None = None) -> None:
    """Append one measurement of some splits to a History."""
    by_split = {}
    for reading in readings:
        history.describe(reading.name, *reading.facts[:3])
        by_split[reading.name] = reading.layers
    history.record(*moment, by_split, loss)


def _continues(before: SplitFacts, now: SplitFacts) -> bool:
    entropies = [-1 if bits is None else bits for bits in (before.label_entropy, now.label_entropy)]
    return (
        before.num_samples == now.num_samples
        and math.isclose(*entropies)
        and before.label_digest in (None, now.label_digest)
        and all(before.widths.get(name, width) == width for name, width in now.widths.items())
    )
