"""What to read from each step, decided once from a trace and the experiments."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from lightning_mi.activations.batches import Batch, Path, count_samples
from lightning_mi.activations.layouts import Layout, Tap
from lightning_mi.activations.modules import is_weight_layer
from lightning_mi.activations.norms import Statistics
from lightning_mi.activations.padding import reveals_padding
from lightning_mi.activations.pooling import WIDEST, Pool
from lightning_mi.activations.reader import Route
from lightning_mi.activations.runner import Runner
from lightning_mi.activations.samples import links_samples, take
from lightning_mi.activations.sandbox import Sandbox
from lightning_mi.activations.tracing import selection
from lightning_mi.activations.tracing.bench import Bench
from lightning_mi.activations.tracing.labelling import Labels, LabelSource, find_labels
from lightning_mi.activations.tracing.masks import find_masks
from lightning_mi.activations.tracing.rows import Answer, Ownership, find_rows, mixes_at_times
from lightning_mi.activations.tracing.selection import Layers, Place
from lightning_mi.activations.tracing.trace import Seen, Trace

NO_ROWS = "with no row for each sample"
_NO_DATA = "since they do not depend on the input"
_OTHER_ROWS = "since their rows are mixed or reordered (name them in layers= to measure them, slowly)"


@dataclass(frozen=True)
class Plan:
    """The layers and labels to read.

    Attributes:
        taps: The layers, in execution order, with the model's output last.
        skipped: For each layer that is left out, why.
        pool: How they are pooled.
        labels: Where the labels come from.
        route: What to note on the way through a step.
        alone: Whether the step mixes or reorders samples, so that each must pass in a batch of its own copies.
        coupled: The layers whose rows also depend on the rest of the batch.
        outputs: The names of the layers that are the model's output.
        scores: That output, if it is one short vector a sample, which can be held against the labels.
        gate: The last module output before the loss, whose gradient tells which rows the loss takes.
        order: Whose each row of the loss's target is.
        asks_alone: Whether that target is mixed or reordered, so that it must be read from each sample alone.
        projects: Whether very wide layers are projected, to bound memory.
    """

    taps: list[Tap]
    skipped: dict[str, str]
    pool: Pool
    labels: LabelSource
    route: Route
    alone: bool = False
    coupled: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    scores: Tap | None = None
    gate: Tap | None = None
    order: Layout = field(default_factory=Layout)
    asks_alone: bool = False
    projects: bool = False

    def steps(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, slice]]:
        """The batch of each step, and which of its rows to keep."""
        axis = self.route.batch_axis
        for batch in batches:
            if not self.alone:
                yield batch, slice(None)
                continue
            samples = count_samples(batch, axis)
            for row in range(samples):
                # Any blend of a sample with itself is that sample. One copy would lose its axis to `squeeze()`.
                yield batch._replace(data=take(batch.data, [row, row], samples, axis), size=2), slice(1)


def make_plan(
    runner: Runner,
    batches: Iterable[Batch],
    layers: Layers,
    pool: Pool,
    labels: Labels,
    statistics: Statistics | None = None,
) -> Plan:
    """Trace the first of `batches`, and run the experiments on it."""
    batch = next(iter(batches), None)
    if batch is None:
        raise ValueError("There are no samples to measure. Give at least 2.")
    with Sandbox(runner.model, runner.others) as sandbox:
        bench = Bench(sandbox, runner, batch, statistics or {})
        trace, ownership = bench.trace, find_rows(bench, pool)
        if callable(pool):
            # Whether the function makes a row for each sample is for the first pass to say.
            ownership.assume_plain(trace.seen if layers is not None or not ownership.rows else ())
        # The step's own labels lead to its output, whichever labels are to be measured.
        own, source = (find_labels(one, trace, bench.data, ownership.samples) for one in (None, labels))
        places, skipped, output, alone = _choose(bench, ownership, runner, layers, pool, own.origins, source.origins)
        tap_at = partial(_tap, trace, ownership, output=output, labels=own, alone=alone)
        taps = {tap_at(place): place.seen for place in places}
        masks, masked = ([], list(taps)) if callable(pool) else find_masks(bench, ownership, taps, own.origins)
    source = find_labels(labels, trace, bench.data, ownership.samples, [mask.path for mask in masks])
    scores = gate = None
    if output is not None:
        if (source.origins or source.from_batch) and any(place.seen is output.seen for place in places):
            scores = _scores(tap_at(output), output.seen, ownership.samples)
        hooked = (seen.producer for seen in output.seen.ancestry() if seen in ownership.rows)
        if call := next((call for call in hooked if call and call.returns_tensor), None):
            gate = tap_at(selection.place_at(trace, call), output=None)
    padders = {
        call.name: call.output in ownership.rows and ownership.rows[call.output].layout.axis == 1
        for call in trace.calls
        if reveals_padding(call.module)
    }
    given = next((loss.input for loss in trace.losses if loss.site == source.loss), None)
    order = ownership.rows[given].layout if given and given in ownership.rows and not alone else Layout()
    used = dict.fromkeys([order.source, *(tap.layout.source for tap in (*masked, scores, gate) if tap)])
    route = replace(ownership.route, sources=tuple(filter(None, used)), masks=tuple(masks), padders=padders)
    coupled = () if alone else tuple(place.name for place in places if ownership.is_coupled(place.seen))
    outputs = tuple(place.name for place in places if output and place.seen is output.seen)
    asks_alone = ownership.answer(given) is Answer.OTHERS and not links_samples(bench.data, ownership.samples)
    return Plan(masked, skipped, pool, source, route, alone, coupled, outputs, scores, gate, order, asks_alone)


def _choose(
    bench: Bench,
    ownership: Ownership,
    runner: Runner,
    layers: Layers,
    pool: Pool,
    targets: frozenset[Path],
    labels: frozenset[Path],
) -> tuple[list[Place], dict[str, str], Place | None, bool]:
    """The layers, why others are left out, the output, and whether each sample must pass alone.

    `targets` are the parts of the batch that the loss holds the output against, and `labels` those to be measured.
    """
    trace, samples = bench.trace, ownership.samples
    is_joined = any(rows.layout.kind == "joined" for rows in ownership.rows.values())
    # Between the nodes of one graph, passing messages is the model's work and not mixing.
    is_linked = not is_joined and links_samples(bench.data, samples)
    # A conditional generator sees the labels and nothing else of a sample.
    has_more = any(seen.computed and seen.origins - labels for seen in ownership.rows)

    def is_input(seen: Seen) -> bool:
        only_labels = has_more and seen.origins and seen.origins <= labels
        return seen in ownership.rows and ownership.sees_data(seen) and not only_labels

    def is_mixed(seen: Seen) -> bool:
        return ownership.answer(seen) is Answer.OTHERS and not is_linked

    def is_unmixed(seen: Seen) -> bool:
        return is_input(seen) and not is_mixed(seen)

    def is_output(seen: Seen) -> bool:
        # A contrastive loss is given each sample's likeness to the others.
        is_pairs = len(seen.shape) > 1 and seen.shape[-1] % samples == 0 and ownership.is_coupled(seen)
        return is_input(seen) and not (is_pairs and not ownership.is_coupled(trace.last_weights()))

    output = selection.find_output(trace, targets, is_output)
    if output and is_mixed(output.seen) and _has_unmixed_call(trace, output.seen, is_unmixed):
        output = selection.find_output(trace, targets, lambda seen: is_output(seen) and not is_mixed(seen))
    if layers is None:
        alone = output is not None and is_mixed(output.seen)
        places, refused = selection.default_places(trace, is_input if alone else is_unmixed)
        places = selection.spread_out(places)
        if output is not None:
            output = next((place for place in places if place.seen is output.seen), output)
            places = [place for place in places if place.name != output.name and place is not output] + [output]
    else:
        named = selection.named_places(runner.model, trace, layers, output)
        places = [place for place in named if place.seen in ownership.rows]
        alone = any(is_mixed(place.seen) for place in places)
        refused = [place for place in named if place not in places]
    if not places:
        raise ValueError(
            f"The step calls no {'module' if layers is None else 'chosen module'} whose output depends on the batch "
            f"and has a row for each of its {samples} samples. Pass forward=lambda module, batch: ... to run the "
            "model on one view of each sample, or layers= with a pool= function."
        )
    alone = alone or (not is_linked and mixes_at_times(bench, ownership, places[-1].seen, pool))
    if alone and is_joined:
        raise ValueError("it mixes or reorders samples that are joined into one tensor, so none can pass alone.")

    def reason(seen: Seen) -> str:
        if seen in ownership.rows and not is_input(seen):
            return _NO_DATA
        return _OTHER_ROWS if is_mixed(seen) else NO_ROWS

    kept = {place.seen for place in places}
    return places, {place.name: reason(place.seen) for place in refused if place.seen not in kept}, output, alone


def _has_unmixed_call(trace: Trace, seen: Seen, is_unmixed: Callable[[Seen], bool]) -> bool:
    """Whether the last weights before a tensor also ran on the samples as they are."""
    made = (one.producer for one in seen.ancestry())
    module = next((call.module for call in made if call and is_weight_layer(call.module)), None)
    return any(call.module is module and call.output and is_unmixed(call.output) for call in trace.calls)


def _tap(
    trace: Trace, ownership: Ownership, place: Place, output: Place | None, labels: LabelSource, alone: bool
) -> Tap:
    seen, layout = place.seen, ownership.rows[place.seen].layout
    layout = Layout(layout.axis) if alone and layout.kind == "sorted" else layout
    entry = next((one for one in seen.ancestry() if not one.computed), None)
    has_views = layout.kind == "tiles" and entry is not None and entry.shape[:1] == seen.shape[:1]
    channels_first = place.channels_first and layout.axis == 0
    keeps = output is not None and _keeps_positions(trace, ownership, place, output, labels)
    return Tap(place.name, place.spot, layout, channels_first, keeps, has_views)


def _keeps_positions(trace: Trace, ownership: Ownership, place: Place, output: Place, labels: LabelSource) -> bool:
    """Whether a layer's positions are what the output scores. With one label a sample, the loss chooses among them."""
    seen, last, is_scored = place.seen, output.seen, labels.loss is not None or labels.asks_step
    if ownership.rows[last].layout.kind == "blocks" and math.prod(last.shape[1:]) == 1:
        return is_scored and ownership.rows[seen].layout.kind == "blocks" and seen.shape[0] == last.shape[0]
    positions = _positions(last, output.channels_first)
    if math.prod(positions[1:]) == 1:
        return False
    vector = (ownership.samples, math.prod(last.shape) // ownership.samples)
    is_flattened = any(one.shape == vector and one.is_copy and last in one.ancestry() for one in trace.seen)
    is_one_each = math.prod(positions) == math.prod(last.shape)
    if not is_scored:
        return seen is last and is_one_each and is_flattened
    return (is_one_each or is_flattened) and _positions(seen, place.channels_first) == positions


def _positions(seen: Seen, channels_first: bool) -> tuple[int, ...]:
    """A shape without its axis of units."""
    return (seen.shape[0], *seen.shape[2:]) if channels_first else seen.shape[:-1]


def _scores(tap: Tap, seen: Seen, samples: int) -> Tap | None:
    return tap if tap.layout.kind != "joined" and math.prod(seen.shape) <= samples * WIDEST else None
