"""Which findings a History is asked for, and on which split."""

import numpy as np

from lightning_mi.diagnosis.collapse import CollapseWatch
from lightning_mi.diagnosis.collapse_rules import is_point
from lightning_mi.diagnosis.compression import compression
from lightning_mi.diagnosis.evidence import Evidence
from lightning_mi.diagnosis.finding import KINDS, Finding, listed, quoted
from lightning_mi.diagnosis.labels import attribute, best_layer
from lightning_mi.diagnosis.memorisation import is_training, memorisation
from lightning_mi.history import History


def diagnose(history: History) -> list[Finding]:
    """What a run shows at its latest measurement, in a few plain sentences with their evidence, most urgent first.

    There is at most one finding of each kind and target, but for cautions. It is about the first held-out split, or
    else about the training split. Saturated values are no evidence, and the list is empty if there is nothing to say.

    >>> from lightning_mi.history import LayerReading, Value
    >>> history = History()
    >>> history.describe("val", num_samples=2048, label_entropy=1.0)
    >>> layers = {"body": 0.9, "head": 0.6}
    >>> history.record(0, 0, {"val": {k: LayerReading({("decoder", "i_ty"): Value(v)}, 8) for k, v in layers.items()}})
    >>> [(finding.kind, finding.layer) for finding in diagnose(history)]
    [('best_layer', 'body')]
    """
    if not isinstance(history, History):
        raise TypeError(
            f"diagnose takes a History, not a {type(history).__name__}. Give it callback.history, or "
            "History.load(folder)."
        )
    splits = sorted((Evidence(history, split) for split in history.splits), key=lambda one: is_training(one.split))
    splits = [split for split in splits if any(measured.any() for measured in split.measured.values())]
    current = [split for split in splits if split.is_current]
    if not current:
        return [found for split in splits[:1] if (found := _divergence(split))]
    watch = CollapseWatch(history)
    watch.update()
    split, held_out = current[0], [one for one in current if not is_training(one.split)]
    collapse = next((watch.collapsed[one.split] for one in current if one.split in watch.collapsed), None)
    findings = [_divergence(split), collapse]
    if not any(findings):
        # What may be a collapse is not called compression either.
        findings.append(watch.caution(split.split) or (compression if len(history) > 1 else _narrow_layers)(split))
    findings += [memorisation(train, held_out) for train in current[len(held_out) :][:1]]
    findings += [best_layer(split, target, watch.layers(split.split)) for target in split.targets]
    findings += [attribute(split, target) for target in list(split.targets)[1:]]
    return sorted(filter(None, findings), key=lambda finding: KINDS.index(finding.kind))


def _narrow_layers(split: Evidence) -> Finding | None:
    """One measurement of a model of unknown age cannot tell a collapse from the low rank of initial weights."""
    ranks = split.current("effective_rank").latest()
    points = [layer for layer, rank in ranks.items() if is_point(split, layer, rank)]
    if not points:
        return None
    text = (
        f"Take care with {listed(points)}: {quoted(points[0])} has an effective rank of {ranks[points[0]]:.2f}, of "
        f"{split.widths[points[0]]:,} units{split.where}. That is common in an untrained model, and a sign of collapse "
        "in a trained one. One measurement cannot tell which this is."
    )
    return Finding("caution", split.split, points[0], float(split.epochs[-1]), text)


def _divergence(split: Evidence) -> Finding | None:
    """A layer that is not finite has no values, and neither has any after it."""
    ended = {layer: np.flatnonzero(had)[-1] + 1 for layer, had in split.measured.items() if had.any() and not had[-1]}
    if list(split.widths)[-1] not in ended:
        return None
    layer = min(ended, key=ended.__getitem__)
    text = (
        f"The run seems to have diverged: there have been no values of {listed(list(ended))} since "
        f"{split.when(ended[layer])}{split.where}, as happens when activations are NaN or infinite. The run's "
        "warnings give the cause."
    )
    return Finding("divergence", split.split, layer, float(split.epochs[ended[layer]]), text)
