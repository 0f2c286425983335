"""How the workers' time has been divided so far."""

import time
from collections import defaultdict
from enum import Enum, auto


class Work(Enum):
    SEARCH = auto()
    TRIAGE = auto()
    COMPILE = auto()
    SCALE = auto()


class Timeshare:
    """Not thread-safe. A run that is not `limited` has no time to share out, and every share of it is zero."""

    def __init__(self, limited: bool) -> None:
        self._limited = limited
        self._spent: defaultdict[Work, float] = defaultdict(float)
        self._running: dict[int, tuple[Work, float]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._running

    def begin(self, thread: int, work: Work) -> None:
        self._running[thread] = work, time.monotonic()

    def end(self, thread: int) -> None:
        work, since = self._running.pop(thread)
        self._spent[work] += time.monotonic() - since

    def is_doing(self, work: Work) -> bool:
        return any(running is work for running, _ in self._running.values())

    def share(self, work: Work, more_seconds: float = 0.0) -> float:
        """The part of all time that went to `work`, if it were given `more_seconds` now."""
        spent = self._spent.copy()
        spent[work] += more_seconds
        for running, since in self._running.values():
            spent[running] += time.monotonic() - since
        return spent[work] / (sum(spent.values()) or 1) if self._limited else 0.0
