"""Collapse: a layer that has come to give nearly the same output for every input."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_mi.diagnosis.evidence import Evidence
from lightning_mi.diagnosis.finding import Finding, bits, listed
from lightning_mi.history import History

# An effective rank is low under 2. The many small directions of a wide layer add up, so there it is low under a
# twentieth of its peak, up to 5.
LOW_RANK, _LOW_SHARE, _LOW_IF_WIDE = 2.0, 0.05, 5.0
# It leaves no doubt under 1.1. To have fallen, it must have lost three quarters of its excess over 1.
_POINT, _RANK_LOST = 1.1, 0.75
# A layer of fewer units is of low rank by design, and so are the layers that feed an output of fewer.
_LEAST_WIDTH = 4
# Shares of a layer's first scale.
_VANISHED, _SHRUNK = 1e-3, 0.1
# Shares of the most that was ever read of the label.
_LABEL_LOST, _LABEL_HELD = 0.5, 0.75
# Many healthy networks first learn the mean of their targets, and look collapsed until they learn more.
_FIRST_STEPS = 100


class _Peak(NamedTuple):
    value: float = -math.inf
    when: str = ""


@dataclass
class _Past:
    """What the rules need of one layer's earlier measurements."""

    is_from_start: bool
    scale: float = math.nan
    label: float = math.nan
    most_label: float = -math.inf
    rank: _Peak = field(default_factory=_Peak)
    since: tuple[float, str] | None = None

    @property
    def low_rank(self) -> float:
        return min(max(LOW_RANK, _LOW_SHARE * self.rank.value), _LOW_IF_WIDE)

    def has_fallen_to(self, rank: float) -> bool:
        peak = self.rank.value
        return peak > LOW_RANK and rank < min(self.low_rank, 1 + (1 - _RANK_LOST) * (peak - 1))


class _Now(NamedTuple):
    """A layer's scale, effective rank and I(T;Y). What is not known is NaN, which fails every comparison."""

    scale: float
    rank: float
    label: float


class CollapseWatch:
    """Follows a growing History, and reads each of its measurements once.

    >>> from lightning_mi.history import LayerReading, Value
    >>> history = History()
    >>> history.describe("val", num_samples=512, label_entropy=None)
    >>> watch = CollapseWatch(history)
    >>> for epoch, rank in enumerate([20, 8, 1.02, 1.01]):
    ...     reading = LayerReading({("spectrum", "effective_rank"): Value(rank)}, width=32)
    ...     history.record(epoch, 500 * epoch, {"val": {"z": reading}})
    ...     for finding in watch.update():
    ...         print(finding.kind, finding.layer, finding.epoch)
    collapse z 2.0
    """

    def __init__(self, history: History) -> None:
        self._history, self._read = history, 0
        self._pasts: dict[str, dict[str, _Past]] = {}
        self._found: dict[str, Finding] = {}
        self._is_announced = False

    @property
    def collapsed(self) -> dict[str, Finding]:
        """By split, the collapse that holds at the latest measurement that `update` has read."""
        return dict(self._found)

    def layers(self, split: str) -> list[str]:
        """The layers of a split that were collapsed when they were last measured."""
        return [layer for layer, past in self._pasts.get(split, {}).items() if past.since]

    def update(self) -> list[Finding]:
        """Read what is new, and return the collapse if one has just begun. Time does not grow with the run.

        A collapse is returned once, and again only after the run has recovered from it.
        """
        if self._read == len(self._history):
            return []
        splits = [Evidence(self._history, split, self._read) for split in self._history.splits]
        self._read = len(self._history)
        # One split alone may be data to which the model does not respond.
        found = {split.split: self._follow(split) for split in splits}
        holds = all(found[split.split] for split in splits if split.is_current)
        self._found = {split: finding for split, finding in found.items() if finding and holds}
        is_new = bool(self._found) and not self._is_announced and splits[0].steps[-1] >= _FIRST_STEPS
        self._is_announced = bool(self._found) and (self._is_announced or is_new)
        return list(self._found.values())[-1:] if is_new else []

    def _follow(self, split: Evidence) -> Finding | None:
        pasts = self._pasts.setdefault(split.split, {})
        series = [split.curves("scale"), split.curves("effective_rank"), split.curves("i_ty", split.main)]
        reasons = {}
        for row in range(len(split.epochs)):
            layers = {
                layer: _Now(*(one.layers[layer][row] if layer in one.layers else math.nan for one in series))
                for layer, measured in split.measured.items()
                if measured[row]
            }
            for layer, now in layers.items():
                _remember(pasts.setdefault(layer, _Past(split.steps[row] < _FIRST_STEPS)), now, split.when(row))
            reasons = _reasons(split, layers, pasts, split.floor[row])
            for layer in layers:
                began = pasts[layer].since or (float(split.epochs[row]), split.when(row))
                pasts[layer].since = began if layer in reasons else None
        return _finding(split, reasons, pasts) if reasons else None


def is_point(split: Evidence, layer: str, rank: float) -> bool:
    """Whether an effective rank shows one direction, in a layer and a model that have room for more."""
    return rank < _POINT and min(split.widths[layer], [*split.widths.values()][-1]) >= _LEAST_WIDTH


def _remember(past: _Past, now: _Now, when: str) -> None:
    # A layer that starts at zero has its first scale when it begins to move.
    past.scale = past.scale if past.scale > 0 else now.scale
    past.label = now.label if math.isnan(past.label) else past.label
    past.most_label = max(past.most_label, now.label)
    past.rank = _Peak(now.rank, when) if now.rank > past.rank.value else past.rank


def _reasons(split: Evidence, layers: dict[str, _Now], pasts: dict[str, _Past], floor: float) -> dict[str, str]:
    """The layers that are collapsed at one measurement, each with the evidence."""
    if not layers:
        return {}
    most_label, last = max(past.most_label for past in pasts.values()), list(layers)[-1]
    has_few_classes = split.main is not None and split.targets[split.main] <= math.log2(_LEAST_WIDTH - 1)
    ends_narrow, ends_low = split.widths[last] < _LEAST_WIDTH, layers[last].rank < pasts[last].low_rank
    # A narrow output needs few directions. So does a cross-entropy while the model learns the classes' shares, which
    # takes a language model hundreds of steps.
    needs_few = ends_narrow or not math.isnan(floor)
    reasons = {}
    for layer, now in layers.items():
        past, width = pasts[layer], split.widths[layer]
        lost = now.label < min(_LABEL_LOST * past.most_label, past.most_label - 2 * split.noise)
        # A decoder can read the label from the last digits of a collapsed layer, but it does not come to read more.
        held = now.label > max(_LABEL_HELD * most_label, past.most_label - 2 * split.noise, split.noise)
        learnt = held and (has_few_classes or now.label > past.label + split.noise)
        # The output says nothing of a branch beside it, such as a projector beside an online probe.
        is_aside = now.rank < _POINT and not (ends_low or ends_narrow)
        works = learnt or (floor > max(_LABEL_LOST * most_label, split.noise) and not is_aside)
        fell = width >= _LEAST_WIDTH and past.has_fallen_to(now.rank)
        was_point = not past.is_from_start and is_point(split, layer, now.rank)
        if past.scale > 0 and now.scale == 0:
            reasons[layer] = "it gives the same output for every input"
        elif works:
            continue
        elif fell and (is_aside or (lost if needs_few else ends_low)):
            reasons[layer] = (
                f"its effective rank fell from {past.rank.value:.1f} at {past.rank.when} to {now.rank:.2f}, "
                f"of {width:,} units"
            )
        elif was_point and not (needs_few and now.label > split.noise):
            reasons[layer] = f"its effective rank is {now.rank:.2f}, of {width:,} units"
        elif now.scale < (_SHRUNK if lost else _VANISHED) * past.scale:
            reasons[layer] = f"the distances between its samples shrank from {past.scale:.3g} to {now.scale:.3g}"
        if layer in reasons and lost:
            reasons[layer] += f", and I(T;Y) fell from {bits(past.most_label)} to {bits(now.label)} bits"
    return reasons


def _finding(split: Evidence, reasons: dict[str, str], pasts: dict[str, _Past]) -> Finding:
    """About the layer that collapsed first, and of several, the one nearest to the input."""
    began = {layer: since for layer in reasons if (since := pasts[layer].since)}
    first = min(began, key=lambda layer: began[layer][0])
    epoch, when = began[first]
    text = f"Layer {first!r} has been collapsed since {when}{split.where}: {reasons[first]}."
    if others := [layer for layer in reasons if layer != first]:
        text += f" {listed(others)} {'has' if len(others) == 1 else 'have'} collapsed too."
    if split.steps[-1] < _FIRST_STEPS:
        text += " It is early, and a network that first learns the mean of its targets can look so for a while."
    return Finding("collapse", split.split, first, epoch, text)
