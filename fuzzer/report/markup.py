"""Markdown in which text from runs and users stays text."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

# An underscore between letters or digits is never emphasis, and pass names are full of them.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escaped(text: str) -> str:
    return _ACTIVE.sub(lambda match: "\\" + match[0], " ".join(text.split()))


def link(url: str) -> str:
    """Only a web address becomes a link."""
    return f"<{quote(url, safe=':/?#=&%+@,;')}>" if is_web_address(url) else escaped(url)


def is_web_address(text: str) -> bool:
    return bool(re.fullmatch(r"https?://\S+", text))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
