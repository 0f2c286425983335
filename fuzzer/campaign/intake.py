"""A campaign's side of triage: settles each failure cheaply if it can, queues it if not, and stores the result."""

import contextlib
import threading

from fuzzer.campaign.backlog import Backlog, Pending
from fuzzer.campaign.investigation import Investigator
from fuzzer.campaign.store import Store
from fuzzer.model.case import Case
from fuzzer.model.entries import Entry
from fuzzer.model.errors import Stopped
from fuzzer.model.findings import Finding
from fuzzer.triage.faults import Failing, lies_elsewhere
from fuzzer.triage.recognition import Symptom, recognise
from fuzzer.triage.reduction import Effort

MAX_FAULTS_PER_CASE = 3


class Intake:
    """With `exclusive`, a failure that stays without the passes `under_test` is counted but is no finding."""

    def __init__(
        self, investigator: Investigator, store: Store, under_test: frozenset[str], exclusive: bool, bounded: bool
    ) -> None:
        self._investigator, self._runner, self._store = investigator, investigator.runner, store
        self._under_test, self._exclusive = under_test, exclusive
        self._backlog = Backlog(bounded)
        self._lock = threading.Lock()
        self._rechecked: dict[str, int] = {}
        for finding, symptoms in store.findings():
            investigator.findings[finding.id] = finding
            investigator.symptoms += symptoms

    def receive(self, number: int | None, failing: Failing) -> None:
        pending = self._unexplained(Pending(number, failing))
        if pending:
            with self._lock:
                queued = self._backlog.add(pending)
            if pending.likely and not queued:
                self._settle(number, pending.likely, failing.case)

    def has_ready(self, rechecks: bool) -> bool:
        with self._lock:
            return self._backlog.peek(rechecks) is not None

    def take(self, rechecks: bool) -> Pending | None:
        with self._lock:
            return self._backlog.take(rechecks)

    def investigate(self, pending: Pending, effort: Effort) -> None:
        """What was found while it waited may explain it by now."""
        name, left = pending.likely, None
        try:
            if left := pending if pending.likely else self._unexplained(pending, may_recheck=False):
                name = self._investigator.investigate(left.failing, effort)
        finally:
            with self._lock:
                self._backlog.finish(pending, investigated=left is not None)
            if name:
                self._settle(pending.number, name, pending.failing.case)

    def replay(self, entry: Entry) -> None:
        if entry.id not in self._investigator.findings and (name := self._investigator.replay(entry)):
            self._settle(None, name, entry.case)

    def adopt(self, finding: Finding) -> None:
        """Take in a finding whose folder something else has written."""
        with self._investigator.lock:
            self._investigator.findings[finding.id] = finding
            self._store.settle(None, finding)
        self._investigator.on_finding(finding)

    def close(self) -> None:
        """What waited only for a second look counts for the finding that it resembled."""
        for pending in self._backlog.drain():
            if pending.likely:
                with contextlib.suppress(Stopped):
                    self._settle(pending.number, pending.likely, pending.failing.case)

    def _unexplained(self, pending: Pending, may_recheck: bool = True) -> Pending | None:
        """What is left to investigate. The failure is settled if known causes explain all of it."""
        rest: Failing | None = pending.failing
        first = None
        for _ in range(MAX_FAULTS_PER_CASE):
            if rest is None or (self._exclusive and lies_elsewhere(self._runner, rest, self._under_test)):
                break
            symptom, rest = recognise(self._runner, rest, self._investigator.symptoms_for(rest))
            if rest and rest is not pending.failing and not self._investigator.is_wanted(rest):
                symptom, rest = (symptom, None) if symptom else (None, pending.failing)
            if symptom is None:
                assert rest
                return Pending(pending.number, rest)
            first = first or symptom
        if first and may_recheck and self._is_due_for_recheck(first):
            return Pending(pending.number, pending.failing, first.finding)
        self._settle(pending.number, first.finding if first else None, pending.failing.case)
        return None

    def _settle(self, number: int | None, name: str | None, case: Case) -> None:
        """A failure whose confirmation gave no answer stays open, so that a resumed run tries again."""
        if name is None:
            self._store.settle(number, None)
            return
        self._investigator.count(name, case)
        with self._investigator.lock:
            finding = self._investigator.findings[name]
            symptoms = (symptom for symptom in self._investigator.symptoms if symptom.finding == name)
            self._store.settle(None if finding.is_undecided else number, finding, symptoms)

    def _is_due_for_recheck(self, symptom: Symptom) -> bool:
        """Ever more rarely, a failure that only a vague symptom explains is minimized all the same."""
        finding = self._investigator.findings.get(symptom.finding)
        with self._lock:
            if due := bool(
                finding and symptom.deserves_recheck and finding.count >= 2 * self._rechecked.get(finding.id, 1)
            ):
                assert finding
                self._rechecked[finding.id] = finding.count
            return due
