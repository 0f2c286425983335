"""Failures that wait for a full investigation, the most promising first."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from fuzzer.triage.faults import Failing, Fault, fault_of

# More of one fault stay in the run's database, where --resume finds them.
WAITING_PER_FAULT = 200


@dataclass(frozen=True)
class Pending:
    """`likely` is the finding that it resembles, if it is here only to check that no second fault hides there."""

    number: int | None
    failing: Failing
    likely: str | None = None

    @property
    def fault(self) -> Fault:
        return fault_of(self.failing.failure) or ()


class Backlog:
    """Not thread-safe. Faults with the least attention so far go first, so no common one crowds out the rest."""

    def __init__(self, bounded: bool) -> None:
        self._bounded = bounded
        self._waiting: defaultdict[Fault, deque[Pending]] = defaultdict(deque)
        self._attention: Counter[Fault] = Counter()
        self._open: set[Fault] = set()

    def add(self, pending: Pending) -> bool:
        queue = self._waiting[pending.fault]
        if self._bounded and len(queue) >= WAITING_PER_FAULT:
            return False
        (queue.append if pending.likely else queue.appendleft)(pending)
        return True

    def peek(self, rechecks: bool) -> Pending | None:
        """One failure of a fault at a time: what it turns out to be usually explains the others."""
        ready = [queue[0] for fault, queue in self._waiting.items() if queue and fault not in self._open]
        return min((pending for pending in ready if rechecks or not pending.likely), key=self._priority, default=None)

    def take(self, rechecks: bool) -> Pending | None:
        if pending := self.peek(rechecks):
            self._waiting[pending.fault].popleft()
            self._open.add(pending.fault)
        return pending

    def finish(self, pending: Pending, investigated: bool) -> None:
        self._open.discard(pending.fault)
        self._attention[pending.fault] += investigated
        if not self._waiting[pending.fault]:
            del self._waiting[pending.fault]

    def drain(self) -> list[Pending]:
        drained = [pending for queue in self._waiting.values() for pending in queue]
        self._waiting.clear()
        return drained

    def _priority(self, pending: Pending) -> tuple[object, ...]:
        cost = (1 + pending.failing.route) * (4 + len(pending.failing.case.nodes))
        return bool(pending.likely), self._attention[pending.fault], cost
