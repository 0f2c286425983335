"""The referee of a review: each case runs on the changed torch, and on the torch from before."""

import dataclasses
import functools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from fuzzer.campaign.compile_sample import CompileSample, Waiting
from fuzzer.campaign.guidance import Lesson, Temper, features_of
from fuzzer.campaign.intake import Intake
from fuzzer.campaign.referee import Setting, Task
from fuzzer.campaign.resuming import claim_base
from fuzzer.campaign.schedule import Work
from fuzzer.diff.blocks import with_idle_ones_unreached
from fuzzer.diff.brief import Brief
from fuzzer.diff.causes import Causes, Kept
from fuzzer.diff.comparing import ALTERED, RIGHT_NUMBERS, Comparer
from fuzzer.diff.growth import AddedGrowth
from fuzzer.diff.hints import dtypes_of, flipped_flags, lifted_gates, numbers_of, settings_behind, with_some, words_of
from fuzzer.diff.isolation import Isolation
from fuzzer.diff.patience import Patience
from fuzzer.diff.tally import Tally
from fuzzer.model.case import Case
from fuzzer.model.entries import Entry
from fuzzer.model.errors import InputError
from fuzzer.model.findings import Finding
from fuzzer.model.outcomes import Outcome
from fuzzer.model.review import Review
from fuzzer.model.routes import Route, least_route, screening_route
from fuzzer.model.summary import Summary
from fuzzer.model.traits import traits_of
from fuzzer.scale.families import FAMILIES
from fuzzer.scale.survey import motifs_for
from fuzzer.sources import bank
from fuzzer.sources.costs import SECONDS_PER_COST, cost_of
from fuzzer.sources.generator import KEPT, LARGE, Genome
from fuzzer.sources.mixer import Made, Mixer
from fuzzer.sources.mutations.subject import Bias
from fuzzer.sources.mutator import Mutator
from fuzzer.sources.prospects import Prospects
from fuzzer.sources.samples import Focus
from fuzzer.triage.faults import Failing
from fuzzer.triage.reduction import Effort
from oracles import Status

SHARES = {Work.TRIAGE: 0.8, Work.CORPUS: 0.08, Work.OLD_FAULTS: 0.08, Work.COMPILE: 0.12, Work.GROWTH: 0.08}
SHARES_BELOW_THE_PASSES = {Work.CORPUS: 0.03, Work.OLD_FAULTS: 0.04, Work.GROWTH: 0.04}
SHARES_IF_FIXES_ARE_SOUGHT = {Work.CORPUS: 0.35, Work.OLD_FAULTS: 0.4}
COMPILE_SHARE_IF_CHANGED = 0.7
# Where some changed code belongs to no pass, one case in so many is aimed at none.
UNAIMED_EVERY = 4
ALONE_EVERY = 3  # at most one case in so many is a single call of one that was altered
OLD_SHRINK_SECONDS = 15.0
CASES_BEFORE_GROWTH = 20
# A case that runs a changed line weighs 1. These are for one that is altered, only enters its function, or comes near.
ALTERED_WEIGHT, ENTERED_WEIGHT, NEARBY_WEIGHT = 8.0, 0.4, 0.15
FAILING_WEIGHT = 0.3  # an old fault hides what the change does to the case, but not to all of its relatives
# Fresh cases weigh as much as a few small ones with a rare branch each, so poor leads do not take the time.
FRESH_WEIGHT = 0.3
# A case weighs up to so many times more if few others take its way through the change, or through its approach.
RAREST_WEIGHT = 6.0
EPOCH = 8  # the guidance has to learn within the first minute


class _Saved(Struct):
    """What a resumed review needs besides a campaign's own state."""

    digest: str
    tally: Tally = field(default_factory=Tally)
    kept: dict[str, Kept] = field(default_factory=dict)


class Reviewer:
    """A Referee. The campaign's own triage gets the failures that only the head has."""

    def __init__(self, brief: Brief, setting: Setting) -> None:
        runner, plan, root, store = setting.runner, setting.plan, setting.root, setting.store
        self._saved = store.fact("review", _Saved) or _Saved(brief.subject.digest)
        if self._saved.digest != brief.subject.digest:
            raise InputError("cannot resume: the run was a review of another change")
        if not brief.subject.is_patch:
            claim_base(store, brief.base)
        self._brief, self._base, self._tally = brief, brief.base, self._saved.tally
        self._runner, self._plan, self._search, self._store = runner, plan, plan.search, store
        self._mixer, self._causes = setting.mixer, Causes(brief, setting, self._tally, self._saved.kept)
        self.investigator, self.is_exclusive = self._causes.new, False
        self.temper = Temper(EPOCH, FRESH_WEIGHT if brief.lies_below else 0.0, ALTERED)
        self.entries = deque(setting.entries_to_replay(compiles=True))
        self.entries.extendleft(brief.fixes.values())
        selection, anywhere = plan.search.selection, brief.needs_compiling or brief.has_shared_code
        unaimed = dataclasses.replace(selection, passes=(), patterns=())
        self._unaimed = Mixer(runner, unaimed, setting.corpus) if brief.has_shared_code and selection.passes else None
        self._compiled: defaultdict[str, list[bool]] = defaultdict(list)  # by device, whether each ran the change
        below = brief.blocks if brief.lies_below else ()
        bias = Bias(numbers_of(below), dtypes=dtypes_of(below), words=frozenset(words_of(brief.blocks)))
        for mixer in filter(None, (self._mixer, self._unaimed)):
            mixer.focus = Focus(brief.base, bias)
        self._mixer.prospects = Prospects() if brief.lies_below and plan.cases is None and plan.search.guided else None
        self.sample = CompileSample(runner.catalog, plan.is_limited, every=1, batches=bool(brief.blocks or brief.texts))
        patience = Patience() if plan.cases is None else None
        self._comparer = Comparer(brief, runner, self._causes, self._tally, plan.search.coverage, patience, self._note)
        self._isolation = Isolation(runner)
        self._approaches, self._reached = Counter[object](), Counter[str]()
        leads, known = [bank.shipped().leading_to([name]) for name in plan.functions], runner.catalog.settings
        self._flags = flipped_flags(brief.blocks, runner.catalog.flags) + lifted_gates(below, known)
        self._flags += settings_behind(leads, known)
        lowered = [runner.catalog.targets[name].compile_only for name in selection.passes]
        compiles = brief.needs_compiling or (lowered and all(lowered))
        self.shares = SHARES | ({Work.COMPILE: COMPILE_SHARE_IF_CHANGED} if compiles else {})
        if brief.lies_below:
            self.shares |= SHARES_BELOW_THE_PASSES
        if brief.fixes or brief.subject.files is None:
            self.shares |= SHARES_IF_FIXES_ARE_SOUGHT
        usual = motifs_for(runner, tuple(FAMILIES), selection.devices[:1], plan.search.seed, selection.custom)
        self._growth = AddedGrowth(brief, runner, usual * (plan.cases is None), selection.passes * (not anywhere), root)

    def findings(self) -> list[Finding]:
        return self._causes.findings()

    def case(self, number: int, parent: Genome | None, has_lead: bool) -> Made:
        if number % ALONE_EVERY == 1 and (alone := self._isolation.next_case()):
            return alone
        if self._unaimed and number % UNAIMED_EVERY == 0:
            made = self._unaimed.case(self._search.seed, number // UNAIMED_EVERY)
        else:
            made = self._mixer.case(self._search.seed, number, parent, has_lead)
        return dataclasses.replace(made, case=with_some(made.case, self._flags, f"{self._search.seed}/{number}"))

    def first_route(self, made: Made) -> Route:
        return screening_route(made.case, self._runner.catalog)

    def lesson(self, made: Made, outcome: Outcome, route: Route, seconds: float) -> Lesson:
        """Below the passes, only the change's own branches count, and those of a case that it alters count apart.

        Until one is altered, the branches on the way to the change count too. A source or an edit is worth the less,
        the more often the rarest of its case's branches has been taken.
        """
        case, is_right = made.case, RIGHT_NUMBERS in outcome.branches and made.source != LARGE
        if not self._brief.lies_below:
            is_cheap = route is not Route.DYNAMO or case.config.get("freezing")
            features = features_of(outcome, self._mixer.under_test | made.aims)
            return Lesson(made.genome if is_right and is_cheap else None, features)
        features = outcome.branches - {RIGHT_NUMBERS}
        weight = 1.0 if self._brief.jumps_to_the_change(features) else ENTERED_WEIGHT
        if ALTERED in features:
            facts = (*features, case.device, *traits_of(case), *(spec.dtype for spec in case.inputs))
            features, weight = features | {f"altered, with {fact}" for fact in facts}, ALTERED_WEIGHT
        is_timed = self._plan.cases is None and outcome.seconds > 0
        if is_timed and ALTERED in features:
            self._isolation.offer(made)
        if is_timed and (near := self._brief.jumps_to_the_change(features, or_near=True)):
            self._approaches.update(near)
            counts = [self._approaches[jump] for jump in near]
            weight *= min(math.sqrt(max(self._approaches.values()) / min(counts)), RAREST_WEIGHT)
        if outcome.nearby and not self._tally.altered:
            features, weight = features | outcome.nearby, weight if features else NEARBY_WEIGHT
        self._reached.update(features)
        worth = weight / math.sqrt(min(map(self._reached.__getitem__, features), default=math.inf))
        if is_timed and made.genome.source != KEPT:
            self._mixer.returns.note(made.sources, worth, outcome.seconds)
        if is_timed and made.prospect and self._mixer.prospects:
            self._mixer.prospects.learn(made.prospect, worth, outcome.seconds)
        weight /= outcome.seconds / SECONDS_PER_COST if is_timed else cost_of(case)
        if not features or made.source == LARGE or not (is_right or outcome.status is Status.FAILED):
            return Lesson(None, features)
        return Lesson(self._mixer.kept(made, weight if is_right else weight * FAILING_WEIGHT), features)

    def probe_all(self, cases: Sequence[Case], route: Route) -> Iterator[Outcome]:
        if route is Route.COMPILE and self.sample.batches:
            return self._comparer.sifted(cases)
        return (self._comparer.probe(case, route) for case in cases)

    def _note(self, case: Case, route: Route, head: Outcome) -> None:
        if route is Route.COMPILE and self._brief.needs_compiling:
            (ran := self._compiled[case.device]).append(self._brief.may_have_run(head))
            self.sample.costs[case.device] = ((len(ran) + 0.5) / (sum(ran) + 0.5)) ** 2
        if self._plan.cases is None and any(rewrite.name in self._mixer.under_test for rewrite in head.fired):
            self._growth.offer(case, head)

    def offer(self, offered: Waiting, outcome: Outcome) -> None:
        """Where only passes have changed, equal graphs give equal code. Lowering may call a decomposition itself."""
        deferred = {rewrite.name for rewrite in outcome.deferred} & self._mixer.under_test
        altered = ALTERED in outcome.branches and (RIGHT_NUMBERS in outcome.branches or bool(deferred))
        is_met = self._brief.lies_below and self._brief.jumps_to_the_change(outcome.branches)
        if self._brief.needs_compiling or deferred or altered or is_met:
            counted = offered._replace(visit=replace(offered.visit, newly_rewritten=True))
            self.sample.offer(counted, deferred, urgent=altered)

    def replay(self, entry: Entry, intake: Intake) -> Failing | None:
        self._causes.note_claim(entry)
        if not self._runner.catalog.has_device(entry.case.device):
            return None
        if any(entry is claimed for claimed in self._brief.fixes.values()):
            relatives = Mutator(self._runner, self._search.selection.dtypes).neighbours(entry.case)
            self.entries.extendleft(replace(entry, case=case) for case in relatives)
        recorded = Route.__members__.get((entry.route or "").upper())
        route = screening_route(entry.case, self._runner.catalog) if recorded is None else recorded
        route = max(route, least_route(entry.case))
        outcome = self._comparer.probe(entry.case, route, is_small=True)
        return Failing(entry.case, outcome, route) if outcome.failure else None

    def ready(self) -> set[Work]:
        grows = self._growth.waiting and self._tally.compared > CASES_BEFORE_GROWTH
        waiting = {Work.OLD_FAULTS: self._causes.next_old(), Work.GROWTH: grows}
        return {work for work, waits in waiting.items() if waits}

    def task(self, work: Work, number: int, seconds: float) -> Task | None:
        if work is Work.GROWTH:
            return functools.partial(self._growth.measure, self._growth.waiting.popleft())
        turn = self._causes.next_old()
        return turn[0].take(turn[1], Effort(1, min(seconds, OLD_SHRINK_SECONDS))) if turn else None

    def save(self) -> None:
        self._store.set_fact("review", replace(self._saved, kept=self._causes.kept()))

    def complete(self, summary: Summary) -> None:
        summary.findings = self._causes.filed()
        summary.diff = self._review(summary)

    def _review(self, summary: Summary) -> Review:
        tally, subject = self._tally, self._brief.subject
        blocks = [block.result(tally.head_jumps, tally.base_jumps, tally.fired) for block in self._brief.blocks]
        blocks = blocks if tally.altered else with_idle_ones_unreached(self._brief.blocks, blocks)
        blocks += [text.result(tally.head_jumps) for text in self._brief.texts]
        blocks = [block.renumbered(functools.partial(subject.line_in_patch, block.file)) for block in blocks]
        for block in (block for block in blocks if not block.reached):
            summary.lacks_verdict(f"NOT TESTED: no case reached the change at {block.file}:{block.line}")
        for file in (file for file in subject.files or () if not file.endswith((".py", ".jinja", ".h"))):
            summary.lacks_verdict(f"nothing tells whether any case used {file}")
        for reason in subject.unreviewed:
            summary.lacks_verdict(f"NOT REVIEWED: {reason}")
        for name in self._search.selection.passes:
            if tally.maybe_lost(name, self._brief.kept):
                summary.lacks_verdict(f"{name} fired only before the change, in too few cases to tell if it still can")
        self._causes.note_doubts(summary)
        return Review(
            base=self._base.catalog.torch,
            notes=list(subject.notes),
            aimed_at=list(self._search.selection.passes),
            compared=tally.compared,
            altered=tally.altered,
            failed_alike=tally.failed_alike,
            blocks=blocks,
            firing=tally.judged_firing(self._brief.kept),
            fixes={name: self._causes.fate_of(name, summary, self.entries) for name in self._brief.fixes},
        )
