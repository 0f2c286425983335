"""Decides what kind of work a free worker does next, from how the time has been divided so far."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from enum import StrEnum


class Work(StrEnum):
    SEARCH = "search"
    TRIAGE = "triage"
    CORPUS = "corpus"
    COMPILE = "compile"
    SCALE = "scale"
    OLD_FAULTS = "old faults"  # in a review, triage of what the change has not brought
    GROWTH = "growth"  # in a review, measuring both sides
    NEAR_MISSES = "near misses"


# The most that triage may have of the workers' time, and the others of what it leaves. The search has the rest.
SHARES = {Work.TRIAGE: 0.45, Work.CORPUS: 0.05, Work.COMPILE: 0.5, Work.SCALE: 0.04, Work.NEAR_MISSES: 0.1}
SHARES_FOR_GRAPHS = {Work.TRIAGE: 0.55, Work.COMPILE: 0.12}
LEAN_TRIAGE_SHARE = 0.3
# What one more task is taken to cost, which keeps dear ones from a run's first seconds.
TYPICAL_SECONDS = {Work.TRIAGE: 3.0, Work.CORPUS: 0.3, Work.COMPILE: 3.0, Work.SCALE: 15.0}
TYPICAL_SECONDS |= {Work.OLD_FAULTS: 3.0, Work.GROWTH: 5.0, Work.NEAR_MISSES: 2.0}
MAX_BATCH, SECONDS_LEFT_PER_CASE = 32, 2.5
SCALE_NEEDS_SECONDS = 120.0
SHRINK_SECONDS = 60.0
# Near the end there is no time to shrink and confirm another finding.
CLOSING_SECONDS, CLOSING_SHARE = 12.0, 0.08
# A run that would otherwise be green may go on this long, to end the triage that is under way.
OVERTIME_SECONDS = 30.0


def usual_shares(lean: bool, for_graphs: bool = False) -> dict[Work, float]:
    """A run is `for_graphs` if it is aimed at graph passes, and has no GPU that it would leave idle."""
    return SHARES | (SHARES_FOR_GRAPHS if for_graphs else {}) | ({Work.TRIAGE: LEAN_TRIAGE_SHARE} if lean else {})


class Schedule:
    """Not thread-safe. A run without a time limit has no time to share out, and does whatever is ready."""

    def __init__(
        self,
        started: float,
        seconds: float,
        shares: Mapping[Work, float],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._seconds, self._deadline, self._clock = seconds, started + seconds, clock
        self._closing = min(CLOSING_SECONDS, CLOSING_SHARE * seconds)
        self.shares = shares
        self._spent: defaultdict[Work, float] = defaultdict(float)
        self._lent: defaultdict[Work, float] = defaultdict(float)
        self._running: dict[int, tuple[Work, float]] = {}

    @property
    def left(self) -> float:
        return self._deadline - self._clock()

    @property
    def is_idle(self) -> bool:
        return not self._running

    @property
    def shrink_seconds(self) -> float:
        left = self.left
        return min(SHRINK_SECONDS, max(left - self._closing, self._closing)) if left < math.inf else 10 * SHRINK_SECONDS

    @property
    def latest_end(self) -> float:
        return self._deadline + OVERTIME_SECONDS

    @property
    def batch_size(self) -> int:
        """How many cases are compiled together. The end of a run loses those that are under way."""
        return int(min(max(min(self.left, self._seconds / 4) / SECONDS_LEFT_PER_CASE, 1), MAX_BATCH))

    def is_over(self, red: bool) -> bool:
        """`red` is whether the run has a finding that fails it."""
        deciding = not red and self._is_doing(Work.TRIAGE)
        return self.left + OVERTIME_SECONDS * deciding <= 0

    def choose(self, ready: Collection[Work], red: bool) -> Work | None:
        if self.left <= 0:
            return None
        wanted = (work for work in self.shares if work in ready and self._is_due(work, Work.SEARCH in ready, red))
        return next(wanted, Work.SEARCH if Work.SEARCH in ready else None)

    def _is_due(self, work: Work, searching: bool, red: bool) -> bool:
        left = self.left
        if work is Work.SCALE and (left < SCALE_NEEDS_SECONDS or self._is_doing(work)):
            return False
        if work is Work.TRIAGE and not red and left < 3 * self._closing:
            return True  # the run's verdict may hang on it
        if left <= self._closing:
            return False
        if left == math.inf or not searching:
            return work is not Work.CORPUS or not searching
        spent = {kind: seconds for kind, seconds in self.spent().items() if kind is work or kind is not Work.TRIAGE}
        more = TYPICAL_SECONDS[work]
        return (spent.get(work, 0.0) + more) / (sum(spent.values()) + more) < self.shares[work]

    def begin(self, worker: int, work: Work | None) -> None:
        """From now on `worker` does `work`, or nothing."""
        now = self._clock()
        if worker in self._running:
            earlier, since = self._running.pop(worker)
            self._spent[earlier] += now - since
        if work:
            self._running[worker] = work, now

    def lend(self, worker: int, work: Work, seconds: float) -> None:
        """The last `seconds` of `worker` went to `work`. They still count toward the share of what it is doing."""
        if worker in self._running:
            self._lent[self._running[worker][0]] -= seconds
            self._lent[work] += seconds

    def account(self) -> dict[Work, float]:
        """The seconds that each kind of work really took."""
        spent = self.spent()
        return {work: spent.get(work, 0.0) + self._lent[work] for work in Work if work in spent or self._lent[work]}

    def spent(self) -> dict[Work, float]:
        spent, now = self._spent.copy(), self._clock()
        for work, since in self._running.values():
            spent[work] += now - since
        return dict(spent)

    def _is_doing(self, work: Work) -> bool:
        return any(running is work for running, _ in self._running.values())
