"""The two rules on which all of triage rests: what is the same fault, and what is due to a pass."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from fuzzer.model.case import Case
from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import Failure, Origin, Outcome
from fuzzer.model.passes import KERNEL_PASSES
from fuzzer.model.routes import Route, least_route
from fuzzer.runner.runner import Runner
from oracles import Kind, Status

# The share of the usual time limit for a case that is already known to get stuck inside a pass.
STUCK_PATIENCE = 0.15

Fault = tuple[str, ...]


def fault_of(failure: Failure | None) -> Fault | None:
    """Two failures are the same fault if this is equal. It holds nothing that changes as a case shrinks.

    With an event, that is the function that went wrong and how, whatever the program's outputs make of it.
    """
    if failure is None:
        return None
    if (event := failure.event) and event.lapse:
        return event.rewrite.name, event.lapse.name
    if event:
        return *event.rewrite, event.function, event.aspect or "", event.raised
    raised = failure.raised_in
    return (
        failure.kind,
        failure.signature,
        *(failure.inside or ()),
        *((raised.function, raised.raised) if raised else ()),
    )


@dataclass(frozen=True)
class Failing:
    """A case, and the route and switches with which it fails. Once attributed, `culprit` is the pass at fault."""

    case: Case
    outcome: Outcome
    route: Route
    only: frozenset[Rewrite] | None = None
    culprit: Rewrite | None = None

    @property
    def failure(self) -> Failure:
        assert self.outcome.failure
        return self.outcome.failure

    @property
    def graph_pass(self) -> Rewrite | None:
        """The culprit, if it rewrites graphs. Any fault of generated code may need a fusion of kernels to show."""
        return None if self.culprit is None or self.culprit.name in KERNEL_PASSES else self.culprit

    def probe(self, runner: Runner, case: Case | None = None, route: Route | None = None, **options: Any) -> Outcome:
        """The same experiment, but for what is given."""
        case, stuck = case or self.case, self.failure.kind is Kind.TIMEOUT and self.failure.inside
        usual: dict[str, Any] = {"only": self.only, "patience": STUCK_PATIENCE if stuck else 1.0}
        return runner.probe(case, max(self.route if route is None else route, least_route(case)), **usual | options)

    def retried(self, runner: Runner, case: Case) -> "Failing | None":
        """`case`, if it has the same fault."""
        valid_only = self.failure.kind is not Kind.ACCEPTS_INVALID and self.culprit is not None
        outcome = self.probe(runner, case, valid_only=valid_only, validates=self.failure.event is not None)
        ran = self.culprit is None or outcome.lost or self.culprit.name in {r.name for r in outcome.fired}
        same = ran and fault_of(outcome.failure) == fault_of(self.failure)
        return Failing(case, outcome, self.route, self.only, self.culprit) if same else None


def is_due_to(runner: Runner, failing: Failing, passes: Set[str], control: Outcome | None = None) -> bool | None:
    """Whether these passes are needed for a failure. None if the `control`, which is run if need be, does not tell."""
    failure, fired = failing.failure, {rewrite.name for rewrite in failing.outcome.fired}
    if failure.inside and failure.inside.name in passes:
        return True
    if failure.origin is Origin.EAGER or (fired.isdisjoint(passes) and not failing.outcome.lost):
        return False
    control = control or without(runner, failing, passes)
    if control.status is Status.INCONCLUSIVE:
        return None
    if control.failure is None or not failure.shows_like(control.failure):
        return True
    # Another faulty pass may have taken over the nodes that these left.
    return bool(failure.event and failure.event.rewrite.name in passes and control.failure.event)


def without(runner: Runner, failing: Failing, passes: Set[str]) -> Outcome:
    return failing.probe(runner, without=frozenset(map(Rewrite, passes)))


def lies_elsewhere(runner: Runner, failing: Failing, under_test: Set[str]) -> bool:
    """Custom passes may trust their graph, so they are not at fault if tracing let an invalid call through."""
    trusting = failing.failure.kind is Kind.ACCEPTS_INVALID and under_test <= set(failing.case.extra_passes)
    return trusting or is_due_to(runner, failing, under_test) is False
