"""Triage of the failures that a change has not brought: those of both sides, or those that it has cured."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from fuzzer.campaign.investigation import Investigator
from fuzzer.campaign.referee import Task
from fuzzer.model.faults import Fault
from fuzzer.triage.faults import Failing, apparent_fault
from fuzzer.triage.reduction import Effort

WAITING_PER_FAULT = 30


class OldFaults:
    """There are far more than there is time for, so each fault takes its turn, and the rest are only counted."""

    def __init__(self, investigator: Investigator) -> None:
        self.investigator, self._lock = investigator, threading.Lock()
        self._waiting: defaultdict[Fault, deque[Failing]] = defaultdict(lambda: deque(maxlen=WAITING_PER_FAULT))
        self._turns: Counter[Fault] = Counter()
        self._open: dict[Fault, Failing] = {}

    def add(self, failing: Failing, is_small: bool = False) -> None:
        with self._lock:
            queue = self._waiting[apparent_fault(failing.failure)]
            (queue.appendleft if is_small else queue.append)(failing)

    def unexamined(self) -> list[Failing]:
        """One failure of each fault that no triage has come to an end on."""
        with self._lock:
            heads = {fault: queue[0] for fault, queue in self._waiting.items() if queue} | self._open
            return [failing for fault, failing in heads.items() if not self._turns[fault]]

    def next_turn(self, is_urgent: Callable[[Failing], bool]) -> tuple[tuple[bool, int], Fault] | None:
        """The fault to take next, after a rank that is lowest for the most pressing."""
        with self._lock:
            ready = ((fault, queue[0]) for fault, queue in self._waiting.items() if queue and fault not in self._open)
            ranks = {fault: (not is_urgent(first), self._turns[fault]) for fault, first in ready}
        return min(((rank, fault) for fault, rank in ranks.items()), key=lambda turn: turn[0], default=None)

    def take(self, fault: Fault, effort: Effort) -> Task:
        """Its findings stay with `investigator` until the review ends."""
        with self._lock:
            failing = self._open[fault] = self._waiting[fault].popleft()

        def triage() -> tuple[()]:
            self._triage(failing, effort)
            with self._lock:
                del self._open[fault]
                self._turns[fault] += 1
            return ()

        return triage

    def _triage(self, failing: Failing, effort: Effort) -> None:
        rest: Failing | None = failing
        while rest:
            name, rest = self.investigator.explain(rest)
            if name is None and rest:
                name, rest = self.investigator.investigate(rest, effort), None
            if name:
                self.investigator.count(name, failing.case)
