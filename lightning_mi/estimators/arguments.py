"""Checks of constructor arguments. What passes is a built-in type, which a checkpoint can hold."""

import math
from numbers import Integral, Real
from typing import Any


def positive(name: str, value: Any) -> float:
    """`value` as a float, if it is a finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def whole(name: str, value: Any, least: int) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def freeze(instance: object, **fields: Any) -> None:
    """Set the fields of a frozen dataclass, from its constructor."""
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
