"""Failures that wait for a full investigation, the most promising first."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from fuzzer.model.faults import Fault
from fuzzer.model.findings import Effect
from fuzzer.triage.faults import Failing, apparent_fault

# More of one fault stay in the run's database, where --resume finds them.
WAITING_PER_FAULT = 200
Queue = tuple[Fault, Effect | None]


@dataclass(frozen=True)
class Pending:
    number: int | None
    failing: Failing

    @property
    def queue(self) -> Queue:
        return apparent_fault(self.failing.failure), self.failing.change


class Backlog:
    """Not thread-safe. Faults with the least attention so far go first, so no common one crowds out the rest."""

    def __init__(self, bounded: bool) -> None:
        self._bounded = bounded
        self._waiting: defaultdict[Queue, deque[Pending]] = defaultdict(deque)
        self._attention: Counter[Queue] = Counter()
        self._open: set[Queue] = set()

    def add(self, pending: Pending) -> None:
        queue = self._waiting[pending.queue]
        if not self._bounded or len(queue) < WAITING_PER_FAULT:
            queue.appendleft(pending)

    def peek(self) -> Pending | None:
        """One failure of a fault at a time: what it turns out to be usually explains the others."""
        ready = [queue[0] for name, queue in self._waiting.items() if queue and name not in self._open]
        return min(ready, key=self._priority, default=None)

    def take(self) -> Pending | None:
        if pending := self.peek():
            self._waiting[pending.queue].popleft()
            self._open.add(pending.queue)
        return pending

    def finish(self, pending: Pending, investigated: bool) -> None:
        self._open.discard(pending.queue)
        self._attention[pending.queue] += investigated
        if not self._waiting[pending.queue]:
            del self._waiting[pending.queue]

    def _priority(self, pending: Pending) -> tuple[object, ...]:
        cost = (1 + pending.failing.route) * (4 + len(pending.failing.case.nodes))
        return pending.failing.change is Effect.UNCHANGED, self._attention[pending.queue], cost
