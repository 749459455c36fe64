"""Finding the mutable state that a model or a dataset can reach."""

import functools
import inspect
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_mi.activations.randomness import GENERATORS

CONTAINERS = (dict, list, set, deque)

_PLAIN = {int, float, bool, str, bytes, type(None)}
_FOLLOWED = (torch.nn.Module, Dataset, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
# The frameworks' other objects (trainers, loggers, sharding state) keep their own books.
_FRAMEWORKS = {"torch", "numpy", "pandas", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_mi"}
_FOREIGN = _FRAMEWORKS | (sys.stdlib_module_names - {"__main__", "types", "argparse", "collections"})
_THREADED = (threading.Thread, threading.Condition, type(threading.Lock()), type(threading.RLock()))
# Anything longer is data, not state: it is restored as a container, and its items are not looked into.
MOST_ITEMS = 10_000


def reachable(roots: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """Containers (an object's `__dict__` among them), tensors, arrays and generators, each once.

    Generators are also found in closures, in classes and beside the code in its module.
    """
    stack = list(roots)
    while stack:
        item = stack.pop()
        if type(item) in _PLAIN or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, (*CONTAINERS, tuple)):
            if not isinstance(item, tuple):
                yield item
            if 0 < len(item) <= MOST_ITEMS:
                stack.extend(dict.values(item) if isinstance(item, dict) else item)
        elif isinstance(item, (torch.Tensor, np.ndarray, *GENERATORS)):
            yield item
        else:
            stack.extend(_inside(item))


def _inside(item: Any) -> list[Any]:
    if isinstance(item, types.ModuleType):
        return [] if _foreign(item.__name__) else _generators(vars(item).values())
    if isinstance(item, type):
        if _foreign(item.__module__):
            return []
        functions = [value for value in vars(item).values() if inspect.isfunction(value)]
        return [*item.__bases__, *functions, *_generators(vars(item).values())]
    if isinstance(item, types.FunctionType):
        if _foreign(item.__module__):
            return []
        cells = [cell for cell in item.__closure__ or () if cell != types.CellType()]
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        code = [value for value in named if isinstance(value, types.FunctionType | types.ModuleType)]
        nearby = [value for value in code if getattr(value, "__module__", item.__module__) == item.__module__]
        return [*nearby, *_generators([*named, *(cell.cell_contents for cell in cells)])]
    if isinstance(item, types.MethodType):
        return [item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    attributes = getattr(item, "__dict__", None)
    if not isinstance(attributes, dict):
        return []
    if isinstance(item, _FOLLOWED):
        return [attributes, type(item)]
    # Rewinding an object that another thread is using would corrupt it.
    if _foreign(type(item).__module__) or any(isinstance(value, _THREADED) for value in attributes.values()):
        return []
    return [attributes, type(item)]


def _generators(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if issubclass(type(value), GENERATORS)]


def _foreign(module_name: str | None) -> bool:
    return (module_name or "builtins").partition(".")[0] in _FOREIGN
