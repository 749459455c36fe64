"""Digests of what a run trains and how, less its seed. Figures average only runs whose digests agree.

Hyperparameters can hold secrets, so nothing but the digests leaves this file. Whatever cannot be told to be harmless
counts as a difference, since a mean over two experiments is worse than two seeds that stand apart.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.loss import _Loss
from torch.optim import Optimizer

from lightning_mi.history import Experiment, History
from lightning_mi.history.locating import without_seed

# The seed, where a run writes, what it runs on, and secrets, of which a guess could be checked against a digest.
_IGNORED = re.compile(
    r"(.*[_.])?(seed|seed_everything|random_state|run_(name|id)|(out|output|log|logging|save|default_root)_?dir"
    r"|local_rank|num_workers|password|secret|api_key|(access|auth|hub|hf)_token)"
    r"|hub_model_id|(?!.*per_)(.*[_.])?(devices?|gpus?)",
    re.IGNORECASE,
)
_SETTINGS = re.compile("config|cfg|args|arguments|namespace|params|settings|options", re.IGNORECASE)
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_DEPTH, _LONGEST, _MOST_VALUES = 14, 1000, 100_000
_CONTAINERS = (dict, list, tuple, set, frozenset)
_SCALARS = (type(None), Number, str, bytes, np.generic)


@dataclasses.dataclass
class Setup:
    """What a loop knows of its experiment.

    Attributes:
        hyperparameters: Those that the user has declared, as mappings.
        training: The optimisers, batches and the like; empty if the loop has seen no optimiser.
        attributes: `attributes_of` the model, if the loop took them earlier, before any step could change them.
    """

    hyperparameters: Sequence[Any] = ()
    training: Sequence[Any] = ()
    attributes: str | None = None


def note_experiment(history: History, model: nn.Module, setup: Callable[[], Setup]) -> None:
    """Give a new History its digests. A continued one keeps them, unless its model or hyperparameters have changed."""
    # The user's objects may raise when they are read. A run without digests is only kept apart.
    with suppress(Exception):
        before, given = history.experiment, setup()
        structure = _digest([(name, type(one), _shapes(one)) for name, one in model.named_modules()])
        declared = _digest(_Describer(deep=True)(given.hyperparameters))
        if not len(history):
            details = given.attributes or attributes_of(model), _Describer(deep=True)(given.training), _command_line()
            is_complete = bool(given.training) or any(given.hyperparameters)
            draw = _digest(torch.get_rng_state().numpy().tobytes())
            history.experiment = Experiment(structure, declared, _digest(details), is_complete, draw)
        elif before and (structure, declared) != before[:2]:
            history.experiment = before._replace(
                structure=structure, hyperparameters=declared, setup=_digest(before[:3])
            )


def attributes_of(model: nn.Module) -> str:
    """A digest of the modules' plain attributes, of what is frozen, and of the code of the user's own classes.

    These tell apart the many models that declare no hyperparameters, or whose file was edited between two runs.
    """
    describe, modules = _Describer(deep=False), list(model.modules())
    kinds = dict.fromkeys(kind for one in modules for kind in type(one).__mro__)
    try:
        return _digest(
            [
                [describe(_public(one) | {"training": None}) for one in modules],
                [_private_numbers(one) for one in modules],
                [buffer.tolist() for one in modules if isinstance(one, _Loss) for buffer in one.buffers()],
                [weights.requires_grad for weights in model.parameters()],
                [describe(_public(kind) | {"": vars(kind).get("__init__")}) for kind in kinds],
            ]
        )
    except Exception:
        return os.urandom(8).hex()


def optimiser_settings(optimisers: Iterable[Optimizer], schedulers: Iterable[Any] = ()) -> list[Any]:
    """The kinds and options of optimisers and their schedulers."""
    found: list[Any] = []
    for one in optimisers:
        found += [type(one), *({**group, "params": len(group["params"])} for group in one.param_groups)]
    return found + [(type(one), _public(one) | {"optimizer": None}) for one in schedulers]


def data_settings(*holders: Any) -> list[Any]:
    """The kinds and plain options of loaders, their datasets and data modules."""
    every = list(holders)
    for _ in range(3):
        every += [_public(one).get("dataset") for one in every[-len(holders) :]]
    return [(type(one), {k: v for k, v in _public(one).items() if isinstance(v, _SCALARS)}) for one in every]


def callers_optimisers(model: nn.Module) -> list[Optimizer]:
    """The optimisers of a model that the calling functions hold, or their `self`. A plain loop hands over none."""
    own, found, frame = set(map(id, model.parameters())), dict[int, Optimizer](), inspect.currentframe()
    while frame := frame and frame.f_back:
        for names in frame.f_locals, getattr(frame.f_locals.get("self"), "__dict__", {}):
            found |= {id(one): one for one in list(names.values()) if issubclass(type(one), Optimizer)}
    return [one for one in found.values() if any(id(p) in own for group in one.param_groups for p in group["params"])]


class _Describer:
    """Turns a value into built-in ones that are the same in every process.

    Args:
        deep: Whether it reads every object's attributes and small arrays' values. A model's own hold its state, which
            depends on the seed, so there only objects that look like settings are read.
    """

    def __init__(self, *, deep: bool) -> None:
        self._deep, self._seen = deep, dict[int, tuple[Any, str]]()

    def __call__(self, value: Any, depth: int = _DEPTH) -> Any:
        if isinstance(value, enum.Enum | os.PathLike | str | torch.dtype):
            return without_seed(str(value))
        if isinstance(value, _SCALARS):
            return value.item() if isinstance(value, np.generic) else value
        if id(value) not in self._seen and depth and len(self._seen) < _MOST_VALUES:
            # The value is kept, so that no other takes its id. Until it is described, a cycle finds no digest.
            self._seen[id(value)] = value, ""
            self._seen[id(value)] = value, _digest([type(value), self._content(value, depth - 1)])
        return self._seen.get(id(value), (None, ""))[1]

    def _content(self, value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            is_read = self._deep and not isinstance(value, nn.Parameter) and math.prod(value.shape) <= _LONGEST
            return value.tolist() if is_read else None
        is_settings = dataclasses.is_dataclass(value) or bool(_SETTINGS.search(type(value).__name__))
        # Any other container may be a dataset, which reading would load or advance.
        if isinstance(value, _CONTAINERS) or (is_settings and isinstance(value, Mapping | Sequence)):
            return len(value) if len(value) > _LONGEST else self._items(value, depth)
        if isinstance(value, functools.partial):
            return self((value.func, value.args, value.keywords), depth)
        if isinstance(value, MethodType | staticmethod | classmethod):
            return self(value.__func__, depth)
        if isinstance(value, FunctionType) and not _INSTALLED.search(value.__code__.co_filename):
            return self._function(value, depth)
        if isinstance(value, FunctionType) and "__wrapped__" in vars(value):
            return self(vars(value)["__wrapped__"], depth)
        if inspect.isroutine(value) or isinstance(value, type):
            return getattr(value, "__qualname__", None)
        if isinstance(value, nn.Module):
            return [(type(one), self(_public(one), depth)) for one in value.modules()] if self._deep else None
        is_read = (self._deep or is_settings) and not isinstance(value, ModuleType)
        return self(_public(value), depth) if is_read else None

    def _items(self, container: Any, depth: int) -> list[Any]:
        if isinstance(container, Mapping):
            keys = (key for key in container if isinstance(key, _SCALARS) and not _is_ignored(str(key)))
            return [(key, self(container[key], depth)) for key in sorted(keys, key=str)]
        parts = [repr(self(part, depth)) for part in container]
        return sorted(parts) if isinstance(container, Set) else parts

    def _function(self, function: FunctionType, depth: int) -> Any:
        """Its code, and the variables that it reads from outside. Lists there collect results more often than not."""
        codes = list(_codes(function.__code__))
        steps = (step for code in codes for step in dis.get_instructions(code))
        outside = {s.argval: function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                outside[name] = cell.cell_contents
        outside = {name: value for name, value in outside.items() if not isinstance(value, list)}
        constants = [one for code in codes for one in code.co_consts if not isinstance(one, CodeType)]
        return [(code.co_code, code.co_names) for code in codes], self([constants, outside], depth)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _is_ignored(name: str) -> bool:
    return bool(_IGNORED.fullmatch(re.sub("-|(?<=[a-z])(?=[A-Z])", "_", name)))


def _public(holder: Any) -> dict[str, Any]:
    """Its attributes without an underscore, and a class' private methods too."""
    is_class = isinstance(holder, type)
    return {
        name: value
        for name, value in getattr(holder, "__dict__", {}).items()
        if not name.startswith("_") or (is_class and isinstance(value, FunctionType))
    }


def _private_numbers(module: nn.Module) -> dict[str, Any]:
    found = ((name, value) for name, value in vars(module).items() if name.startswith("_"))
    return {name: value for name, value in found if type(value) in (int, float) and not _is_ignored(name)}


def _shapes(module: nn.Module) -> list[Any]:
    return [None if nn.parameter.is_lazy(one) else tuple(one.shape) for one in module.parameters(recurse=False)]


def _command_line() -> list[str]:
    """The script's name and arguments, less the ignored options. A notebook's name only its kernel."""
    script, *arguments = sys.argv or [""]
    kept, is_ignored = [os.path.basename(script)], False
    for argument in [] if "kernel" in kept[0] else arguments:
        if re.match(r"--?[a-zA-Z]|[+\w.]+=", argument):
            is_ignored = _is_ignored(argument.lstrip("-+").partition("=")[0])
        kept += [] if is_ignored else [without_seed(argument)]
        is_ignored &= "=" not in argument
    return kept


def _digest(description: Any) -> str:
    return hashlib.sha256(repr(description).encode(errors="replace")).hexdigest()[:16]
