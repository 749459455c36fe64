"""Names as CSV cells that a spreadsheet shows as text and gives back unchanged."""

import re

# A formula, a number that is not a plain integer (1.10 would come back as 1.1), a date (dec1) or a boolean.
_REWRITTEN = re.compile(
    r"['=+\-@＝＋－＠\s]"
    r"|(?!(0|[1-9]\d{0,8})\Z)[\d.][\d.,:/e%+\- ]*\Z"
    r"|(jan|feb|mar|apr|may|june?|july?|aug|sept?|oct|nov|dec)[ ./-]?\d+\Z"
    r"|(true|false)\Z",
    re.IGNORECASE,
)


def escape(name: str) -> str:
    """A name's cell, with an apostrophe in front if a spreadsheet would evaluate or convert it.

    >>> print(*map(escape, ["net.3", "3", "=cmd", "1.10", "dec1", "a,b"]))
    net.3 3 '=cmd '1.10 'dec1 "a,b"
    """
    text = f"'{name}" if _REWRITTEN.match(name) else name
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def unescape(cell: str) -> str:
    """The name in a parsed cell."""
    return cell.removeprefix("'")
