"""The findings of one run, and the steps that lead from a failing case to one of them."""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fuzzer.campaign.filing import Control, Filer
from fuzzer.corpus.known import KnownCauses
from fuzzer.corpus.replay import Result
from fuzzer.model.case import Case
from fuzzer.model.entries import Entry
from fuzzer.model.errors import Stopped
from fuzzer.model.evidence import Evidence
from fuzzer.model.findings import Finding, Identity, Novelty, cause_id
from fuzzer.model.private import needs_values
from fuzzer.model.routes import Level, Route
from fuzzer.model.vocabulary import real_device
from fuzzer.runner.runner import Runner
from fuzzer.triage import confirmation
from fuzzer.triage.attribution import attribute, by_cheapest_route
from fuzzer.triage.causes import Cause, cause_of
from fuzzer.triage.faults import Failing
from fuzzer.triage.minimize import reducer
from fuzzer.triage.recognition import Symptom
from fuzzer.triage.reduction import Effort, identify, lightened, shrink


@dataclass(frozen=True)
class Policy:
    """How a command treats failures.

    Without `shrinks`, folders hold the original case, unless only a part of it fails on drawn data. With `merges`, a
    failure whose cause the corpus has counts for that entry and gets no folder. With `prefers_cpu`, a `fake-cuda`
    failure that the CPU has too is filed there.
    """

    shrinks: bool = True
    confirms: bool = True
    merges: bool = False
    prefers_cpu: bool = False


class Investigator:
    def __init__(
        self,
        runner: Runner,
        root: Path,
        policy: Policy,
        corpus: Iterable[Entry] = (),
        on_finding: Callable[[Finding], None] = lambda finding: None,
        started: float | None = None,
        control: Control | None = None,
    ) -> None:
        self.runner, self.root, self.policy, self.on_finding = runner, root, policy, on_finding
        self.known = KnownCauses(runner, corpus, None if policy.confirms else Level.PASSES)
        self.findings: dict[str, Finding] = {}
        self.symptoms: list[Symptom] = []
        self.lock = threading.RLock()
        self._filer = Filer(runner, root, time.monotonic() if started is None else started, control)
        self._opening: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)

    def use(self, runner: Runner) -> None:
        """From now on, with a runner that knows other custom passes."""
        if runner is not self.runner:
            self.runner = self._filer.runner = runner
            self.known = KnownCauses(runner, self.known.entries.values(), self.known.level)

    def is_wanted(self, failing: Failing) -> bool:
        return self._filer.control is None or self._filer.control.wants(failing)

    def investigate(self, failing: Failing, effort: Effort, may_reconsider: bool = True) -> str:
        """The id of the finding that this failure is, which is opened if it is the first. It is not yet counted."""
        first = attribute(self.runner, self._cheapest(failing))
        if first is None:
            return self._flaky(failing)
        deadline = time.monotonic() + effort.seconds
        least, minimal = self._shrunk(first, effort, reducer.ESSENTIAL)
        cause = cause_of(self.runner, least)
        if self.policy.shrinks and not self._is_found(least, cause):
            effort = dataclasses.replace(effort, seconds=deadline - time.monotonic())
            least, minimal = self._shrunk(least, effort, reducer.ALL)
            cause = cause_of(self.runner, least)
        if cause.is_guess and self.policy.merges and self.known.neighbours(identify(least).pass_name, least.case):
            raise Stopped  # it stays untriaged, since nothing yet tells it from a known cause
        with self.lock:
            opening = self._opening[cause.id]
        with opening:
            found = self._is_found(least, cause) or self._open(first, least, cause, minimal, may_reconsider)
        if isinstance(found, Failing):
            return self.investigate(found, effort, may_reconsider=False)
        if minimal:  # a case that was not fully shrunk has traits by chance
            self._learn(Symptom.of(found, least, cause))
        return found

    def symptoms_for(self, failing: Failing) -> list[Symptom]:
        """All that are known, after the corpus's entries that could explain this failure have been tried."""
        failure, torch = failing.failure, self.runner.catalog.torch
        named = failure.event.rewrite if failure.event else failure.inside
        suspects = {named.name} if named else {None, *(rewrite.name for rewrite in failing.outcome.fired)}
        near = {entry.id: entry for name in suspects for entry in self.known.neighbours(name, failing.case)}
        for entry in (entry for entry in self.known.entries.values() if entry.id in near):
            alike = entry.identity.pass_name in suspects and (named or entry.identity.kind is failure.kind)
            affordable = failing.route is Route.COMPILE or not entry.needs_compiling
            if alike and affordable and not entry.growth and entry.explains(torch):
                trial = self.known.trial(entry)
                if trial.failing and trial.cause:
                    self._learn(Symptom.of(entry.id, trial.failing, trial.cause))
        return list(self.symptoms)

    def replay(self, entry: Entry) -> str | None:
        """The finding that a corpus entry is, if it still fails. One that is back after its fix is a new cause."""
        trial = self.known.trial(entry)
        if trial.failing is None or trial.cause is None:
            return None
        with self.lock:
            opening = self._opening[entry.id]
        with opening:
            if entry.id not in self.findings:
                failing, cause, catalog = trial.failing, trial.cause, self.runner.catalog
                evidence = Evidence(failing.failure, event=cause.event)
                if explained := entry.explains(catalog.torch):
                    evidence.confirmed = (self.policy.confirms and entry.is_confirmed(catalog.torch)) or None
                else:
                    confirmation.confirm(self.runner, failing, evidence, self.policy.confirms)
                    if self.known.entry_of(cause.id, entry.identity.pass_name, entry.case):
                        cause = dataclasses.replace(cause, id=cause_id(cause.id, entry.id))
                status = Novelty.KNOWN if explained else Novelty.NEW
                self._add(self._filer.file(entry.identity, failing, cause, evidence, status, True, entry.id))
        return entry.id

    def count(self, name: str, case: Case) -> Finding:
        if name not in self.findings:
            self.replay(self.known.entries[name])
        with self.lock:
            finding = self.findings[name]
            for seen in (case, replace(case, device=finding.device)):
                finding = finding.sighted(self.runner.catalog, seen)
            self.findings[name] = replace(finding, count=finding.count + 1)
            return self.findings[name]

    def _cheapest(self, failing: Failing) -> Failing:
        failing = lighter if self.is_wanted(lighter := lightened(self.runner, failing)) else failing
        if self.policy.prefers_cpu and (device := real_device(failing.case.device)) != failing.case.device:
            case = replace(failing.case, device=device)
            there = Failing(case, failing.probe(self.runner, case), failing.route)
            if failing.failure.shows_like(there.outcome.failure) and self.is_wanted(there):
                failing = there
        return by_cheapest_route(self.runner, failing)

    def _shrunk(self, failing: Failing, effort: Effort, passes: tuple[reducer.Pass, ...]) -> tuple[Failing, bool]:
        """A failure that had no event is attributed again, since a smaller case may have one."""
        least, minimal = shrink(self.runner, failing, effort, passes, self.is_wanted)
        with contextlib.suppress(Stopped):
            if least.culprit and least.only is not None and least.case != failing.case:
                again = Failing(least.case, least.probe(self.runner, only=None), least.route)
                event = again.outcome.failure and again.outcome.failure.event
                if event and event.rewrite.name == least.culprit.name:
                    return dataclasses.replace(again, culprit=event.rewrite), minimal
        return least, minimal

    def _entry_of(self, least: Failing, cause: Cause) -> Entry | None:
        try:
            return self.known.entry_of(cause.id, least.culprit.name if least.culprit else None, least.case)
        except Stopped:
            return next((entry for entry in self.known.entries.values() if entry.cause == cause.id), None)

    def _is_found(self, least: Failing, cause: Cause) -> str | None:
        """The finding that this case would only repeat."""
        identity = identify(least)
        with self.lock:
            same = [f for f in self.findings.values() if f.cause in (cause.id, identity.id) and not f.is_undecided]
        for finding in same:
            if finding.has_identity(identity):
                return finding.id
        entry = self._entry_of(least, cause) if self.policy.merges else None
        return entry.id if entry and self.known.trial(entry).cause else None

    def _open(self, first: Failing, least: Failing, cause: Cause, minimal: bool, may_reconsider: bool) -> str | Failing:
        """The id of a new finding or, if a fuller route clears its culprit, the failure as seen there."""
        spares_values = needs_values(first.case) and not needs_values(least.case)
        keeps_first = not (self.policy.shrinks or spares_values) and first.failure.kind is least.failure.kind
        shown = confirmation.as_reported(first if keeps_first else least)
        evidence = Evidence(shown.failure, event=cause.event)
        other = confirmation.confirm(self.runner, shown, evidence, self.policy.confirms)
        if other and may_reconsider:
            return other
        if evidence.confirmed is False and not keeps_first and first.case != least.case:
            original = confirmation.as_reported(first)
            if whole := confirmation.by_original(self.runner, original, cause):
                shown, evidence, keeps_first = original, whole, True
        used = confirmation.with_results_used(self.runner, shown) if evidence.confirmed is False else None
        if used and (whole := confirmation.by_original(self.runner, used, cause)):
            shown, evidence = used, whole
        confirmation.add_context(self.runner, shown, evidence)
        status = Novelty.KNOWN if self._entry_of(least, cause) else Novelty.NEW
        is_minimal = minimal and self.policy.shrinks and not keeps_first
        with self.lock:
            naming = self._opening[identify(least).id]
        with naming:
            identity = self._free(identify(least), cause)
            return self._add(self._filer.file(identity, shown, cause, evidence, status, is_minimal))

    def _free(self, identity: Identity, cause: Cause) -> Identity:
        """Two causes can show alike, and an entry whose case is cured cannot stand for another that is not."""
        variants = (replace(identity, variant=f"{cause.id} {number}") for number in itertools.count())
        for candidate in itertools.chain([identity], variants):
            finding, entry = self.findings.get(candidate.id), self.known.entries.get(candidate.id)
            taken = finding is not None and finding.cause != cause.id
            with contextlib.suppress(Stopped):
                if entry and self.known.trial(entry).result is not Result.CANNOT_TELL:
                    taken = taken or self.known.shown_by(entry) != cause.id
            if not taken:
                return candidate
        raise AssertionError("the variants do not end")

    def _flaky(self, failing: Failing) -> str:
        targets = self.runner.catalog.targets
        fired = {r.name for r in failing.outcome.fired if r.name in targets and targets[r.name].counts}
        identity = Identity(failing.failure.kind, fired.pop() if len(fired) == 1 else None, signature=Novelty.FLAKY)
        if identity.id not in self.findings:
            cause, evidence = Cause(identity.id, None, ""), Evidence(failing.failure)
            self._add(self._filer.file(identity, failing, cause, evidence, Novelty.FLAKY, minimal=False))
        return identity.id

    def _add(self, finding: Finding) -> str:
        with self.lock:
            earlier = self.findings.get(finding.id)
            self.findings[finding.id] = replace(finding, count=earlier.count if earlier else 0)
        self.on_finding(finding)
        return finding.id

    def _learn(self, symptom: Symptom) -> None:
        with self.lock:
            if symptom not in self.symptoms:
                self.symptoms.append(symptom)
