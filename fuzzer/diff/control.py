"""The other side of a change, as the control of an experiment on one side."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fuzzer.diff import expectations
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError, Stopped
from fuzzer.model.evidence import Evidence
from fuzzer.model.outcomes import Failure, Outcome
from fuzzer.model.requests import Tracing
from fuzzer.model.routes import Route, least_route
from fuzzer.runner.runner import Runner
from fuzzer.triage.causes import Cause
from fuzzer.triage.confirmation import result_of
from fuzzer.triage.faults import Failing, apparent_fault
from oracles import Kind, Status

CUT_SHORT = "the run ended before both sides had been compared"
# A failure is not news where one that stands before it hid it. Only right numbers are better than a crash.
_HIDING = (
    (Kind.SHAPE, Kind.DTYPE, Kind.VALUES, Kind.MUTATION, Kind.GRADIENT, Kind.ALIAS, Kind.STRIDE),
    (Kind.CRASH, Kind.ALIAS, Kind.STRIDE),
)


def fails_alike(failure: Failure, other: Outcome) -> bool:
    """A change may rename a function or move a line, so the same kind of failure on the same case is enough."""
    theirs = other.failure
    return theirs is not None and (theirs.kind is failure.kind or apparent_fault(theirs) == apparent_fault(failure))


def hides_others(failure: Failure) -> bool:
    """Aliasing and strides are judged last, so a case that fails for those has right shapes, dtypes and numbers."""
    return failure.kind not in (Kind.ALIAS, Kind.STRIDE)


def is_spared(failure: Failure, other: Outcome) -> bool:
    """Whether the other side was seen not to have this failure. It was not if its judging ended earlier."""
    if other.status is Status.INVALID:
        return failure.kind is Kind.ACCEPTS_INVALID
    hiding = {kind for order in _HIDING if failure.kind in order for kind in order[: order.index(failure.kind)]}
    if other.failure and other.failure.kind in hiding:
        return False
    return other.status is not Status.INCONCLUSIVE and not fails_alike(failure, other)


def probed(runner: Runner, case: Case, route: Route, **options: Any) -> Outcome:
    try:
        return runner.probe(case, route, False, **options)
    except InputError as error:  # this torch lacks an operator of the case
        return Outcome(Status.INCONCLUSIVE, detail=str(error))


class Comparison(Struct):
    """What the other side made of a finding's case.

    It is `spared` if it does not fail alike. `jumps` are those that the case takes in the changed code of each side.
    """

    spared: bool = True
    jumps: tuple[frozenset[str], frozenset[str]] = (frozenset(), frozenset())


@dataclass
class OtherSide:
    """A Control. `label` names it in reports, and `trials` go by the ids of findings.

    With `wants_spared`, shrinking keeps to cases that the other side does not fail alike.
    """

    own: Runner
    other: Runner
    label: str
    tracing: tuple[Tracing, Tracing]
    trials: dict[str, Comparison] = field(default_factory=dict)
    wants_spared: bool = True

    def wants(self, failing: Failing) -> bool:
        return not self.wants_spared or is_spared(failing.failure, self._outcome(failing, failing.case))

    def examine(self, name: str, failing: Failing, cause: Cause, evidence: Evidence) -> None:
        """As far as it gets before the workers are stopped. A comparison that is cut short is an obstacle."""
        trial, obstacle = Comparison(spared=self.wants_spared), evidence.obstacle
        self.trials[name], evidence.obstacle = trial, obstacle or CUT_SHORT * self.wants_spared
        with contextlib.suppress(Stopped):
            outcome = self._outcome(failing, failing.case, self.tracing[1])
            trial.spared = not fails_alike(failing.failure, outcome)
            evidence.ablation[f"passes {self.label}"] = result_of(outcome)
            if trial.spared and evidence.confirmed and "inductor" in evidence.ablation:
                trial.spared = self._compiles_otherwise(failing.case, evidence)
            evidence.obstacle = obstacle
            own = failing.probe(self.own, tracing=self.tracing[0], validates=False)
            trial.jumps = own.branches, outcome.branches
            good = self.other if trial.spared and outcome.failure is None else None
            evidence.expected = expectations.for_test(self.own, good, failing, evidence)

    def _outcome(self, failing: Failing, case: Case, tracing: Tracing | None = None) -> Outcome:
        only = None if failing.culprit else failing.only  # the other side may have other names for the passes
        return probed(self.other, case, max(failing.route, least_route(case)), only=only, tracing=tracing)

    def _compiles_otherwise(self, case: Case, evidence: Evidence) -> bool:
        device = self.other.catalog.confirming_device(case.device) or case.device
        outcome = probed(self.other, replace(case, device=device), Route.COMPILE, validates=False)
        evidence.ablation[f"inductor {self.label}"] = result_of(outcome)
        return not fails_alike(evidence.failure, outcome)
