"""From a failure that nothing explains to all that its finding needs: attribute, shrink, locate, confirm."""

import contextlib
import time
from dataclasses import dataclass, replace
from typing import Protocol

import msgspec

from fuzzer.model import operators
from fuzzer.model.errors import Stopped
from fuzzer.model.events import Event
from fuzzer.model.evidence import Evidence
from fuzzer.model.findings import Workaround
from fuzzer.model.private import needs_values
from fuzzer.model.vocabulary import real_device
from fuzzer.runner.runner import Runner
from fuzzer.triage import confirmation
from fuzzer.triage.attribution import attribute, by_cheapest_route
from fuzzer.triage.causes import Cause, cause_of, plainest
from fuzzer.triage.faults import Failing
from fuzzer.triage.locating import located
from fuzzer.triage.minimize import reducer
from fuzzer.triage.reduction import Effort, lightened, shrink
from fuzzer.triage.regions import around_divergence

# About how long each takes, as a multiple of the time that attribution took.
LOCATING, CONFIRMING = 6.0, 5.0


@dataclass(frozen=True)
class Policy:
    """How a command treats failures.

    Without `shrinks`, folders hold the original case, unless it was cut down or only a part of it fails on drawn data.
    With `merges`, a failure that a known fault explains counts for that entry or finding, and gets no folder.
    With `prefers_cpu`, a `fake-cuda` failure that the CPU has too is filed there.
    """

    shrinks: bool = True
    confirms: bool = True
    merges: bool = False
    prefers_cpu: bool = False


class Findings(Protocol):
    """What the pipeline asks of the run that it works for."""

    def is_wanted(self, failing: Failing) -> bool:
        """Whether a changed case still fails in the way that the run looks for."""

    def repeated_by(self, least: Failing, plain: Failing) -> str | None:
        """The finding that a shrunk failure would only repeat. `plain` is `least` without needless traits."""


@dataclass(frozen=True)
class Diagnosis:
    """`least` is the shrunk failure, `plain` the same without needless traits, and `shown` the one to report.

    `workarounds` are the narrowest first. None has yet been tried as a user would write it.
    """

    least: Failing
    plain: Failing
    shown: Failing
    cause: Cause
    evidence: Evidence
    minimal: bool
    workarounds: tuple[Workaround, ...] = ()
    in_program: str = ""


@dataclass(frozen=True)
class Pipeline:
    runner: Runner
    policy: Policy
    findings: Findings

    def run(self, failing: Failing, effort: Effort, may_reconsider: bool = True) -> Diagnosis | str | None:
        """A string is the id of the finding that it repeats. None if the failure does not come again."""
        runner, given = self.runner, failing.case
        if failing.places:  # a user's program is cut with its own values, which a generated case must not get
            part = around_divergence(runner, failing)
            failing = part if part is failing or self.findings.is_wanted(part) else failing
        began = time.monotonic()
        least = first = attribute(runner, self._cheapest(failing))
        if first is None or least is None:
            return None
        # A verdict takes confirmation, so shrinking and locating leave time for that.
        pace = (now := time.monotonic()) - began
        deadline = min(now + effort.seconds, effort.until - CONFIRMING * pace)
        for passes in (reducer.ESSENTIAL, reducer.ALL) if self.policy.shrinks else (reducer.ESSENTIAL,):
            least, minimal = self._shrunk(least, replace(effort, seconds=deadline - time.monotonic()), passes)
            plain = plainest(runner, least)
            if name := self.findings.repeated_by(least, plain):
                return name
        has_time = plain.graph_pass or time.monotonic() < effort.until - (LOCATING + CONFIRMING) * pace
        place, workarounds = located(runner, plain) if has_time else (None, ())
        cause = cause_of(runner, plain, place)
        is_part = failing.case != given or (needs_values(first.case) and not needs_values(least.case))
        keeps_first = not (self.policy.shrinks or is_part) and first.failure.kind is least.failure.kind
        shown = confirmation.as_reported(first if keeps_first else least)
        evidence = Evidence(shown.failure, event=cause.event)
        other = confirmation.confirm(runner, shown, evidence, self.policy.confirms)
        if other and may_reconsider:  # a fuller route has cleared the culprit
            return self.run(replace(other, change=failing.change, places=shown.places), effort, may_reconsider=False)
        if evidence.confirmed is False and not keeps_first and first.case != least.case:
            original = confirmation.as_reported(first)
            if whole := confirmation.by_original(runner, original, cause):
                shown, evidence, keeps_first = original, whole, True
        used = confirmation.with_results_used(runner, shown) if evidence.confirmed is False else None
        if used and (whole := confirmation.by_original(runner, used, cause)):
            shown, evidence = used, whole
        confirmation.add_context(runner, shown, evidence)
        minimal = minimal and self.policy.shrinks and not keeps_first
        in_program = _in_program(first, first.failure.event) or _in_program(plain, place, or_any=True)
        return Diagnosis(least, plain, shown, cause, evidence, minimal, workarounds, in_program)

    def _cheapest(self, failing: Failing) -> Failing:
        lighter = lightened(self.runner, failing)
        failing = lighter if lighter is failing or self.findings.is_wanted(lighter) else failing
        if self.policy.prefers_cpu and (device := real_device(failing.case.device)) != failing.case.device:
            there = failing.elsewhere(self.runner, msgspec.structs.replace(failing.case, device=device), failing.route)
            failing = there if there and self.findings.is_wanted(there) else failing
        cheaper = by_cheapest_route(self.runner, failing)
        return cheaper if cheaper is failing or self.findings.is_wanted(cheaper) else failing

    def _shrunk(self, failing: Failing, effort: Effort, passes: tuple[reducer.Pass, ...]) -> tuple[Failing, bool]:
        """A failure that had no event is validated again, since a smaller case may have one."""
        least, minimal = shrink(self.runner, failing, effort, passes, self.findings.is_wanted)
        with contextlib.suppress(Stopped):
            if least.culprit and least.only is not None and least.case != failing.case:
                outcome = least.probe(self.runner, only=None)
                event = outcome.failure and outcome.failure.event
                if event and event.rewrite.name == least.culprit.name:
                    return replace(least, outcome=outcome, only=None, culprit=event.rewrite), minimal
        return least, minimal


def _in_program(failing: Failing, event: Event | None, or_any: bool = False) -> str:
    """Where the last node that the event took stands, `or_any` that the fault needs. A view only counts alone."""
    telling = [node for node in failing.case.nodes if node.name in failing.places and not operators.is_stand_in(node)]
    taken = [node for node in telling if event and node.name in event.region] or (telling if or_any else [])
    computing = [node for node in taken if not operators.is_view(node)] or taken
    return failing.places[computing[-1].name] if computing else ""
