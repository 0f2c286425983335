"""A campaign on the changed torch, in which each case also runs on the torch from before."""

import dataclasses
import functools
import itertools
import random
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from fuzzer.campaign.campaign import Campaign
from fuzzer.campaign.compile_sample import CompileSample
from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.campaign.plan import Plan
from fuzzer.campaign.schedule import Work
from fuzzer.campaign.store import Store
from fuzzer.corpus.known import KnownCauses
from fuzzer.corpus.replay import Result, replay
from fuzzer.diff import growth
from fuzzer.diff.blocks import Block, tracing_of
from fuzzer.diff.control import OtherSide, Trial, fails_alike, is_spared, probed
from fuzzer.diff.effects import Sightings, with_effects
from fuzzer.diff.old_faults import OldFaults
from fuzzer.diff.sides import Subject
from fuzzer.diff.tally import Tally
from fuzzer.model.case import Case
from fuzzer.model.entries import Entry
from fuzzer.model.errors import InputError
from fuzzer.model.events import Source
from fuzzer.model.findings import Effect, Finding
from fuzzer.model.motif import Motif
from fuzzer.model.outcomes import Outcome
from fuzzer.model.review import Review
from fuzzer.model.routes import Level, Route, least_route, screening_route
from fuzzer.model.summary import Summary, Visit
from fuzzer.runner.runner import Runner
from fuzzer.scale.families import FAMILIES
from fuzzer.scale.random_motifs import LARGEST_TENSOR, repeated
from fuzzer.scale.survey import motifs_for
from fuzzer.sources.generator import Genome
from fuzzer.sources.mixer import Made, Mixer
from fuzzer.triage.faults import Failing
from fuzzer.triage.reduction import Effort
from oracles import Status

# A feature for the guidance, which then makes relatives of the cases that the change affects.
ALTERED = "the change alters it"
SHARES = {Work.TRIAGE: 0.8, Work.CORPUS: 0.08, Work.OLD_FAULTS: 0.12, Work.COMPILE: 0.12, Work.GROWTH: 0.08}
OLD_FAULTS_SHARE_IF_SOUGHT, COMPILE_SHARE_IF_CHANGED = 0.4, 0.7
# Where some changed code belongs to no pass, one case in so many is aimed at none.
UNAIMED_EVERY = 4
OLD_SHRINK_SECONDS = 15.0
OWN_MOTIFS, MOTIF_NODES, MOTIF_TRIAL_SIZE = 3, 12, 6
_FOLDERS = (".staying", ".gone")


@dataclass(frozen=True)
class Brief:
    """What is to be reviewed. `fixes` are the findings that the change should fix, by how the user named them."""

    subject: Subject
    base: Runner
    blocks: Sequence[Block]
    fixes: dict[str, Entry]


class _Saved(Struct):
    """What a resumed review needs besides a campaign's own state."""

    digest: str
    tally: Tally = field(default_factory=Tally)
    trials: tuple[dict[str, Trial], ...] = ({}, {}, {})
    old: tuple[list[Finding], ...] = ([], [])


class Reviewer(Campaign):
    """The campaign's own triage gets the failures that only the head has."""

    def __init__(
        self,
        brief: Brief,
        runner: Runner,
        plan: Plan,
        root: Path,
        store: Store,
        started: float,
        on_finding: Callable[[Finding], None],
    ) -> None:
        saved = store.fact("review", _Saved) or _Saved(brief.subject.digest)
        if saved.digest != brief.subject.digest:
            raise InputError("cannot resume: the run was a review of another change")
        self._brief, self._base, self._tally, blocks = brief, brief.base, saved.tally, brief.blocks
        self._tracing = tracing_of((b.file, b.added) for b in blocks), tracing_of((b.file, b.removed) for b in blocks)
        self._controls = [
            OtherSide(runner, brief.base, "before the change", self._tracing, trials=dict(saved.trials[0])),
            OtherSide(runner, brief.base, "before the change", self._tracing, trials=dict(saved.trials[1])),
            OtherSide(brief.base, runner, "after the change", self._tracing[::-1], trials=dict(saved.trials[2])),
        ]
        super().__init__(runner, plan, root, store, started, lambda finding: self._announce(finding, on_finding))
        self._controls[0].known = KnownCauses(brief.base, self._corpus, Level.PASSES)
        self._old = [self._old_faults(place, started, saved) for place in (0, 1)]
        self._claimed = {name: entry.cause for name, entry in brief.fixes.items()}
        self._claim_shown: dict[str, str] = {}
        self._entries.extendleft(brief.fixes.values())
        selection = plan.search.selection
        unowned = any(not block.owners and any(place.function for place in block.places) for block in blocks)
        unaimed = dataclasses.replace(selection, passes=(), patterns=())
        self._unaimed = Mixer(runner, unaimed, self._corpus) if unowned and selection.passes else None
        self._lowers = any(block.needs_compiling for block in blocks)
        self._sample = CompileSample(plan.is_limited, every=1)
        self._schedule.shares = SHARES | {Work.COMPILE: COMPILE_SHARE_IF_CHANGED} if self._lowers else dict(SHARES)
        if brief.fixes or brief.subject.files is None:
            self._schedule.shares |= {Work.OLD_FAULTS: OLD_FAULTS_SHARE_IF_SOUGHT}
        fixed = motifs_for(runner, tuple(FAMILIES), selection.devices[:1], plan.search.seed, selection.custom)
        self._motifs, self._own_motifs = deque[Motif | Case](fixed * (plan.cases is None)), 0

    def _new_investigator(self, policy: Policy, on_finding: Callable[[Finding], None], started: float) -> Investigator:
        """The corpus has no say: a known fault is introduced too, if the base does not have it."""
        return Investigator(self._runner, self._root, policy, (), on_finding, started, self._controls[0])

    @property
    def _is_exclusive(self) -> bool:
        return False

    def _old_faults(self, place: int, started: float, saved: _Saved) -> OldFaults:
        control = self._controls[place + 1]
        control.wants_spared = bool(place)
        policy = Policy(self._plan.minimize, confirms=False, merges=True)
        root = self._root / _FOLDERS[place]
        investigator = Investigator(control.own, root, policy, self._corpus, started=started, control=control)
        investigator.findings = {finding.id: finding for finding in saved.old[place]}
        return OldFaults(investigator)

    def _make(self, number: int, parent: Genome | None, has_lead: bool) -> Made:
        if self._unaimed and number % UNAIMED_EVERY == 0:
            return self._unaimed.case(self._search.seed, number // UNAIMED_EVERY)
        return super()._make(number, parent, has_lead)

    def _probe(self, case: Case, route: Route, is_small: bool = False) -> Outcome:
        """The head's outcome. It has its failure only if the base was seen not to have that."""
        coverage = self._search.coverage
        head = self._runner.probe(case, route, screening=True, coverage=coverage, tracing=self._tracing[0])
        base = probed(self._base, case, route, screening=True, tracing=self._tracing[1])
        there = self._on_same_data(self._base, case, route, head, base)
        is_new = head.failure is not None and is_spared(head.failure, there)
        stays = head.failure is not None and fails_alike(head.failure, there)
        if stays:
            self._old[0].add(Failing(head.variant or case, head, route), is_small)
        if base.failure and is_spared(base.failure, self._on_same_data(self._runner, case, route, base, head)):
            self._old[1].add(Failing(base.variant or case, base, route), is_small)
        altered = head.digest != base.digest or head.status is not base.status
        with self._lock:
            self._tally.add(head, base, stays)
            self._offer_for_growth(case, head)
        features = head.branches | {*(f"before {jump}" for jump in base.branches), *[ALTERED] * altered}
        return dataclasses.replace(head, failure=head.failure if is_new else None, branches=features)

    @staticmethod
    def _on_same_data(other: Runner, case: Case, route: Route, failed: Outcome, theirs: Outcome) -> Outcome:
        """Each side tries more data only while the case passes, and only if a pass has fired."""
        if failed.failure is None or failed.variant == theirs.variant:
            return theirs
        return probed(other, failed.variant or case, route)

    def _offer(self, number: int, case: Case, visit: Visit, outcome: Outcome) -> None:
        """Where only passes have changed, equal graphs give equal code."""
        deferred = {rewrite.name for rewrite in outcome.deferred} & self.under_test
        if self._lowers or deferred or ALTERED in outcome.branches:
            self._sample.offer(number, case, replace(visit, newly_rewritten=True), deferred)

    def _offer_for_growth(self, case: Case, outcome: Outcome) -> None:
        small = len(case.nodes) <= MOTIF_NODES and all(0 < s.layout.extent <= LARGEST_TENSOR for s in case.inputs)
        plain = small and case.inputs and case.outputs and least_route(case) is Route.PRE_GRAD and not case.training
        telling = self._runs_change(outcome) and any(rewrite.name in self.under_test for rewrite in outcome.fired)
        wanted = self._plan.cases is None and self._own_motifs < OWN_MOTIFS
        if wanted and plain and telling and outcome.status is Status.PASSED:
            self._own_motifs += 1
            self._motifs.appendleft(case)

    def _runs_change(self, outcome: Outcome) -> bool:
        return bool(outcome.branches) or not self._tracing[0].spans

    def _replay(self, entry: Entry) -> None:
        for name in (name for name, claimed in self._brief.fixes.items() if claimed is entry):
            trial = replay(self._base, entry)
            self._claim_shown[name] = "" if trial.result is Result.FAILS else trial.detail or "it passes"
            self._claimed[name] = trial.cause.id if trial.cause else entry.cause
        if self._runner.catalog.has_device(entry.case.device):
            route = Route.__members__.get(
                (entry.route or "").upper(), screening_route(entry.case, self._runner.catalog)
            )
            route = max(route, least_route(entry.case))
            self._hand_over(None, entry.case, self._probe(entry.case, route, is_small=True), route)

    def _ready(self) -> set[Work]:
        others = {Work.OLD_FAULTS: self._next_old(), Work.GROWTH: self._motifs and self._tally.compared > 20}
        return super()._ready() - {Work.SCALE} | {work for work, waits in others.items() if waits}

    def _task(self, work: Work) -> Callable[[], None] | None:
        if work is Work.OLD_FAULTS and (turn := self._next_old()):
            effort = Effort(1, min(self._schedule.shrink_seconds, OLD_SHRINK_SECONDS))
            return self._old[turn[2]].take(turn[1], effort)
        if work is Work.GROWTH:
            return functools.partial(self._measure, self._motifs.popleft())
        return super()._task(work)

    def _next_old(self) -> tuple[tuple[bool, int], tuple[str, ...], int] | None:
        turns = ((old.next_turn(self._decides), place) for place, old in enumerate(self._old))
        return min(((*turn, place) for turn, place in turns if turn), default=None)

    def _decides(self, failing: Failing) -> bool:
        """Whether it may be of a cause that is claimed as fixed, or that looks fixed or introduced so far."""
        named = failing.failure.event.rewrite if failing.failure.event else failing.failure.inside
        suspects = {named.name} if named else {None, *(rewrite.name for rewrite in failing.outcome.fired)}
        findings = (*list(self._investigator.findings.values()), *list(self._old[1].investigator.findings.values()))
        sought = {entry.identity.pass_name for entry in self._brief.fixes.values()} or {f.pass_name for f in findings}
        return not suspects.isdisjoint(sought)

    def _measure(self, motif: Motif | Case) -> None:
        if isinstance(motif, Case):
            choices = random.Random(motif.seed)
            motif = repeated(f"case-{motif.seed}", motif, self._runner.describe(motif), choices)
        case = motif.grown(MOTIF_TRIAL_SIZE)
        outcome = probed(self._runner, case, Route.AOT, tracing=self._tracing[0], validates=False)
        if outcome.status is Status.PASSED and (self._lowers or self._runs_change(outcome)):
            passes = () if self._lowers or self._unaimed else self._search.selection.passes
            for finding in growth.added_growth(self._base, self._runner, motif, passes, self._root):
                self._intake.adopt(finding)

    def _announce(self, finding: Finding, on_finding: Callable[[Finding], None]) -> None:
        for judged in (judged for _, judged in self._effects() if judged.id == finding.id):
            on_finding(judged)

    def _effects(self) -> list[tuple[int, Finding]]:
        """Each with the number of the investigator that it comes from."""
        groups = []
        for investigator, control in zip(self._investigators(), self._controls, strict=True):
            with investigator.lock:
                groups.append(Sightings(list(investigator.findings.values()), dict(control.trials)))
        new, staying, gone = groups
        found = with_effects(new, staying, gone, self._tally.started_well, set(self._claimed.values()))
        return [([group is origin for group in groups].index(True), finding) for origin, finding in found]

    def _investigators(self) -> list[Investigator]:
        return [self._investigator, *(old.investigator for old in self._old)]

    def _findings(self) -> list[Finding]:
        return [finding for _, finding in self._effects()]

    def finish(self) -> None:
        try:
            super().finish()
        finally:
            old = tuple(list(each.investigator.findings.values()) for each in self._old)
            trials = tuple(control.trials for control in self._controls)
            self._store.set_fact("review", _Saved(self._brief.subject.digest, self._tally, trials, old))

    def summary(self, complete: bool = False) -> Summary:
        summary = super().summary(complete)
        if complete:
            summary.findings = [self._filed(place, finding) for place, finding in self._effects()]
            summary.diff = self._review(summary)
        return summary

    def _filed(self, place: int, finding: Finding) -> Finding:
        """With its folder among the run's findings, and with what each torch made of its case."""
        if place:
            source = self._root / _FOLDERS[place - 1] / finding.dir
            shutil.copytree(source, self._root / finding.dir, dirs_exist_ok=True)
        trial = self._controls[place].trials.get(finding.id, Trial())
        results = ["fails", "passes" if trial.spared else "fails"][:: -1 if place == 2 else 1]
        versions = {self._runner.catalog.torch: results[0], self._base.catalog.torch: results[1]}
        head, base = trial.jumps[:: -1 if place == 2 else 1]
        ran = (block.result(head, base, ()) for block in self._brief.blocks if finding.change is not Effect.UNCHANGED)
        lines = (Source(b.file, "", next(iter(b.added.executed), b.line)) for b in ran if b.reached and b.passes)
        return replace(finding, versions=versions if finding.change else {}, changed_lines=tuple(lines))

    def _review(self, summary: Summary) -> Review:
        tally, subject = self._tally, self._brief.subject
        blocks = [block.result(tally.head_jumps, tally.base_jumps, tally.fired) for block in self._brief.blocks]
        for block in (block for block in blocks if not block.reached):
            summary.lacks_verdict(f"NOT TESTED: no case reached the change at {block.file}:{block.line}")
        for file in (file for file in subject.files or () if not file.endswith(".py")):
            summary.lacks_verdict(f"nothing tells whether any case used {file}")
        for finding in summary.findings:
            if finding.change in (Effect.INTRODUCED, None) and not finding.fails_run and not finding.is_undecided:
                why = "now and then" if finding.change is None else "with the passes alone, and not under torch.compile"
                summary.lacks_verdict(f"{finding.id} fails only after the change, but only {why}")
        left = list(itertools.chain.from_iterable(old.unexamined() for old in self._old))
        if left:
            summary.warnings.append(f"there was no time to triage {len(left)} kinds of failure that the base has")
        return Review(
            base=self._base.catalog.torch,
            notes=list(subject.notes),
            aimed_at=list(self._search.selection.passes),
            compared=tally.compared,
            altered=tally.altered,
            failed_alike=tally.failed_alike,
            blocks=blocks,
            firing=dict(sorted(tally.firing.items())),
            fixes={name: self._fate_of(name, summary) for name in self._brief.fixes},
        )

    def _fate_of(self, name: str, summary: Summary) -> str:
        cause = self._claimed[name]
        trials = {**self._controls[1].trials, **self._controls[0].trials}
        own = (f for f in summary.findings if cause in (f.cause, trials.get(f.id, Trial()).other_cause))
        if survivors := [finding.id for finding in own if finding.survives and finding.fails_run]:
            return f"survives, as {', '.join(survivors)}"
        doubt = self._claim_shown.get(name, "there was no time to try it")
        doubt = doubt and f"it was not seen before the change: {doubt}"
        if not doubt and any(map(self._decides, self._old[0].unexamined())):
            doubt = "failures of its pass that remain were not triaged in time"
        if doubt:
            summary.lacks_verdict(f"--fixes {name}: {doubt}")
        return f"cannot tell: {doubt}" if doubt else "fixed"
