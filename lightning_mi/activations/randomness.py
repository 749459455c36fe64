"""Saving, seeding and restoring random generators of every kind."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class _Handle(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


class RandomStates:
    """The present state of the global generators, those of `devices`, and `others`."""

    def __init__(self, devices: Iterable[torch.device] = (), others: Iterable[Any] = ()) -> None:
        generators = [torch.default_generator, random, np.random, *others]
        self._handles = [_handle(one) for one in generators if not isinstance(one, random.SystemRandom)]
        self._handles += [_device_handle(one) for one in set(devices) if one.type not in ("cpu", "meta")]
        self._saved = self.read()

    def read(self) -> list[Any]:
        """The states now, comparable with ==."""
        return [handle.get() for handle in self._handles]

    def seed(self, *entropy: int) -> None:
        """Seed every generator, each differently."""
        seeds = np.random.SeedSequence(entropy).generate_state(len(self._handles))
        for handle, seed in zip(self._handles, seeds.tolist(), strict=True):
            handle.seed(seed)

    def differ_from(self, states: list[Any]) -> bool:
        """Whether anything has been drawn since `read` gave `states`."""
        return not all(map(_same, self.read(), states))

    def restore(self) -> None:
        """Go back to the states at construction."""
        for handle, state in zip(self._handles, self._saved, strict=True):
            handle.set(state)


@contextmanager
def kept_random(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were, whatever happens inside."""
    states = RandomStates([device])
    try:
        yield
    finally:
        states.restore()


def _handle(generator: Any) -> _Handle:
    if isinstance(generator, torch.Generator):
        return _Handle(generator.get_state, generator.set_state, generator.manual_seed)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return _Handle(
            lambda: bits.state,
            lambda state: setattr(bits, "state", state),
            lambda seed: setattr(bits, "state", type(bits)(seed).state),
        )
    if hasattr(generator, "getstate"):
        return _Handle(generator.getstate, generator.setstate, generator.seed)
    return _Handle(lambda: generator.get_state(legacy=False), generator.set_state, generator.seed)


def _device_handle(device: torch.device) -> _Handle:
    backend = torch.get_device_module(device)
    if hasattr(backend, "default_generators"):
        return _handle(backend.default_generators[device.index or 0])
    return _Handle(backend.get_rng_state, backend.set_rng_state, backend.manual_seed)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_same(value, second[key]) for key, value in first.items())
    if isinstance(first, torch.Tensor | np.ndarray):
        return np.array_equal(first, second)
    return bool(first == second)
