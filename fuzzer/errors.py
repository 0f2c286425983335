"""The error that is the user's to fix."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad usage or input. The command prints the message alone and exits with status 2."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """An error for a name that is not among `known`, with the nearest one or, for a short list, all of them."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return InputError(f"unknown {what} {name!r}; did you mean {nearest[0]!r}?")
    listing = f"; choose from {', '.join(choices)}" if 0 < len(choices) <= 60 else ""
    return InputError(f"unknown {what} {name!r}{listing}")
