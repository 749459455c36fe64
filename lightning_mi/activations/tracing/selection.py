"""Choosing the layers from a trace."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import numpy as np
from torch import nn

from lightning_mi.activations.modules import RECURRENT, is_scripted, is_weight_layer, named_modules
from lightning_mi.activations.tracing.taps import Tap, is_looped, make_tap
from lightning_mi.activations.tracing.trace import Call, Seen, Trace

Layers = str | Sequence[str] | Callable[[str, nn.Module], bool] | None

_MOST_LAYERS = 12
_FEWEST_LAYERS = 4
_SCRIPTED = (
    "{!r} is TorchScript, whose layers cannot be hooked. Train the module unscripted (torch.compile works), "
    "or choose layers= outside it."
)


def check_layers(model: nn.Module, layers: Layers) -> None:
    """Refuse a choice of layers that can be seen not to work without running the model."""
    modules = named_modules(model, aliases=True)
    if layers is None:
        chosen = [name for name, module in modules.items() if any(True for _ in module.parameters())]
    elif callable(layers):
        chosen = [name for name, module in modules.items() if name and _accepts(layers, name, module)]
        if not chosen:
            raise ValueError(f"The layers= predicate accepts no module. {_listing(modules)}")
    else:
        chosen = []
        for pattern in _patterns(layers):
            stem = pattern.removesuffix(".input").partition(":")[0]
            found = [name for name in modules if name and (_matches(name, pattern) or _matches(name, stem))]
            if not found:
                raise ValueError(f"layers={pattern!r} matches no module. {_listing(modules)}")
            chosen += found
    for name in chosen:
        if is_scripted(modules[name]):
            raise ValueError(_SCRIPTED.format(name or type(model).__name__))


def named_taps(model: nn.Module, trace: Trace, layers: Layers, samples: int) -> list[Tap]:
    """The outputs of the modules that `layers` names, or the very taps that it names, in execution order."""
    aliases = named_modules(model, aliases=True)
    outputs = [(call, call.output, False) for call in trace.calls if call.name]
    inputs = [(call, call.input, True) for call in trace.calls if call.name]
    places = [place for place in outputs + inputs if place[1] is not None and _counts(trace, place[0])]
    timed = sorted(places, key=lambda place: (place[1].time, -len(place[0].enclosing)))  # type: ignore[union-attr]
    taps = [make_tap(trace, call, seen, samples, at_input=side) for call, seen, side in timed if seen]

    def outputs_of(accepts: Callable[[str, nn.Module], bool]) -> set[Tap]:
        chosen = {id(module) for name, module in aliases.items() if name and accepts(name, module)}
        return {tap for tap in taps if not tap.at_input and id(aliases[tap.module]) in chosen}

    if callable(layers):
        wanted = outputs_of(layers)
    else:
        wanted = set()
        for pattern in _patterns(layers or ()):
            found = outputs_of(lambda name, _: _matches(name, pattern))  # noqa: B023
            found = found or {tap for tap in taps if _matches(tap.name, pattern)}
            if not found:
                ran = {tap.module: aliases[tap.module] for tap in taps}
                raise ValueError(f"layers={pattern!r} matches no module that the step calls. {_listing(ran)}")
            wanted |= found
    return [tap for tap in taps if tap in wanted]


def default_taps(trace: Trace, samples: int) -> list[Tap]:
    """At most twelve layers that tell a model's story, in execution order.

    They are the outputs of the outermost repeated blocks; outside those, the input of every weight layer
    but the first; and the outputs of RNNs, of sibling heads and of the last layer. If that makes fewer than
    four, or there are only two blocks, those that are mere containers (an `encoder` and a `decoder`) or
    networks side by side (a student and a teacher) are opened.
    """
    blocks = _repeated_blocks(trace)
    closed = {call for call in blocks if not blocks.intersection(call.enclosing)}
    found = _taps_around(trace, closed, closed, samples)
    inner = {call for call in blocks - closed if len(blocks.intersection(call.enclosing)) == 1}
    opened = closed & {outer for call in inner for outer in call.enclosing}
    if len(found) < _FEWEST_LAYERS:
        inputs = Counter(call.input for call in closed)
        opened |= {call for call in closed if isinstance(call.module, nn.Sequential) or inputs[call.input] > 1}
    if len(found) < _FEWEST_LAYERS or len({call.name for call in closed}) == 2:
        found = _taps_around(trace, closed | inner, closed - opened | inner, samples)
    if not found:
        made = [(call, call.output) for call in trace.calls if call.output and call.output.producer is call]
        found = {seen: make_tap(trace, call, seen, samples) for call, seen in made if _counts(trace, call)}
    taps = [found[seen] for seen in sorted(found, key=lambda seen: seen.time)]
    if len(taps) <= _MOST_LAYERS:
        return taps
    spread = np.linspace(0, len(taps) - 2, _MOST_LAYERS - 1).round().astype(int)
    return [*(taps[place] for place in spread), taps[-1]]


def _repeated_blocks(trace: Trace) -> set[Call]:
    """Calls of modules that have two or more weight layers and a sibling of the same kind."""
    modules = {call.name: call.module for call in trace.calls if call.name}
    kinds = {
        name: (name.rpartition(".")[0], type(module))
        for name, module in modules.items()
        if not is_weight_layer(module) and sum(map(is_weight_layer, module.modules())) > 1
    }
    siblings = Counter(kinds.values())
    return {call for call in trace.calls if call.name in kinds and siblings[kinds[call.name]] > 1}


def _taps_around(trace: Trace, blocks: set[Call], closed: set[Call], samples: int) -> dict[Seen, Tap]:
    """The outputs of `blocks`, and the layers around the weights that are not inside a `closed` block."""
    weighted = [call for call in trace.calls if is_weight_layer(call.module)]
    outside = [call for call in weighted if not closed.intersection(call.enclosing) and _counts(trace, call)]
    consumers = Counter(call.input for call in outside)
    places = [(call, call.output, False) for call in trace.calls if call in blocks and _counts(trace, call)]
    for call in outside:
        if isinstance(call.module, RECURRENT) or consumers[call.input] > 1 or call is weighted[-1]:
            places.append((call, call.output, False))
    for call in outside:
        seen = call.input
        if seen is not None and seen.computed and call.module is not weighted[0].module:
            named = seen.producer is not None and not is_looped(trace, call)
            places.append((seen.producer, seen, False) if named else (call, seen, True))  # type: ignore[arg-type]

    found: dict[Seen, Tap] = {}
    for call, seen, at_input in places:
        if seen is not None and seen not in found:
            tap = make_tap(trace, call, seen, samples, at_input=at_input)
            if tap.batch_axis is not None and tap.name not in {other.name for other in found.values()}:
                found[seen] = tap
    return found


def _counts(trace: Trace, call: Call) -> bool:
    return not is_looped(trace, call) or call.number == trace.counts[call.name]


def _patterns(layers: str | Sequence[str]) -> list[str]:
    patterns = [layers] if isinstance(layers, str) else list(layers)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"layers must be names or globs such as 'net.*', a predicate or None, not {layers!r}.")
    return patterns


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _accepts(predicate: Callable[[str, nn.Module], bool], name: str, module: nn.Module) -> bool:
    try:
        inspect.signature(predicate).bind(name, module)
    except TypeError:
        raise TypeError("A layers= predicate takes two arguments: lambda name, module: ...") from None
    return predicate(name, module)


def _listing(modules: dict[str, nn.Module]) -> str:
    """The names, without the deepest ones if there are too many to read."""
    names = [name for name in modules if name]
    shown = set(sorted(names, key=lambda name: name.count("."))[:80])
    more = f" and {len(names) - len(shown)} deeper ones" if len(shown) < len(names) else ""
    return f"The names are: {', '.join(name for name in names if name in shown)}{more}."
