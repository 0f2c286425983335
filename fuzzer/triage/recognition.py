"""Recognises another failure of a cause that is already found, with a probe or two instead of a minimization."""

from collections.abc import Iterable
from dataclasses import replace

from msgspec import Struct

from fuzzer.model import operators, traits
from fuzzer.model.events import Aspect, Rewrite
from fuzzer.model.findings import Identity
from fuzzer.model.passes import KERNEL_PASSES
from fuzzer.runner.runner import Runner
from fuzzer.triage.causes import Cause, telling_traits
from fuzzer.triage.faults import Failing, Fault, fault_of, is_due_to
from fuzzer.triage.reduction import identify, isolated, touched

MAX_PROBES = 4


class Symptom(Struct, frozen=True):
    """One way in which the cause of `finding` shows. The traits and operators of `identity` are those that it needs."""

    finding: str
    identity: Identity
    fault: Fault = ()
    is_vague: bool = False

    @classmethod
    def of(cls, finding: str, failing: Failing, cause: Cause) -> "Symptom":
        own = identify(failing)
        needed = cause.operators or (own.operators if cause.is_vague else ())
        identity = Identity(own.kind, own.pass_name, own.pattern, own.signature, cause.needs, needed)
        return cls(finding, identity, fault_of(failing.failure) or (), cause.is_vague)

    @property
    def deserves_recheck(self) -> bool:
        """Whether minimizing a failure that it explains could end at another cause."""
        return self.is_vague and not (self.identity.pass_name and Aspect.STRIDE in self.fault)


def recognise(runner: Runner, failing: Failing, symptoms: Iterable[Symptom]) -> tuple[Symptom | None, Failing | None]:
    """The symptom that explains the failure, if one does, and what is left to explain.

    A known cause explains it only if it goes away with that cause's trait. If the case still fails without the trait,
    that case is what is left, so that a known cause never hides another.
    """
    fault = fault_of(failing.failure)
    candidates = [symptom for symptom in symptoms if symptom.fault == fault]
    candidates.sort(key=lambda symptom: (symptom.identity.pass_name is None, -len(symptom.identity.traits)))
    symptom, rest = _first_explaining(runner, failing, [s for s in candidates if not s.is_vague])
    if symptom or rest is None or not candidates:
        return symptom, rest
    alone = isolated(runner, rest)
    return _first_explaining(runner, alone, [s for s in candidates if s.is_vague or alone is not rest])


def _first_explaining(
    runner: Runner, failing: Failing, candidates: list[Symptom]
) -> tuple[Symptom | None, Failing | None]:
    probes, fault, cleared = 0, fault_of(failing.failure), set[str | None]()
    for symptom in candidates:
        if symptom.identity.pass_name in cleared or not _has_all_that_it_needs(failing, symptom.identity):
            continue
        if (probes := probes + 1) > MAX_PROBES:
            break
        if not _has_its_culprit(runner, failing, symptom.identity):
            cleared.add(symptom.identity.pass_name)
            continue
        if symptom.identity.traits and symptom.identity.pass_name:
            case = traits.without(failing.case, symptom.identity.traits[0])
            outcome = failing.probe(runner, case, valid_only=True)
            rest = replace(failing, case=case, outcome=outcome) if outcome.failure else None
            if rest is None or fault_of(rest.failure) != fault:
                return symptom, rest
            failing = rest
        elif not (symptom.is_vague and symptom.identity.pass_name) or _needs_no_trait(runner, failing):
            return symptom, None
    return None, failing


def _has_all_that_it_needs(failing: Failing, identity: Identity) -> bool:
    name, outcome = identity.pass_name, failing.outcome
    if name and not (outcome.lost or failing.failure.inside) and all(fired.name != name for fired in outcome.fired):
        return False
    present = (
        touched(failing, name) if name and name not in KERNEL_PASSES else map(operators.name_of, failing.case.nodes)
    )
    return set(identity.operators) <= set(present) and all(traits.has(failing.case, t) for t in identity.traits)


def _has_its_culprit(runner: Runner, failing: Failing, identity: Identity) -> bool:
    """An event, or a pass that raises, is a part of the fault. Any other failure has to be asked."""
    failure, name = failing.failure, identity.pass_name
    if name is None:
        return failure.shows_like(failing.probe(runner, only=frozenset[Rewrite](), validates=False).failure)
    named = failure.event.rewrite if failure.event else failure.inside
    return (named is not None and named.name == name) or bool(is_due_to(runner, failing, {name}))


def _needs_no_trait(runner: Runner, failing: Failing) -> bool:
    """A fault that needs one is not the vague one, which needs none."""
    plain = failing.case
    for trait in telling_traits(failing):
        plain = traits.without(plain, trait)
    return plain == failing.case or failing.retried(runner, plain) is not None
