"""Numba's compiler, with a cache that is never a reason to fail."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`. The machine code is kept on disk if a folder can be written, and else compiled in each process."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        # Numba raises this where it finds no folder.
        with suppress(RuntimeError):
            dispatcher._cache = _ForgivingCache(function)
        return dispatcher

    return decorate


class _ForgivingCache(FunctionCache):
    """Numba's own raises on files that a kill or a full disk has cut off."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)
