"""Choosing among a run's layers or splits."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

Names = str | Iterable[str] | None


def select(kind: str, patterns: Names, present: Iterable[str]) -> list[str]:
    """The names that are given or that match a glob; all of them for None."""
    names = list(dict.fromkeys(present))
    if patterns is None:
        return names
    chosen = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not found:
            raise ValueError(f"No {kind} matches {pattern!r}. There are: {', '.join(names)}.")
        chosen += found
    return list(dict.fromkeys(chosen))
