"""What a campaign judges its cases against: eager in a run, and another torch as well in a review."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Protocol

from fuzzer.campaign import guidance
from fuzzer.campaign.base import Base
from fuzzer.campaign.compile_sample import EVERY, CompileSample, Waiting
from fuzzer.campaign.frontier import Frontier
from fuzzer.campaign.intake import Intake
from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.campaign.near_misses import NearMisses
from fuzzer.campaign.plan import Plan
from fuzzer.campaign.resuming import claim_use_of_base
from fuzzer.campaign.schedule import Work, usual_shares
from fuzzer.campaign.store import Store
from fuzzer.model import entries
from fuzzer.model.case import Case
from fuzzer.model.entries import Entry
from fuzzer.model.findings import Finding
from fuzzer.model.outcomes import Outcome
from fuzzer.model.passes import BELOW_THE_PASSES
from fuzzer.model.requests import DigestSite, Probe
from fuzzer.model.routes import Level, Route, least_route, screening_route
from fuzzer.model.summary import Summary
from fuzzer.model.vocabulary import is_gpu
from fuzzer.runner.runner import Runner
from fuzzer.scale import sampling
from fuzzer.sources.generator import FRONTIER, LARGE, OPERATORS, RECIPES
from fuzzer.sources.mixer import Made, Mixer
from fuzzer.sources.prospects import Prospects
from fuzzer.triage.faults import Failing, apparent_fault

FRONTIER_SHARE = 0.3
SCOUTED_EVERY = 3  # following makes a compilation half as long again. Only dynamic shapes always need it
# Work of a referee's own. It gives the findings whose folders it has written.
Task = Callable[[], Iterable[Finding]]


@dataclass(frozen=True)
class Setting:
    """What a campaign and its referee both work with."""

    runner: Runner
    plan: Plan
    root: Path
    store: Store
    started: float
    on_finding: Callable[[Finding], None]

    @functools.cached_property
    def corpus(self) -> list[Entry]:
        return entries.load_all(self.plan.corpus)

    @functools.cached_property
    def mixer(self) -> Mixer:
        return Mixer(self.runner, self.plan.search.selection, self.corpus, self.plan.examples, self.plan.functions)

    @property
    def names_passes(self) -> bool:
        return bool(self.plan.search.selection.passes or self.plan.search.selection.custom)

    @property
    def policy(self) -> Policy:
        search = self.plan.search
        confirms, prefers_cpu = search.level is not Level.PASSES, "cpu" in search.selection.devices
        return Policy(self.plan.minimize, confirms, merges=True, prefers_cpu=prefers_cpu)

    def entries_to_replay(self, compiles: bool) -> list[Entry]:
        """Only an entry that is recorded as fixed can turn a run red, so those come first."""
        wanted = (entry for entry in self.corpus if self._concerns(entry, compiles))
        return sorted(wanted, key=lambda entry: entry.explains(self.runner.catalog.torch))

    def _concerns(self, entry: Entry, compiles: bool) -> bool:
        selection, targets = self.plan.search.selection, self.runner.catalog.targets
        target = targets.get(entry.identity.pass_name or "")
        is_dear = entry.growth or (not compiles and (entry.needs_compiling or (target and target.compile_only)))
        if is_dear or entry.case.device not in selection.devices or not targets.keys() >= set(entry.case.extra_passes):
            return False
        if self.names_passes:
            return entry.identity.pass_name in self.mixer.under_test
        return not (selection.families or selection.examples)


class Referee(Protocol):
    """`entries` and `sample` wait to be replayed and compiled. With `is_exclusive`, only named passes have findings."""

    investigator: Investigator
    entries: deque[Entry]
    sample: CompileSample
    shares: dict[Work, float]
    temper: guidance.Temper
    is_exclusive: bool

    def case(self, number: int, parent: guidance.Genome | None, has_lead: bool) -> Made: ...

    def first_route(self, made: Made) -> Route:
        """In a run that is not held to the compile level."""

    def probe_all(self, cases: Sequence[Case], route: Route) -> Iterator[Outcome]:
        """Each has a failure only if that is one for the campaign's triage."""

    def lesson(self, made: Made, outcome: Outcome, route: Route, seconds: float) -> guidance.Lesson:
        """What the guidance learns from a case, which took `seconds` to make and to judge."""

    def offer(self, offered: Waiting, outcome: Outcome) -> None:
        """Add a case to `sample`, if it is worth compiling."""

    def replay(self, entry: Entry, intake: Intake) -> Failing | None:
        """Gives the failure that is still to be triaged, if there is one."""

    def ready(self) -> Set[Work]:
        """The kinds of its own work that wait."""

    def task(self, work: Work, number: int, seconds: float) -> Task | None:
        """`number` is that of the next case, and `seconds` the time that shrinking may take."""

    def findings(self) -> list[Finding]: ...

    def save(self) -> None:
        """Store what a resumed campaign needs."""

    def complete(self, summary: Summary) -> None:
        """Add to the last summary."""


class AgainstEager:
    """The Referee of `fusefuzz run`. With a `base`, its findings say whether they are regressions."""

    def __init__(self, setting: Setting, base: Base | None = None) -> None:
        runner, plan = setting.runner, setting.plan
        claim_use_of_base(setting.store, base.runner if base else None)
        self._setting, self._base, self._search = setting, base, plan.search
        self.investigator = Investigator(
            runner, setting.root, setting.policy, setting.corpus, setting.on_finding, setting.started, base
        )
        source = runner.digest(DigestSite(with_passes=True))
        self.entries = deque(e for e in setting.entries_to_replay(compiles=False) if not e.was_tried_on(source))
        selection, targets = plan.search.selection, runner.catalog.targets
        aims_at_graphs = setting.names_passes and not any(targets[name].compile_only for name in selection.passes)
        every = 1 if plan.is_limited else EVERY
        self.sample = CompileSample(runner.catalog, plan.is_limited, every, batches=not plan.search.coverage)
        self.shares = usual_shares(not plan.minimize, aims_at_graphs and not any(map(is_gpu, selection.devices)))
        self.temper, self.is_exclusive = guidance.PATIENT, setting.names_passes
        steers = plan.cases is None and plan.search.guided and not (plan.search.coverage or aims_at_graphs)
        self._frontier = Frontier() if steers else None
        setting.mixer.prospects = Prospects() if steers else None
        if steers and plan.search.level is None:
            setting.mixer.lacks_programs = functools.partial(self.sample.has_room, RECIPES)
        self._near_misses, self._seen = NearMisses(runner, selection), set[object]()

    def case(self, number: int, parent: guidance.Genome | None, has_lead: bool) -> Made:
        """A relative from the frontier takes the place of a case that was aimed below the passes."""
        mixer, choice = self._setting.mixer, Random(f"{self._search.seed}/{number}/frontier")
        made = mixer.case(self._search.seed, number, parent, has_lead)
        gives_way = _is_for_kernels(made) and choice.random() < FRONTIER_SHARE
        if self._frontier and gives_way and (kept := self._frontier.parent(choice)):
            return mixer.relative_of(dataclasses.replace(made, case=kept, source=FRONTIER), number, choice)
        return made

    def first_route(self, made: Made) -> Route:
        """A case that is going to be compiled only has to run, since that takes it through every pass."""
        is_awaited = self._search.level is None and _is_for_kernels(made) and self.sample.awaits(made.case, made.source)
        catalog = self._setting.runner.catalog
        return least_route(made.case) if self._frontier and is_awaited else screening_route(made.case, catalog)

    def probe_all(self, cases: Sequence[Case], route: Route) -> Iterator[Outcome]:
        runner, frontier = self._setting.runner, self._frontier if route is Route.COMPILE else None

        def probe_of(case: Case) -> Probe:
            scouts = frontier is not None and (case.dynamic or case.seed % SCOUTED_EVERY == 0)
            return runner.probe_for(case, route, screening=True, scouts=scouts, coverage=self._search.coverage)

        for case, outcome in zip(cases, runner.outcomes_of(list(map(probe_of, cases))), strict=True):
            if self._frontier:
                self._setting.mixer.note_fired(outcome.fired)
            if frontier:
                frontier.learn(case, outcome)
            yield dataclasses.replace(outcome, branches=frozenset()) if frontier else outcome

    def lesson(self, made: Made, outcome: Outcome, route: Route, seconds: float) -> guidance.Lesson:
        """Relatives of a failing case would mostly fail the same way, and hide whatever else is there."""
        if self._frontier:
            self._setting.mixer.returns.note(made.sources, self._is_news(outcome), seconds)
        is_cheap = route is not Route.DYNAMO or bool(made.case.config.get("freezing") and self._search.selection.custom)
        is_worthy = outcome.runs_right and is_cheap and made.source not in (LARGE, FRONTIER)
        self._near_misses.offer(made.case, outcome)
        features = guidance.features_of(outcome, self._setting.mixer.under_test | made.aims)
        return guidance.Lesson(made.genome if is_worthy else None, features)

    def _is_news(self, outcome: Outcome) -> bool:
        """Whether it is the first failure of its site and kind."""
        if not (failure := outcome.failure):
            return False
        seen = len(self._seen)
        self._seen.add((apparent_fault(failure), failure.diverged and failure.diverged.rewrite))
        return len(self._seen) > seen

    def offer(self, offered: Waiting, outcome: Outcome) -> None:
        self.sample.offer(offered, {rewrite.name for rewrite in outcome.deferred} & self._setting.mixer.under_test)

    def replay(self, entry: Entry, intake: Intake) -> None:
        intake.replay(entry)

    def ready(self) -> Set[Work]:
        selection = self._search.selection
        is_narrowed = self._search.level or selection.families or selection.passes or selection.examples
        grows = not is_narrowed and self._setting.plan.cases is None
        return {work for work, waits in ((Work.SCALE, grows), (Work.NEAR_MISSES, self._near_misses.waiting)) if waits}

    def task(self, work: Work, number: int, seconds: float) -> Task:
        if work is Work.NEAR_MISSES:
            return functools.partial(self._near_misses.examine, *self._near_misses.waiting.popleft())
        return functools.partial(self._grow, number)

    def findings(self) -> list[Finding]:
        with self.investigator.lock:
            return list(self.investigator.findings.values())

    def save(self) -> None:
        """Its findings are stored as they are made."""

    def complete(self, summary: Summary) -> None:
        summary.near_misses = sorted(self._near_misses.found)

    def _grow(self, number: int) -> list[Finding]:
        setting, selection = self._setting, self._search.selection
        found = sampling.sample(
            setting.runner, setting.root, self._search.seed, number, selection.devices, selection.custom, setting.corpus
        )
        return list(map(self._base.of_growth, found)) if self._base else found


def _is_for_kernels(made: Made) -> bool:
    """Most faults of a single operator lie in its decomposition."""
    return bool(made.aims & BELOW_THE_PASSES) and made.source != OPERATORS
