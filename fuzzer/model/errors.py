"""The error that is the user's to fix, and the ways in which a job can end without a result."""

import difflib
import errno
from collections.abc import Iterable

OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(Exception):
    """Bad usage or input. The command prints the message alone and exits with status 2."""


class UnknownOperator(InputError):
    """It only makes a case invalid that was derived from another, or stored with another torch."""


class WorkerLost(Exception):
    """The job killed its worker, or ran past a limit. A new worker has taken its place. `note` is its last activity.

    With `from_outside`, something else ended every attempt, so nothing is known about the job.
    """

    def __init__(self, reason: str, timed_out: bool, note: str = "", from_outside: bool = False) -> None:
        super().__init__(reason, timed_out, note, from_outside)
        self.reason, self.timed_out, self.note, self.from_outside = reason, timed_out, note, from_outside


class Disturbed(Exception):
    """A worker was killed or stopped, so the pool tries its job again. Without a `note`, the job had no part in it."""

    def __init__(self, reason: str, note: str | None = None, killed: bool = False) -> None:
        super().__init__(reason, note, killed)
        self.reason, self.note, self.killed = reason, note, killed


class Stopped(Exception):
    """Time is up, or the user pressed Ctrl-C."""


class WorkerBug(Exception):
    """fusefuzz's own code raised in a worker. The message is that traceback."""


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """An error for a name that is not among `known`, with the nearest one or, for a short list, all of them."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return InputError(f"unknown {what} {name!r}; did you mean {nearest[0]!r}?")
    listing = f"; choose from {', '.join(choices)}" if 0 < len(choices) <= 60 else ""
    return InputError(f"unknown {what} {name!r}{listing}")
