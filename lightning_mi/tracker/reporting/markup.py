"""Markdown in which the user's names stay text."""

import re
from collections.abc import Iterable, Sequence

_STYLE = "body{font:14px sans-serif;background:white}td,th{padding:2px 12px 2px 0;text-align:left;vertical-align:top}"


def escaped(text: object) -> str:
    r"""Text that Markdown shows as it is. Backslashes would not do, since it takes them before some signs only.

    >>> escaped("*net* <b>|\n")
    '&#42;net&#42; &#60;b&#62;&#124; '
    """
    return re.sub(r"[\\`*_\[\]<>|&#~]", lambda sign: f"&#{ord(sign[0])};", re.sub(r"\s", " ", str(text)))


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table of plain text."""
    lines = [map(escaped, head), ["---"] * len(head), *(map(escaped, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_html(markdown: str) -> str:
    """A page that looks as the text does in TensorBoard."""
    from tensorboard.plugin_util import markdown_to_safe_html

    return f'<!doctype html><meta charset="utf-8"><style>{_STYLE}</style>{markdown_to_safe_html(markdown)}'
