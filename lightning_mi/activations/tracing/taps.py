"""A tap: one place in a step where activations are read, and how their axes are laid out."""

from dataclasses import dataclass

from torch import nn

from lightning_mi.activations.modules import CONVOLUTIONS, ROOT_NAME, is_weight_layer
from lightning_mi.activations.tracing.trace import Call, Seen, Trace

_MOST_CALLS = 8


@dataclass(frozen=True)
class Tap:
    """Where a layer's activations are read.

    Attributes:
        name: The layer's name: `fc`, `fc.input`, or `act:2` for a module's second call.
        module: The module's name.
        number: Which of its calls, from 1; None for the last of a loop over time.
        at_input: Whether the module's input is read, not its output.
        batch_axis: Which axis runs over the samples, or None if none does.
        channels_first: Whether the units come before the positions, as in a conv map.
        square: Whether the first two axes are both as long as the batch, so that `batch_axis` is a guess.
    """

    name: str
    module: str
    number: int | None
    at_input: bool
    batch_axis: int | None
    channels_first: bool
    square: bool


def make_tap(trace: Trace, call: Call, seen: Seen, samples: int, *, at_input: bool = False) -> Tap:
    """The tap for `seen`, which is the input or the output of `call`, in a batch of `samples`."""
    looped = is_looped(trace, call)
    name = (call.name or ROOT_NAME) + ("" if looped or call.number == 1 else f":{call.number}")
    axes = [axis for axis in (0, 1) if len(seen.shape) > 2 * axis and seen.shape[axis] == samples and not seen.mixed]
    direct = at_input and is_weight_layer(call.module)
    channels_first = isinstance(call.module, CONVOLUTIONS) if direct else _channels_first(trace, seen)
    square = len(axes) == 2
    if square:
        declared = getattr(call.module, "batch_first", None)
        sequence = len(seen.shape) == 3 and not channels_first
        axes = [int(not declared) if declared is not None else (seen.batch_axis or 0) if sequence else 0]
    return Tap(
        name + (".input" if at_input else ""),
        call.name,
        None if looped else call.number,
        at_input,
        axes[0] if axes else None,
        channels_first and axes != [1],
        square,
    )


def is_looped(trace: Trace, call: Call) -> bool:
    """Whether a module is stepped through time, so that only its last call makes a layer."""
    repeated = trace.counts[call.name] > _MOST_CALLS and any(map(is_weight_layer, call.module.modules()))
    return repeated or isinstance(call.module, nn.RNNCellBase)


def _channels_first(trace: Trace, seen: Seen) -> bool:
    """By the kind of weight layer that works on such positions, and failing that by the last one's width."""
    if len(seen.shape) < 3:
        return False
    convolved, linear = (True, seen.shape[2:]) in trace.positions, (False, seen.shape[1:-1]) in trace.positions
    if convolved != linear or len(seen.shape) > 3:
        return convolved or not linear
    first, last = seen.shape[1] == seen.channels, seen.shape[-1] == seen.channels
    return first if first != last else seen.convolved
