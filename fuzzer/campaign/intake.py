"""A campaign's side of triage: settles each failure cheaply if it can, queues it if not, and stores the result."""

import threading

from fuzzer.campaign.backlog import Backlog, Pending
from fuzzer.campaign.investigation import Investigator
from fuzzer.campaign.store import Store
from fuzzer.model.case import Case
from fuzzer.model.entries import Entry
from fuzzer.model.findings import Finding
from fuzzer.triage.faults import Failing, lies_elsewhere
from fuzzer.triage.reduction import Effort


class Intake:
    """With `exclusive`, a failure that stays without the passes `under_test` is counted but is no finding."""

    def __init__(
        self, investigator: Investigator, store: Store, under_test: frozenset[str], exclusive: bool, bounded: bool
    ) -> None:
        self._investigator, self._runner, self._store = investigator, investigator.runner, store
        self._under_test, self._exclusive = under_test, exclusive
        self._backlog = Backlog(bounded)
        self._lock = threading.Lock()
        for finding in store.findings():
            investigator.restore(finding)

    def receive(self, number: int | None, failing: Failing) -> None:
        if pending := self._unexplained(Pending(number, failing)):
            with self._lock:
                self._backlog.add(pending)

    def has_ready(self) -> bool:
        with self._lock:
            return self._backlog.peek() is not None

    def take(self) -> Pending | None:
        with self._lock:
            return self._backlog.take()

    def investigate(self, pending: Pending, effort: Effort) -> None:
        """What was found while it waited may explain it by now."""
        left = None
        try:
            if left := self._unexplained(pending):
                self._settle(pending.number, self._investigator.investigate(left.failing, effort), pending.failing.case)
        finally:
            with self._lock:
                self._backlog.finish(pending, investigated=left is not None)

    def replay(self, entry: Entry) -> None:
        if entry.id not in self._investigator.findings and (name := self._investigator.replay(entry)):
            self._settle(None, name, entry.case)

    def adopt(self, finding: Finding) -> None:
        """Take in a finding whose folder something else has written."""
        with self._investigator.lock:
            self._investigator.findings[finding.id] = finding
            self._store.settle(None, finding)
        self._investigator.on_finding(finding)

    def _unexplained(self, pending: Pending) -> Pending | None:
        """What is left to investigate. The failure is settled if known faults explain all of it."""
        rest: Failing | None = pending.failing
        names: list[str] = []
        while rest and not (self._exclusive and lies_elsewhere(self._runner, rest, self._under_test)):
            name, rest = self._investigator.explain(rest)
            if name is None:
                break
            names.append(name)
        else:
            rest = None
        for name in dict.fromkeys(names):
            self._settle(None if rest else pending.number, name, pending.failing.case)
        if not (names or rest):
            self._store.settle(pending.number, None)
        return Pending(pending.number, rest) if rest else None

    def _settle(self, number: int | None, name: str, case: Case) -> None:
        """A failure whose confirmation gave no answer stays open, so that a resumed run tries again."""
        with self._investigator.lock:
            finding = self._investigator.count(name, case)
            self._store.settle(None if finding.is_undecided else number, finding)
