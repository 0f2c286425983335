"""A fault's identity. Shrinking, duplicates, the corpus, growth findings and reviews all go by this one value."""

import hashlib
import re
from collections.abc import Iterable

from msgspec import Struct

from fuzzer.model import operators, traits
from fuzzer.model.case import Case, Node
from fuzzer.model.decisions import site_of
from fuzzer.model.events import Aspect, Event, Rewrite
from fuzzer.model.outcomes import DIED, Failure, Origin, Outcome
from fuzzer.model.passes import KERNEL_PASSES
from oracles import Kind

NO_PASS = "no_pass"
# Facts with these prefixes say where a failure was. All others are traits, which an edit takes out of a case.
PASS, FUNCTION, OPERATOR, DECISION = "pass ", "function ", "operator ", "decision "
# What any rewrite of a spelled-out operator touches, whichever fault it has.
_PLUMBING = frozenset({
    "aten.view", "aten.reshape", "aten.permute", "aten.t", "aten.expand", "aten._unsafe_view", "aten.clone",
    "aten.unsqueeze", "aten.squeeze", "prims.convert_element_type", "getitem",
})  # fmt: skip


class Fault(Struct, frozen=True, omit_defaults=True):
    """`site` owns the guard that failed, and `wrong` is what went wrong there. Both are names, never lines.

    A failure's `facts` are all that is unusual about it. Those of a finding or an entry are the ones that it needs.
    """

    site: str
    wrong: str
    facts: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        digest = hashlib.sha256("\n".join((self.site, self.wrong, *self.facts)).encode()).hexdigest()[:8]
        return f"{re.sub(r'[^A-Za-z0-9_]', '_', self.site)[-60:]}-{digest}"

    @property
    def bare(self) -> "Fault":
        """Without its facts, which change as a case shrinks."""
        return Fault(self.site, self.wrong)

    @property
    def traits(self) -> tuple[str, ...]:
        return tuple(fact for fact in self.facts if not fact.startswith((PASS, FUNCTION, OPERATOR, DECISION)))

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(fact.removeprefix(OPERATOR) for fact in self.facts if fact.startswith(OPERATOR))

    def needing(self, facts: Iterable[str]) -> "Fault":
        return Fault(self.site, self.wrong, tuple(sorted(set(facts))))

    def covers(self, seen: "Fault") -> bool:
        """Whether a failure has this site, this kind of mistake, and all the facts that this fault needs.

        Until it is located, a failure below the passes may be at any decision that was made for it.
        """
        is_here = self.site == seen.site or DECISION + self.site in seen.facts
        return is_here and self.wrong == seen.wrong and set(self.facts) <= set(seen.facts)


def is_graph_pass(culprit: Rewrite | None) -> bool:
    """A fusion of kernels is not. Any fault of generated code may need one to show."""
    return culprit is not None and culprit.name not in KERNEL_PASSES


def event_of(failure: Failure, culprit: Rewrite | None) -> Event | None:
    """The culprit's wrong rewrite or, with no graph pass at fault, the line of torch's that raised."""
    if culprit is None or not is_graph_pass(culprit):
        return failure.raised_in
    return failure.event if failure.event and failure.event.rewrite.name == culprit.name else None


def bare_fault(failure: Failure, culprit: Rewrite | None) -> Fault:
    """The site and the mistake, if `culprit` is the pass at fault."""
    if failure.kind is Kind.RECURSION and failure.signature:
        return Fault(failure.signature, failure.kind)
    if event := event_of(failure, culprit):
        return Fault(event.site, event.wrong)
    site = Origin.EAGER if failure.origin is Origin.EAGER else culprit.name if culprit else NO_PASS
    if failure.signature == DIED or failure.graph_check:
        return Fault(site, failure.signature)
    return Fault(site, failure.kind if failure.kind is Kind.TIMEOUT else Aspect.of(failure.kind))


def fault_of(case: Case, outcome: Outcome, culprit: Rewrite | None) -> Fault:
    """With all the facts of a failure."""
    assert outcome.failure
    failure, event = outcome.failure, event_of(outcome.failure, culprit)
    facts = [trait for trait in traits.ALL if traits.has(case, trait)]
    if failure.non_finite:  # the program computes what an input could have held
        facts.append(traits.NON_FINITE)
    if event and event.mixes_dtypes and event.aspect is Aspect.DTYPE:
        facts.append(traits.MIXED)
    if culprit and is_graph_pass(culprit):
        facts += [PASS + culprit.name, *(OPERATOR + name for name in touched(outcome, culprit.name))]
        if event and event.function:
            facts.append(FUNCTION + event.function)
    else:
        facts += (OPERATOR + name for node in case.nodes for name in names_of(node))
        facts += (DECISION + site_of(decision) for decision in outcome.decisions)
    return bare_fault(failure, culprit).needing(facts)


def touched(outcome: Outcome, name: str) -> tuple[str, ...]:
    """The operators that a custom pass replaced. They stand in for the pattern name that torch's passes have."""
    return tuple(sorted(outcome.touched.get(name, frozenset()) - _PLUMBING))


def names_of(node: Node) -> set[str]:
    """Those under which a fault may need it."""
    return {operator_of(node), *filter(None, [operators.access_of(node)])}


def operator_of(node: Node) -> str:
    """Its name in any spelling. `min` and `max` each name three operators."""
    name = operators.name_of(node)
    if name not in ("min", "max") or len(node.args) + len(node.kwargs) == 1:
        return name
    return f"{name}imum" if len(list(node.refs())) == 2 else f"{name}.dim"
