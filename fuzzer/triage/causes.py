"""Finds the facts that a shrunk failure needs, and says in a sentence what went wrong."""

import contextlib
from dataclasses import dataclass

from msgspec.structs import replace

from fuzzer.model import operators, traits
from fuzzer.model.case import Case
from fuzzer.model.decisions import DECOMPOSITION, LOWERING, RECOMPUTATION, SCHEDULING, decision_at, site_of
from fuzzer.model.errors import Stopped
from fuzzer.model.events import Aspect, Event, Rewrite, Source
from fuzzer.model.faults import FUNCTION, OPERATOR, Fault, event_of, operator_of
from fuzzer.model.joins import JOIN_EDITS
from fuzzer.model.outcomes import DIED
from fuzzer.model.routes import Route
from fuzzer.model.traits import IN_PLACE, MIXED, NON_FINITE, OFFSET, STRIDED
from fuzzer.runner.runner import Runner
from fuzzer.triage import reduction
from fuzzer.triage.faults import Failing
from oracles import Kind

# What a guard can check. Other traits, such as half precision, often only decide whether a rewrite fires.
_GUARDABLE = {*traits.NODE_EDITS, MIXED, NON_FINITE, OFFSET}
# After autograd these are only ways to get a certain graph.
_TRACED_AWAY = {"training", "autocast"}
_LOUD = (Aspect.SHAPE, Aspect.DTYPE, Aspect.INVALID)
# The mistakes that a case's facts tell apart. For a crash or a hang, the site says more than the case.
_WRONG_RESULTS: dict[str, str] = {
    Aspect.INVALID: "leaves a graph that cannot run",
    Aspect.SHAPE: "gives a wrong shape",
    Aspect.DTYPE: "gives a wrong dtype",
    Aspect.VALUES: "gives wrong values",
    Aspect.GRADIENT: "gives wrong gradients",
    Aspect.STRIDE: "gives wrong strides",
    Aspect.ALIAS: "returns a view where eager returns a new tensor",
    Aspect.ACCEPTS: "runs a call that eager refuses",
    Aspect.OUT_OF_BOUNDS: "reaches outside a tensor",
    Aspect.UNWRITTEN: "gives memory that nothing wrote",
    Aspect.RACE: "depends on the order of a kernel's blocks",
    Aspect.BLOCK_SIZE: "depends on a kernel's block size",
}
_ENDINGS: dict[str, str] = {Kind.RECURSION: "overflows the stack", Kind.TIMEOUT: "hangs", DIED: "kills its process"}
_WORDS = {
    "alpha": "an `alpha`", "beta": "a `beta`", "rounding_mode": "a `rounding_mode`", "axis": "`axis=` for `dim=`",
    IN_PLACE: "an update in place", STRIDED: "an input that is not contiguous", "later call": "a second call",
    "number argument": "a Python number as an argument",
    "empty tensor": "an empty tensor", OFFSET: "a storage offset",
}  # fmt: skip


@dataclass(frozen=True)
class Cause:
    """`id` is that of the fault, unless a corpus entry gives the fault another."""

    id: str
    fault: Fault
    event: Event | None = None
    forgot: str = ""

    @property
    def source(self) -> Source | None:
        return self.event.source if self.event else None


def plainest(runner: Runner, failing: Failing) -> Failing:
    """Without each trait that the fault can do without. Shrinking leaves joins as they are."""
    with contextlib.suppress(Stopped):
        failing = reduction.isolated(runner, failing)
        for trait in traits.conditions_of(failing.case) if failing.route < Route.COMPILE else ():
            if failing.fault.wrong in _WRONG_RESULTS and traits.has(failing.case, trait):
                failing = failing.retried(runner, traits.without(failing.case, trait)) or failing
    return failing


def cause_of(runner: Runner, failing: Failing, place: Event | None = None) -> Cause:
    """`failing` is attributed, and as plain as it can be. `place` is where it was located below the graph passes."""
    event, fault = event_of(failing.failure, failing.culprit), failing.fault.needing(_needed(failing, place))
    if place and not event and decision_at(site_of(place.rewrite)):
        fault = replace(fault, site=site_of(place.rewrite))
    if not (event or place):
        event = _watched(runner, failing)
    return Cause(fault.id, fault, place or event, _sentence(failing, fault, event))


def _needed(failing: Failing, place: Event | None) -> set[str]:
    """What a guard could check tells two mistakes apart. Without that, only the function and the operators do."""
    fault, event = failing.fault, event_of(failing.failure, failing.culprit)
    if failing.graph_pass:
        where = set(fault.facts).difference(fault.traits)
    else:
        where = {OPERATOR + name for name in _operators_at_fault(failing.case, place)}
    if fault.wrong not in _WRONG_RESULTS:
        return set() if event or failing.graph_pass else where
    found = traits.telling(fault.traits)
    if fault.wrong in (Aspect.ALIAS, Aspect.STRIDE):  # other traits only decide whether anything notices
        found &= {STRIDED} if fault.wrong == Aspect.STRIDE else set()
    joins = [trait for trait in JOIN_EDITS if trait in found]  # the second may only be how the first is reached
    guardable = found if fault.wrong == Aspect.STRIDE else found & _GUARDABLE | set(joins[:1])
    if guardable:
        return guardable if failing.graph_pass else guardable | where
    if event and event.pattern and (fault.wrong == Aspect.STRIDE or (event.has_common_guard and fault.wrong in _LOUD)):
        where.discard(FUNCTION + event.function)  # the guard should refuse it, whichever helper builds the result
    if fault.wrong == Aspect.GRADIENT or (event and not event.pre_grad):
        found -= _TRACED_AWAY
    return found | where


def _operators_at_fault(case: Case, place: Event | None) -> list[str]:
    """With no pass at fault. Before an update, what comes earlier only supplies a tensor that is no input.

    Views are telling only if there is nothing else. Then they are what the update is carried back through.
    The scheduler goes by where calls read and write, whatever they compute.
    """
    accesses = {access for node in case.nodes if (access := operators.access_of(node))}
    if place and place.rewrite.name == SCHEDULING and len(accesses) > 1:
        return sorted(accesses)
    telling = reduction.telling_operators(case)
    nodes = [node for node in case.nodes if operators.name_of(node) in telling]
    if traits.has(case, IN_PLACE):
        nodes = [*filter(operators.is_view, nodes), *nodes[-1:]]
    return list(map(operator_of, nodes))


def _watched(runner: Runner, failing: Failing) -> Event | None:
    """The culprit's first change, or where it is defined if it kills its worker."""
    culprit = failing.culprit
    if culprit is None:
        return None
    with contextlib.suppress(Stopped):
        is_visible = failing.graph_pass and not failing.outcome.lost
        if is_visible and (seen := failing.probe(runner, watch=culprit, validates=False).watched):
            return seen
    target = runner.catalog.targets.get(culprit.name)
    return Event(Rewrite(culprit.name), target.source if target else None)


def _sentence(failing: Failing, fault: Fault, event: Event | None) -> str:
    if event and event.overlooked:
        keys = "{" + ", ".join(map(repr, event.overlooked)) + "}"
        guard = f"not any(node.kwargs.keys() & {keys} for node in match.nodes)"
        return f"torch's matcher {event.lapse}. Your pattern is safe if its `extra_check` asks for `{guard}`."
    if event and event.lapse:
        return f"`{event.rewrite.name}` {event.lapse}."
    if event and event.raised and fault.wrong not in _ENDINGS:
        return f"No guard keeps `{event.function or fault.site}` from {event.raised}."
    if failing.graph_pass or failing.failure.kind is Kind.RECURSION:
        subject = f"`{event.function if event and event.function and fault.wrong not in _ENDINGS else fault.site}`"
    elif (decision := decision_at(fault.site)) and decision.name in (DECOMPOSITION, RECOMPUTATION, LOWERING):
        subject = f"The {decision.name} of `{decision.pattern}`"
    else:
        setting = f"`{failing.culprit.name}`" if failing.culprit else "every pass off"
        lead = f"Once `{decision.pattern}` allows it" if decision else f"With {setting}"
        subject = f"{lead}, {' with '.join(f'`{name}`' for name in fault.operators) or 'the program'}"
    mistake = (_WRONG_RESULTS | _ENDINGS).get(fault.wrong, f"leaves a graph that fails the check of its {fault.wrong}")
    needs = " together with ".join(_WORDS.get(trait, trait) for trait in fault.traits)
    return f"{subject} {mistake}: it does not allow for {needs}." if needs else f"{subject} {mistake}."
