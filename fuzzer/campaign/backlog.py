"""Failures that wait for a full investigation, the most promising first."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from fuzzer.triage.duplicates import Failing

# More of one sort stay in the run's database, where --resume finds them.
WAITING_PER_SORT = 12

Sort = tuple[frozenset[str], str, str]


@dataclass(frozen=True)
class Suspect:
    """`likely` is the finding that it resembles, if it is here only to check that no second fault hides there."""

    number: int
    failing: Failing
    sort: Sort
    likely: str | None = None


class Backlog:
    """Not thread-safe. Sorts with the least attention so far go first, so no common fault crowds out the rest."""

    def __init__(self, bounded: bool) -> None:
        self._bounded = bounded
        self._waiting: defaultdict[Sort, deque[Suspect]] = defaultdict(deque)
        self._attention: Counter[tuple[str, str, str]] = Counter()
        self._open: set[Sort] = set()

    def __bool__(self) -> bool:
        return any(self._waiting.values())

    def add(self, suspect: Suspect) -> bool:
        queue = self._waiting[suspect.sort]
        if self._bounded and len(queue) >= WAITING_PER_SORT:
            return False
        (queue.append if suspect.likely else queue.appendleft)(suspect)
        return True

    def take(self, rechecks: bool) -> Suspect | None:
        """One suspect of a sort at a time: what it turns out to be usually explains the others."""
        ready = [queue[0] for sort, queue in self._waiting.items() if queue and sort not in self._open]
        suspect = min((s for s in ready if rechecks or not s.likely), key=self._priority, default=None)
        if suspect:
            self._waiting[suspect.sort].popleft()
            self._open.add(suspect.sort)
        return suspect

    def finish(self, suspect: Suspect, investigated: bool) -> None:
        self._open.discard(suspect.sort)
        if investigated:
            self._attention.update(self._keys(suspect))
        if not self._waiting[suspect.sort]:
            del self._waiting[suspect.sort]

    def drain(self) -> list[Suspect]:
        suspects = [suspect for queue in self._waiting.values() for suspect in queue]
        self._waiting.clear()
        return suspects

    def _keys(self, suspect: Suspect) -> list[tuple[str, str, str]]:
        passes, kind, signature = suspect.sort
        return [key for name in passes or {""} for key in ((name, kind, signature), (name, "", ""))]

    def _priority(self, suspect: Suspect) -> tuple[object, ...]:
        attention = [self._attention[key] for key in self._keys(suspect)]
        cost = (1 + suspect.failing.route) * (4 + len(suspect.failing.case.nodes))
        return bool(suspect.likely), max(attention[0::2]), max(attention[1::2]), cost
