"""The one rule for whether a failure is a fault that the corpus or the run already has: a look-up and a probe."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from fuzzer.model import edits, traits
from fuzzer.model.case import Case
from fuzzer.model.decisions import decision_at, site_of
from fuzzer.model.entries import Entry
from fuzzer.model.events import Aspect, Rewrite
from fuzzer.model.faults import Fault, bare_fault, event_of, is_graph_pass, names_of
from fuzzer.model.findings import Effect
from fuzzer.model.outcomes import Outcome
from fuzzer.model.requests import DigestSite
from fuzzer.runner.runner import Runner
from fuzzer.triage.attribution import possible_passes
from fuzzer.triage.causes import cause_of, plainest
from fuzzer.triage.faults import Failing, is_due_to
from oracles import Kind, Status

MAX_CANDIDATES = 4


@dataclass(frozen=True)
class KnownFault:
    """`name` is the id of a corpus `entry`, or else of one of this run's findings, which has that `change`."""

    name: str
    cause: str
    fault: Fault
    entry: Entry | None = None
    change: Effect | None = None


class KnownFaults:
    """`replay` gives the failure of an entry's own case, if that still has the entry's fault."""

    def __init__(self, runner: Runner, entries: Iterable[Entry], replay: Callable[[Entry], Failing | None]) -> None:
        self._runner, self._replay, self._migrating = runner, replay, threading.Lock()
        self._by_site: defaultdict[Fault, list[KnownFault]] = defaultdict(list)
        usable = [entry for entry in entries if not entry.growth and entry.explains(runner.catalog.torch)]
        self._without_faults = [entry for entry in usable if not entry.faults]
        for entry in usable:
            self._add_entry(entry)

    def add(self, known: KnownFault) -> None:
        if known not in self._by_site[known.fault.bare]:
            self._by_site[known.fault.bare].append(known)

    def resembles(self, failing: Failing) -> bool:
        """Whether a known fault may yet turn out to explain an attributed failure."""
        return bool(self._at_sites(failing, failing.culprit) or self._without_faults)

    def explain(self, failing: Failing, findings_too: bool = True) -> tuple[KnownFault | None, Failing | None]:
        """The known fault that this failure is, if any, and what is left to explain.

        A case that still fails without a known fault's facts is what is left, so a known fault hides no other.
        """
        self._migrate(failing)
        tried, cleared = 0, set[Rewrite | None]()
        for known, culprit in self._candidates(failing, findings_too):
            supposed = replace(failing, culprit=culprit)
            if culprit in cleared or not known.fault.covers(supposed.fault):
                continue
            is_current = self._is_current(known, supposed)
            if not (is_current or (known.fault.traits and failing.change is None)):
                continue
            if (tried := tried + 1) > MAX_CANDIDATES:
                break
            if decision := decision_at(known.fault.site):
                if not _needs(self._runner, failing, decision):
                    continue
            elif not self._is_culprit(failing, culprit):
                cleared.add(culprit)
                continue
            case = self._without_facts(supposed, known.fault)
            control = None if case is None else self._control(failing, case)
            rest = replace(failing, case=case, outcome=control) if case and control and control.failure else None
            if rest and supposed.is_repeated_by(rest.outcome):
                failing = rest
            elif is_current or (_is_proof(control, culprit) and known.entry and self._replay(known.entry)):
                return known, rest
        return None, failing

    def _candidates(self, failing: Failing, findings_too: bool) -> list[tuple[KnownFault, Rewrite | None]]:
        """Those with the most traits come first, and each with the pass that would have to be at fault."""
        found = [
            (known, culprit)
            for culprit in _possible_culprits(self._runner, failing)
            for known in self._at_sites(failing, culprit)
            if known.entry or (findings_too and known.change is failing.change)
        ]
        return sorted(found, key=lambda pair: (-len(pair[0].fault.traits), not _is_own_entry(*pair)))

    def _at_sites(self, failing: Failing, culprit: Rewrite | None) -> list[KnownFault]:
        bare = bare_fault(failing.failure, culprit)
        decided = () if is_graph_pass(culprit) else map(site_of, failing.outcome.decisions)
        return [known for site in (bare.site, *decided) for known in self._by_site.get(Fault(site, bare.wrong), ())]

    def _is_current(self, known: KnownFault, failing: Failing) -> bool:
        """Whether the fault was seen on the very source that its site has now, or the base has this failure too."""
        if known.entry is None or failing.change is Effect.UNCHANGED:
            return True
        return site_digest(self._runner, failing) in known.entry.digests

    def _is_culprit(self, failing: Failing, culprit: Rewrite | None) -> bool:
        if failing.is_attributed or (culprit and culprit == failing.failure.suspect):
            return True
        if culprit:
            return bool(is_due_to(self._runner, failing, {culprit.name}))
        if not (failing.outcome.fired or failing.outcome.lost):
            return True
        return failing.failure.shows_like(failing.probe(self._runner, only=frozenset(), validates=False).failure)

    def _without_facts(self, failing: Failing, fault: Fault) -> Case | None:
        """None if there is nothing to take out. With no graph pass at fault, operators can be cut out too."""
        case = failing.case
        for trait in fault.traits:
            case = traits.without(case, trait) if traits.has(case, trait) else case
        if case == failing.case and fault.operators and not failing.graph_pass:
            named = {node.name for node in case.nodes if names_of(node).intersection(fault.operators)}
            rest = edits.cut(case, self._runner.describe(case, or_as_traced=True), named)
            case = pruned if rest and (pruned := edits.pruned(rest)).nodes else case
        return None if case == failing.case else case

    def _control(self, failing: Failing, case: Case) -> Outcome:
        return failing.probe(self._runner, case, valid_only=failing.failure.kind is not Kind.ACCEPTS_INVALID)

    def _add_entry(self, entry: Entry) -> None:
        for fault in entry.faults:
            self.add(KnownFault(entry.id, entry.cause or fault.id, fault, entry))

    def _migrate(self, failing: Failing) -> None:
        """An entry of the first release has no fault. It gets one from its case, when a failure may need it."""
        targets = self._runner.catalog.targets

        def file_of(name: str | None) -> str | None:
            target = targets.get(name or "")
            return target.source.file if target and target.source else name

        files = {file_of(culprit and culprit.name) for culprit in _possible_culprits(self._runner, failing)}
        with self._migrating:
            for entry in [entry for entry in self._without_faults if file_of(entry.identity.pass_name) in files]:
                if shown := self._replay(entry):
                    fault = cause_of(self._runner, plainest(self._runner, shown)).fault
                    self._add_entry(entry.seen_as(fault, site_digest(self._runner, shown)))
                self._without_faults.remove(entry)


def site_digest(runner: Runner, failing: Failing) -> str:
    """Of the pass's source or, with no graph pass at fault, of the rest of the compiler."""
    if (culprit := failing.graph_pass) is None:
        return runner.digest(DigestSite())
    event, target = event_of(failing.failure, culprit), runner.catalog.targets.get(culprit.name)
    source = (event and event.source) or (target.source if target else None)
    return runner.digest(DigestSite(source, culprit.name, runner.passes_of(failing.case), with_passes=True))


def _needs(runner: Runner, failing: Failing, decision: Rewrite) -> bool:
    control = failing.probe(runner, without=frozenset({decision}), validates=False)
    return control.status is not Status.INCONCLUSIVE and not failing.failure.shows_like(control.failure)


def _possible_culprits(runner: Runner, failing: Failing) -> Iterator[Rewrite | None]:
    """A wrong rewrite names its pass. A pass that raises may only trip over what another has left."""
    event, suspect = failing.failure.event, failing.failure.suspect
    if failing.is_attributed:
        yield failing.culprit
    elif event and event.aspect is not Aspect.RAISES:
        yield suspect
    else:
        ran = possible_passes(runner, failing) if failing.outcome.lost and not suspect else failing.outcome.fired
        yield from dict.fromkeys((suspect, *(Rewrite(r.name) for r in ran if not suspect or r.name != suspect.name)))


def _is_own_entry(known: KnownFault, culprit: Rewrite | None) -> bool:
    """Whether the entry was filed for this pass and this very fault, and not for a sibling or an alias."""
    entry = known.entry
    return entry is not None and (entry.identity.pass_name, entry.faults[0]) == (culprit and culprit.name, known.fault)


def _is_proof(control: Outcome | None, culprit: Rewrite | None) -> bool:
    """Whether the culprit was seen to get the case right without the facts. It may also just not have fired."""
    if control is None or control.status not in (Status.PASSED, Status.FAILED):
        return False
    return culprit is None or any(culprit in (fired, Rewrite(fired.name)) for fired in control.fired)
