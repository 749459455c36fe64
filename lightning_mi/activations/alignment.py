"""Asking a step which label its loss holds each position against.

A loss may shift, flatten, pack or pick its input in any way, so nothing is concluded from shapes. The output is
replaced by small random numbers, which makes the answer the same for all weights, and the gradient is followed back.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from lightning_mi.activations.batches import checksum, follow, spell, tensors
from lightning_mi.activations.functions import Site, arguments
from lightning_mi.activations.layouts import Spot, Step
from lightning_mi.activations.positions import grid_of, per_position, real_positions
from lightning_mi.activations.reader import Reader
from lightning_mi.activations.sandbox import StepEnded
from lightning_mi.activations.tracing.lineage import Lineage
from lightning_mi.activations.tracing.scoring import CLASS_LOSSES, NoPositionsError, Positions

# A loss's gradient at one of millions of pixels would vanish in float16.
_GAIN = 256.0
# A binary part of the batch that meets an output of more units than this is a mask.
_MOST_BINARY_UNITS = 4


class Aligned(NamedTuple):
    """One step's positions, on the host.

    Attributes:
        real: (samples, positions…), true but for padding.
        taken: Likewise, true where the loss takes the position.
        labels: (samples, positions…, k), if the step has any.
        in_loss: (samples, positions…), the row of the loss's input, if there is one call of a loss of classes.
        owners: The sample of each position, if the samples are joined into one.
        target: Where the first call of torch's loss gets its target, and that target's checksum.
    """

    real: torch.Tensor
    taken: torch.Tensor
    labels: torch.Tensor | None = None
    in_loss: torch.Tensor | None = None
    owners: torch.Tensor | None = None
    target: tuple[Spot, int] | None = None


class _Call(NamedTuple):
    """A call of torch's loss. `result` stands in for its result, if that has a number for each target."""

    scores: torch.Tensor
    target: torch.Tensor
    ignored: int | None
    result: torch.Tensor | None


class Alignment:
    """Asks one step after another.

    Attributes:
        spots: Where a reader must show it the tensors, through `visit`.
        description: Where the labels were found.
    """

    def __init__(self, positions: Positions) -> None:
        self._positions, self._scoring = positions, positions.scoring
        self._follows = bool(self._scoring and self._scoring.is_met and positions.gate)
        self.spots = [positions.anchor.spot, *([positions.gate] if self._follows and positions.gate else [])]
        self.description = self._scoring.description if self._scoring else ""
        self._reads_part: bool | None = None
        self._checksum = 0

    def ask(self, reader: Reader, data: Any, samples: int, index: int) -> Aligned:
        """Run the step on a prepared batch."""
        scoring, anchor = self._scoring, self._positions.anchor
        part = follow(data, scoring.part).to("cpu", copy=True) if scoring and scoring.part else None
        self._lineage, self._may_leave = Lineage(tensors(data)), reader.may_leave
        self._random = torch.Generator().manual_seed(index)
        self._calls: list[_Call] = []
        self._scalars: list[torch.Tensor] = []
        self._found: tuple[Any, torch.Tensor] | None = None
        try:
            step = self._step = reader.run(data, samples, index, listener=self._hear if self._follows else None)
            if self._found is None:
                raise NoPositionsError(f"layer {anchor.name!r} does not run on every batch")
            value, real = self._found
            owners = anchor.layout.owners(real.shape[1], step) if anchor.layout.kind == "joined" else None
            if scoring is None:
                return Aligned(real, real, owners=owners)
            with torch.enable_grad():
                found = (
                    self._by_calls(value, real, site)
                    if (site := scoring.site)
                    else self._by_gradient(value, real, part)
                )
            return found._replace(owners=owners)
        finally:
            self._found, self._calls, self._scalars = None, [], []

    def visit(self, spot: Spot, value: Any, step: Step) -> torch.Tensor | None:
        """Replace the gate, and keep the anchor."""
        replacement = None
        if self._follows and spot == self._positions.gate:
            # The reader's own context switches it off again.
            torch.set_grad_enabled(True)
            value = replacement = self._noise_like(value)
        if spot == self._positions.anchor.spot:
            self._found = value, real_positions(value, self._positions.anchor, step)
        return replacement

    def _noise_like(self, value: torch.Tensor) -> torch.Tensor:
        """Numbers from 0.1 to 0.3, where no margin is met and no probability is 0 or 1. Only the result is large."""
        shapes = (*value.shape[:-1], 1), value.shape[-1:]
        first, second = (torch.rand(shape, generator=self._random, device="cpu").to(value) for shape in shapes)
        return torch.addcmul(value.new_full((), 0.1).requires_grad_(), first, second, value=0.2)

    def _hear(self, site: Site, args: Sequence[Any], kwargs: Mapping[str, Any], call: Callable[[], Any]) -> Any:
        scoring = self._scoring
        assert scoring is not None
        if site.function == "register_hook":
            # Sharding, and the user's own code, would take what follows for a backward pass.
            return torch.utils.hooks.RemovableHandle(OrderedDict())
        if scoring.site and site[:3] == scoring.site[:3]:
            return self._stand_in(site, arguments(args, kwargs), kwargs)
        result = call()
        self._lineage.follow(site.function, args, kwargs, result)
        is_scalar = isinstance(result, torch.Tensor) and result.requires_grad and not result.dim()
        if is_scalar and (scoring.losses or self._lineage.of(result).origins & scoring.origins):
            self._scalars.append(result)
        return result

    def _stand_in(self, site: Site, given: list[torch.Tensor], kwargs: Mapping[str, Any]) -> torch.Tensor:
        """Note a call of the loss, which itself is never computed."""
        assert self._scoring is not None
        scores, target = given[0], given[1].detach()
        self._checksum = self._checksum if self._calls else checksum(target.cpu())
        if site.function in CLASS_LOSSES and scores.dim() > 1:
            target = target.argmax(1) if target.shape == scores.shape else target
            scores = scores.select(1, scores.shape[1] // 2)
        is_reduced = kwargs.get("reduction") != "none"
        result = None if is_reduced else self._noise_like(scores).detach().requires_grad_()
        target = target.to("cpu", copy=True).expand(scores.shape)
        self._calls.append(_Call(scores, target, kwargs.get("ignore_index"), result))
        if is_reduced and self._may_leave and len(self._scoring.losses) == 1:
            raise StepEnded
        return scores.new_ones((), requires_grad=True).clone() if result is None else result.clone()

    def _by_calls(self, value: Any, real: torch.Tensor, site: Site) -> Aligned:
        """Number the loss's targets, and send each one's number back to its position, one digit at a time.

        A digit d is sent as a factor of 2^d on the gradient, which passes through any arithmetic unrounded.
        """
        calls = [call for call in self._calls if call.scores.requires_grad and call.scores.numel()]
        if not calls:
            return Aligned(real, torch.zeros_like(real))
        has_classes = site.function in CLASS_LOSSES
        scores = torch.cat([call.scores.flatten() for call in calls])
        base, numbers = 8 if self._positions.has_float16 else 64, torch.arange(len(scores), device="cpu")
        plain = self._gradient(scores, torch.ones_like(scores), value)
        # All scores of a position share one class, so one unit tells. Other losses have a target for each unit.
        units = plain.abs().argmax(-1, keepdim=True) if has_classes else None

        def at_units(gradient: torch.Tensor) -> torch.Tensor:
            return (gradient if units is None else gradient.gather(-1, units)).cpu().double()

        plain = at_units(plain)
        reached, found = plain != 0, torch.zeros(plain.shape, dtype=torch.int64, device="cpu")
        for place in (base**digit for digit in range(math.ceil(math.log(len(scores) + 1, base)))):
            factors = (2.0 ** (numbers // place % base - base // 2)).to(scores)
            digits = (at_units(self._gradient(scores, factors, value)) / plain).log2().where(reached, 0)
            if not ((digits - digits.round()).abs() < 0.05).all():
                raise NoPositionsError("its loss blends several positions of the output")
            found += (digits.round().long() + base // 2) * place * reached
        if len(found[reached].unique()) < reached.sum():
            raise NoPositionsError("its loss pools several positions of the output")
        counted = torch.cat([self._counted(call).flatten() for call in calls])
        used = reached.flatten(0, -2).any(0)
        taken = (reached & counted[found])[..., used].all(-1) & used.any()
        labels = torch.cat([call.target.flatten() for call in calls])[found][..., used]
        in_loss = found[..., 0] if has_classes and len(self._calls) == 1 else None
        return Aligned(real, taken, labels, in_loss, target=(Spot("argument", site, 1), self._checksum))

    def _counted(self, call: _Call) -> torch.Tensor:
        """Which of a call's targets are neither ignored nor, later on, given no weight."""
        counted = call.target != (math.nan if call.ignored is None else call.ignored)
        if call.result is not None and self._scalars:
            (gradient,) = torch.autograd.grad(self._total(), call.result, retain_graph=True, allow_unused=True)
            counted &= True if gradient is None else (gradient != 0).cpu()
        return counted

    def _by_gradient(self, value: Any, real: torch.Tensor, part: torch.Tensor | None) -> Aligned:
        """A loss that is written out pulls the label's score one way, and no other score with it."""
        units = grid_of(value, self._positions.anchor, self._step).tensor.shape[-1]
        given = None if part is None else per_position(part, real.shape, 0)
        taken, pulled = real, torch.full(real.shape, -1, device="cpu")
        if self._scalars:
            taken = real & (self._gradient(self._total(), None, value) != 0).any(-1).cpu()
        if self._scalars and units > 1 and not self._reads_part:
            # The first sum may still lack the loss's minus sign.
            gradient = self._gradient(self._scalars[0] * _GAIN, None, value)
            lowest, highest = gradient.argmin(-1), gradient.argmax(-1)
            pulled = lowest.where((gradient < 0).sum(-1) == 1, highest.where((gradient > 0).sum(-1) == 1, -1)).cpu()
        if self._reads_part is None and taken.any():
            self._reads_part = self._prefers_part(None if given is None else given[taken], pulled[taken], units)
        if not self._reads_part or given is None:
            return Aligned(real, taken & (pulled >= 0), pulled[..., None])
        if given.shape[-1] == 1 < units:
            taken = taken & (given[..., 0] >= 0) & (given[..., 0] < units)
        return Aligned(real, taken, given)

    def _prefers_part(self, given: torch.Tensor | None, pulled: torch.Tensor, units: int) -> bool:
        """Whether a part of the batch is the labels, as it is unless the gradient clearly has others.

        Dice's gradient is not clear, and with two classes either sign is.
        """
        assert self._scoring is not None
        is_single = given is not None and given.shape[1] == 1
        if (pulled >= 0).all():
            agreement = float((given[:, 0] == pulled).float().mean()) if given is not None and is_single else 0.5
            if agreement <= 0.9 and (units > 2 or agreement >= 0.1):
                return False
        elif given is None or given.shape[1] not in (1, units):
            raise NoPositionsError("its loss has no label for each position")
        elif is_single and self._scoring.is_met and given.max() <= 1 and units > _MOST_BINARY_UNITS:
            raise NoPositionsError("its loss has a mask and no label for each position")
        self.description = spell(self._scoring.part or ())
        return True

    def _total(self) -> torch.Tensor:
        """A sum of the step's scalars in which no two cancel."""
        scalars = torch.stack([scalar.float() for scalar in self._scalars]).nan_to_num(0, 0, 0)
        return (
            _GAIN * (scalars * (1 + torch.rand(len(scalars), generator=self._random, device="cpu")).to(scalars)).sum()
        )

    def _gradient(self, result: torch.Tensor, factors: torch.Tensor | None, value: Any) -> torch.Tensor:
        """(samples, positions…, units) at the anchor."""
        tensor = value.data if isinstance(value, PackedSequence) else value
        if not tensor.requires_grad:
            raise NoPositionsError("no gradient leads from its loss to its output")
        (gradient,) = torch.autograd.grad(result, tensor, factors, retain_graph=True, materialize_grads=True)
        gradient = gradient if tensor is value else value._replace(data=gradient)
        grid = grid_of(gradient, self._positions.anchor, self._step)
        return (
            grid.tensor[grid.rows.to(gradient.device)]
            if self._positions.anchor.layout.kind == "sorted"
            else grid.tensor
        )
