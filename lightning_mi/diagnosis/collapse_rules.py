"""Which layers are collapsed at one measurement, and which leave it in doubt. docs/findings.md gives the rules."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from lightning_mi.diagnosis.evidence import Evidence
from lightning_mi.diagnosis.finding import bits, quoted

# An effective rank is low under 2. The many small directions of a wide layer add up, so there it is low under a
# twentieth of its peak, up to 5.
LOW_RANK, _LOW_SHARE, _LOW_IF_WIDE = 2.0, 0.05, 5.0
# It leaves no doubt under 1.1. To have fallen, it must have lost three quarters of its excess over 1.
_POINT, _RANK_LOST = 1.1, 0.75
# A branch beside the model's output must end under 1.5, and have lost nearly all of that excess.
_BRANCH_RANK, _BRANCH_LOST = 1.5, 0.95
# A layer with this many times the rank of the one before it is taken to have another source.
_RICHER = 3
# A layer of fewer units is of low rank by design, and so are the layers that feed an output of fewer.
_LEAST_WIDTH = 4
# Shares of a layer's first scale, and for one to which noise is added, of its largest.
_VANISHED, _SHRUNK, _DROWNED = 1e-3, 0.1, 0.25
# Shares of the most that was ever read of the label.
_LABEL_LOST, _LABEL_HELD = 0.5, 0.75
# The kernel's I(X;T) in bits. A random layer with less than the first is all noise. A line has about 2.3, and data
# with one strong factor keep every layer under the second, or under the effective rank that follows.
_NO_INPUT, _ONE_FACTOR, _ONE_FACTOR_RANK = 0.05, 4.0, 8.0
# Many healthy networks first learn the mean of their targets, and look collapsed until they learn more.
FIRST_STEPS = 100

_CHECK_DIRECTIONS = (
    "A healthy layer does that too if its task needs few directions. Check whether its outputs for different inputs "
    "are nearly equal or all point one way, and whether the model does better than a constant guess."
)
_CHECK_SIZE = (
    "That is harmless if a later layer scales it up again, or if it is meant to be constant. Check whether the model "
    "does better than a constant guess, and in a VAE whether the KL term is above zero."
)
_CHECK_NOISE = (
    "That is by design in a generator. In a trained VAE it is a posterior collapse, so check whether the KL term is "
    "above zero."
)


class Now(NamedTuple):
    """A layer's scale, effective rank, I(T;Y) and I(X;T). What is not known is NaN, which fails every comparison."""

    scale: float
    rank: float
    label: float
    input: float = math.nan


class Doubt(NamedTuple):
    """What was seen of a layer, and how to learn whether that is a collapse."""

    seen: str
    advice: str


class _Peak(NamedTuple):
    value: float = -math.inf
    when: str = ""


@dataclass
class Past:
    """What the rules need of one layer's earlier measurements. `scale` and `label` are the first ones."""

    is_from_start: bool
    scale: float = math.nan
    label: float = math.nan
    most_scale: float = -math.inf
    most_label: float = -math.inf
    most_input: float = -math.inf
    rank: _Peak = field(default_factory=_Peak)
    since: tuple[float, str] | None = None

    def remember(self, now: Now, when: str) -> None:
        """Take in one more measurement."""
        # A layer that starts at zero has its first scale when it begins to move.
        self.scale = self.scale if self.scale > 0 else now.scale
        self.label = now.label if math.isnan(self.label) else self.label
        self.most_scale = max(self.most_scale, now.scale)
        self.most_label = max(self.most_label, now.label)
        self.most_input = max(self.most_input, now.input)
        self.rank = _Peak(now.rank, when) if now.rank > self.rank.value else self.rank

    @property
    def low_rank(self) -> float:
        """The effective rank under which this layer's is low."""
        return min(max(LOW_RANK, _LOW_SHARE * self.rank.value), _LOW_IF_WIDE)

    def has_fallen_to(self, rank: float, lost: float = _RANK_LOST) -> bool:
        """Whether a rank is low, and has lost this share of its peak's excess over 1."""
        peak = self.rank.value
        return peak > LOW_RANK and rank < min(self.low_rank, 1 + (1 - lost) * (peak - 1))


def is_point(split: Evidence, layer: str, rank: float) -> bool:
    """Whether an effective rank shows one direction, in a layer and a model that have room for more."""
    return rank < _POINT and min(split.widths[layer], [*split.widths.values()][-1]) >= _LEAST_WIDTH


class Judge:
    """The rules at one measurement, given the layers that it has, their pasts and what the model's loss proves."""

    def __init__(self, split: Evidence, layers: dict[str, Now], pasts: dict[str, Past], floor: float) -> None:
        self._split, self._layers, self._pasts = split, layers, pasts
        names = list(layers)
        self._most_label = max(past.most_label for past in pasts.values())
        self._has_few_classes = split.main is not None and split.targets[split.main] <= math.log2(_LEAST_WIDTH - 1)
        self._ends_narrow = split.widths[names[-1]] < _LEAST_WIDTH
        self._ends_low = layers[names[-1]].rank < pasts[names[-1]].low_rank
        self._ends_smaller = layers[names[-1]].scale < pasts[names[-1]].scale
        # A narrow output needs few directions. So does a cross-entropy while the model learns the classes' shares,
        # which takes a language model hundreds of steps.
        self._needs_few = self._ends_narrow or not math.isnan(floor)
        self._loss_is_good = floor > max(_LABEL_LOST * self._most_label, split.noise)
        self._has_one_factor = all(past.is_from_start for past in pasts.values()) and (
            max(past.rank.value for past in pasts.values()) < _ONE_FACTOR_RANK
            or (not split.random and 0 < max(past.most_input for past in pasts.values()) < _ONE_FACTOR)
        )
        # The output does not pass through a layer that comes after it, or that a far richer layer follows.
        self._bypassed = {one for one, then in pairwise(names) if layers[then].rank >= _RICHER * layers[one].rank}
        self._bypassed.update(names[names.index(split.output) + 1 :] if split.output in layers else ())
        # A sample has the width of the mean and the log-variance that it is drawn from, or half that of both in one.
        self._samples: dict[str, str] = {}
        if sample := next((one for one in names if one in split.random), None):
            sizes = (split.widths[sample], 2 * split.widths[sample])
            self._samples = {one: sample for one in names[: names.index(sample)][-2:] if split.widths[one] in sizes}

    def verdicts(self) -> tuple[dict[str, str], dict[str, Doubt]]:
        """The layers that are collapsed, each with the evidence, and those of which that cannot be ruled out."""
        reasons = {}
        for layer, now in self._layers.items():
            if reason := self._reason(layer):
                label = f", and I(T;Y) fell from {bits(self._pasts[layer].most_label)} to {bits(now.label)} bits"
                reasons[layer] = reason + label if self._has_lost_label(layer) else reason
        return reasons, {layer: doubt for layer in self._layers if (doubt := self._doubt(layer))}

    def _reason(self, layer: str) -> str | None:
        split, now, past = self._split, self._layers[layer], self._pasts[layer]
        if past.scale > 0 and now.scale == 0:
            return "it gives the same output for every input"
        if (sample := self._samples.get(layer)) and self._is_noise(sample) and now.scale < _DROWNED * past.most_scale:
            return f"{_shrank(past.most_scale, now)}, so that {quoted(sample)} after it is all noise"
        lost, is_aside = self._has_lost_label(layer), self._is_dead_branch(layer)
        works = self._loss_is_good or (self._has_few_classes and self._holds_label(layer))
        if self._has_learnt(layer) or (works and not is_aside):
            return None
        # One direction is all that data with one factor call for.
        may_be_right = self._has_one_factor and now.scale >= past.scale and not lost
        has_faded = now.scale < _SHRUNK * past.scale and self._ends_smaller
        is_confirmed = is_aside or has_faded or (lost if self._needs_few else self._ends_low)
        if self._fell(layer) and is_confirmed and not may_be_right:
            return self._rank_fall(layer)
        was_point = not past.is_from_start and is_point(split, layer, now.rank)
        if was_point and not (self._needs_few and now.label > split.noise):
            return f"its effective rank is {now.rank:.2f}, of {split.widths[layer]:,} units"
        return _shrank(past.scale, now) if now.scale < (_SHRUNK if lost else _VANISHED) * past.scale else None

    def _doubt(self, layer: str) -> Doubt | None:
        now, past = self._layers[layer], self._pasts[layer]
        has_learnt = self._has_learnt(layer)
        # A collapsed embedding can gain a little of the label from the layers before it. So a fall in rank is in doubt
        # unless the layer is the best to read the label from, or has learnt it on the way to a supervised output.
        is_best = now.label > max(self._most_label - self._split.noise, past.label, 0)
        is_sound = layer not in self._bypassed and (is_best or (has_learnt and self._needs_few))
        if self._fell(layer) and not is_sound:
            return Doubt(self._rank_fall(layer), _CHECK_DIRECTIONS)
        if has_learnt:
            return None
        if now.scale < _SHRUNK * past.scale and not (self._loss_is_good and self._holds_label(layer)):
            return Doubt(_shrank(past.scale, now), _CHECK_SIZE)
        if self._is_noise(layer):
            return Doubt(f"it is all noise, with a kernel I(X;T) of {bits(now.input)} bits", _CHECK_NOISE)
        return None

    def _is_dead_branch(self, layer: str) -> bool:
        """The output says nothing of a branch beside it, such as a projector beside an online probe."""
        rank = self._layers[layer].rank
        if layer in self._samples:
            return False
        if layer in self._bypassed and rank < _BRANCH_RANK and self._pasts[layer].has_fallen_to(rank, _BRANCH_LOST):
            return True
        return rank < _POINT and not (self._ends_low or self._ends_narrow)

    def _is_noise(self, layer: str) -> bool:
        now = self._layers[layer]
        return layer in self._split.random and now.input < _NO_INPUT and not now.label > self._split.noise

    def _has_lost_label(self, layer: str) -> bool:
        most = self._pasts[layer].most_label
        return self._layers[layer].label < min(_LABEL_LOST * most, most - 2 * self._split.noise)

    def _holds_label(self, layer: str) -> bool:
        own, noise = self._pasts[layer].most_label, self._split.noise
        return self._layers[layer].label > max(_LABEL_HELD * self._most_label, own - 2 * noise, noise)

    def _has_learnt(self, layer: str) -> bool:
        """A decoder can read the label from the last digits of a collapsed layer, but it does not come to read more."""
        return self._holds_label(layer) and self._layers[layer].label > self._pasts[layer].label + self._split.noise

    def _fell(self, layer: str) -> bool:
        return self._split.widths[layer] >= _LEAST_WIDTH and self._pasts[layer].has_fallen_to(self._layers[layer].rank)

    def _rank_fall(self, layer: str) -> str:
        peak = self._pasts[layer].rank
        return (
            f"its effective rank fell from {peak.value:.1f} at {peak.when} to {self._layers[layer].rank:.2f}, "
            f"of {self._split.widths[layer]:,} units"
        )


def _shrank(before: float, now: Now) -> str:
    return f"the distances between its samples shrank from {before:.3g} to {now.scale:.3g}"
