"""A campaign: one thread for each worker takes the next thing to do, until the time or the cases are used up."""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fuzzer.campaign import guidance
from fuzzer.campaign.base import Base
from fuzzer.campaign.compile_sample import CompileSample, Waiting
from fuzzer.campaign.intake import Intake
from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.campaign.plan import Plan
from fuzzer.campaign.resuming import claim_use_of_base
from fuzzer.campaign.schedule import Schedule, Work
from fuzzer.campaign.store import Store, failure_key
from fuzzer.model import entries, storage
from fuzzer.model.case import Case
from fuzzer.model.errors import Stopped
from fuzzer.model.findings import Finding
from fuzzer.model.outcomes import Outcome
from fuzzer.model.requests import CountBranches, DigestSite
from fuzzer.model.routes import Level, Route, screening_route
from fuzzer.model.summary import PassCounts, Summary, Visit, visit_of
from fuzzer.model.vocabulary import is_gpu
from fuzzer.runner.runner import Runner
from fuzzer.scale import sampling
from fuzzer.sources.generator import LARGE
from fuzzer.sources.kernel_settings import for_compiling
from fuzzer.sources.mixer import Made, Mixer
from fuzzer.triage.faults import Failing
from fuzzer.triage.reduction import Effort
from oracles import Status

RELATIVES_SHARE, NAMED_RELATIVES_SHARE = 0.15, 0.65
COUNTING_SECONDS = 4.0
IDLE_SECONDS = 0.02


class Campaign:
    """A review of a change overrides how cases are made, probed and offered, and whose findings count."""

    epoch, compiles_entries = guidance.EPOCH, False

    def __init__(
        self,
        runner: Runner,
        plan: Plan,
        root: Path,
        store: Store,
        started: float,
        on_finding: Callable[[Finding], None],
        base: Base | None = None,
    ) -> None:
        claim_use_of_base(store, base.runner if base else None)
        self._earlier = base
        self._runner, self._plan, self._search, self._root, self._store = runner, plan, plan.search, root, store
        selection = plan.search.selection
        corpus = self._corpus = entries.load_all(plan.corpus)
        self._mixer = Mixer(runner, selection, corpus, plan.examples)
        self.under_test = self._mixer.under_test
        level = plan.search.level
        exclusive = bool(selection.passes or selection.custom)
        policy = Policy(plan.minimize, level is not Level.PASSES, merges=True, prefers_cpu="cpu" in selection.devices)
        self._investigator = self._new_investigator(policy, on_finding, started)
        self._investigator.replays.on_trial = self._book_replay
        self._intake = Intake(self._investigator, store, self.under_test, self._is_exclusive, bounded=plan.is_limited)
        self._summary = Summary(torch=runner.catalog.torch)
        self._stages, self._unhooked = {name for name, t in runner.catalog.targets.items() if t.stage}, set[str]()
        self._done: set[int] = set()
        for number, visit in store.visits():
            self._summary.count(visit)
            self._done.add(number)
        self._untriaged = deque(store.untriaged())
        # Only an entry that is recorded as fixed can turn the run red, so those come first.
        replayed = (entry for entry in corpus if self._concerns(entry, exclusive) and not self._is_recorded(entry))
        self._entries = deque(sorted(replayed, key=lambda entry: entry.explains(runner.catalog.torch)))
        self._guidance = self._restored_guidance(exclusive)
        self._position = 0
        self._sample = CompileSample(plan.is_limited)
        on_gpu = any(map(is_gpu, selection.devices))
        self._schedule = Schedule(started, plan.seconds, lean=not plan.minimize, on_gpu=on_gpu)
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._errors: list[BaseException] = []
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(runner.executor.width)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wait(self, seconds: float) -> bool:
        """Whether the campaign has ended, after waiting up to `seconds` for that."""
        with self._lock:
            over = self._schedule.is_over(self._count_red() > 0)
        if over or self._has_enough():
            self._runner.executor.stop()
        for thread in self._threads:
            if thread.is_alive():
                thread.join(max(min(seconds, self._schedule.left), IDLE_SECONDS))
                return False
        return True

    def finish(self) -> None:
        """Stop the workers and settle the books. Raises what went wrong in a thread, if anything did."""
        self._runner.executor.stop()
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        if self._search.guided:
            storage.write_text(self._root / guidance.FILE, msgspec.json.encode(self._guidance.memory).decode())

    def summary(self, complete: bool = False) -> Summary:
        with self._lock, self._investigator.lock:
            cases = replace(self._summary.cases)
            summary = replace(
                self._summary,
                cases=cases,
                passes=dict(self._summary.passes),
                sources=dict(self._summary.sources),
                findings=self._findings(),
            )
            summary.warnings = [
                f"{stage} changed graphs outside the hooked passes; that is judged, but cannot be switched off"
                for stage in sorted(self._unhooked)
            ]
            summary.work = {work.value: round(seconds, 1) for work, seconds in self._schedule.account().items()}
        if complete:
            cases.elsewhere, cases.untriaged = self._store.count_elsewhere(), len(self._store.untriaged())
        return summary

    def _new_investigator(self, policy: Policy, on_finding: Callable[[Finding], None], started: float) -> Investigator:
        return Investigator(self._runner, self._root, policy, self._corpus, on_finding, started, self._earlier)

    @property
    def _is_exclusive(self) -> bool:
        """Whether only the passes under test can have findings."""
        return bool(self._search.selection.passes or self._search.selection.custom)

    def _findings(self) -> list[Finding]:
        with self._investigator.lock:
            return list(self._investigator.findings.values())

    def _restored_guidance(self, exclusive: bool) -> guidance.Guidance:
        own = self._root / guidance.FILE
        path = own if own.exists() else self._plan.guidance
        share = (NAMED_RELATIVES_SHARE if exclusive else RELATIVES_SHARE) * self._search.guided
        memory = guidance.Memory.read(path) if path else guidance.Memory()
        return guidance.Guidance(share, memory, exclusive, self.epoch)

    def _concerns(self, entry: entries.Entry, exclusive: bool) -> bool:
        selection, target = self._search.selection, self._runner.catalog.targets.get(entry.identity.pass_name or "")
        compiled = entry.needs_compiling or (target and target.compile_only)
        if entry.growth or (compiled and not self.compiles_entries) or entry.case.device not in selection.devices:
            return False
        if not self._runner.catalog.targets.keys() >= set(entry.case.extra_passes):
            return False
        return (
            entry.identity.pass_name in self.under_test if exclusive else not (selection.families or selection.examples)
        )

    def _is_recorded(self, entry: entries.Entry) -> bool:
        """Whether its case has been tried on the very source that this torch has. A review tries it on both sides."""
        source = self._runner.digest(DigestSite(with_passes=True))
        tried = (record for record in entry.records if record.device == entry.case.device)
        return not self.compiles_entries and any(record.source == source for record in tried)

    def _book_replay(self, seconds: float) -> None:
        """An entry is replayed once in a run, whether its turn comes or a failure calls for it first."""
        with self._lock:
            self._schedule.lend(threading.get_ident(), Work.CORPUS, seconds)

    def _count_red(self) -> int:
        """The causes that fail the run."""
        return len({finding.cause for finding in self._findings() if finding.fails_run and finding.count > 0})

    def _has_enough(self) -> bool:
        return self._count_red() >= (self._plan.max_findings or math.inf)

    def _work(self) -> None:
        me, wrap_up = threading.get_ident(), COUNTING_SECONDS * self._search.coverage
        try:
            while not self._has_enough() and not self._errors:
                with self._lock:
                    work = self._schedule.choose(self._ready(), self._count_red() > 0)
                    if self._schedule.left <= wrap_up:
                        work = None
                    task = work and self._task(work)
                    if task:
                        self._schedule.begin(me, work)
                    elif self._schedule.is_idle:
                        break
                if not task:
                    time.sleep(IDLE_SECONDS)
                    if self._stopped.is_set():
                        raise Stopped
                    continue
                try:
                    task()
                finally:
                    with self._lock:
                        self._schedule.begin(me, None)
            self._count_branches()
        except Stopped:
            pass
        except BaseException as error:
            self._errors.append(error)
        self._stopped.set()
        self._runner.executor.stop()

    def _count_branches(self) -> None:
        if not self._search.coverage:
            return
        with self._lock:
            job = CountBranches(frozenset(self._guidance.memory.hits), self._runner.custom)
        for name, branches in self._runner.executor.run(job).items():
            with self._lock:
                if name in self.under_test:
                    self._summary.passes.setdefault(name, PassCounts()).branches = branches

    def _ready(self) -> set[Work]:
        while self._search.number(self._position) in self._done and self._guidance.is_ready(self._position):
            self._done.remove(self._search.number(self._position))
            self._guidance.learn(self._position, None, ())
            self._position += 1
        selection = self._search.selection
        chosen = self._search.level or selection.families or selection.passes or selection.examples
        narrowed = chosen or self._plan.cases is not None
        searching = self._position < (math.inf if self._plan.cases is None else self._plan.cases)
        ready = {
            Work.SEARCH: searching and self._guidance.is_ready(self._position),
            Work.TRIAGE: self._untriaged or self._intake.has_ready(),
            Work.CORPUS: self._entries,
            Work.COMPILE: self._sample,
            Work.SCALE: not narrowed,
        }
        return {work for work, waits in ready.items() if waits}

    def _task(self, work: Work) -> Callable[[], None] | None:
        match work:
            case Work.SEARCH:
                self._position += 1
                parent = self._guidance.parent(self._search.seed, self._position - 1)
                has_lead = self._guidance.has_lead(self._position - 1)
                return functools.partial(self._screen, self._position - 1, parent, has_lead)
            case Work.TRIAGE:
                if pending := self._intake.take():
                    return functools.partial(
                        self._intake.investigate, pending, Effort(1, self._schedule.shrink_seconds)
                    )
                return functools.partial(self._revisit, self._untriaged.popleft()) if self._untriaged else None
            case Work.CORPUS:
                return functools.partial(self._replay, self._entries.popleft())
            case Work.COMPILE:
                return functools.partial(self._compile, *self._sample.take())
            case Work.SCALE:
                return self._grow
        raise AssertionError(f"nothing does {work}")

    def _grow(self) -> None:
        search, number = self._search, self._search.number(self._position)
        devices, custom = search.selection.devices, search.selection.custom
        for finding in sampling.sample(self._runner, self._root, search.seed, number, devices, custom, self._corpus):
            self._intake.adopt(self._earlier.of_growth(finding) if self._earlier else finding)

    def _screen(self, position: int, parent: guidance.Genome | None, has_lead: bool) -> None:
        search, number = self._search, self._search.number(position)
        began, made = time.monotonic(), self._make(number, parent, has_lead)
        case, catalog = made.case, self._runner.catalog
        route, sought = screening_route(case, catalog), self.under_test | made.aims
        if search.level is Level.COMPILE:
            case, route = for_compiling(case, catalog.settings), Route.COMPILE
        outcome = self._probe(case, route)
        visit = visit_of(case, outcome, route, catalog, sought)
        visit = replace(visit, source=made.source, seconds=round(time.monotonic() - began, 3))
        self._record(number, case, outcome, route, visit)
        with self._lock:
            worthy = self._is_worthy(case, outcome, route) and made.source != LARGE
            self._guidance.learn(position, made.genome if worthy else None, guidance.features_of(outcome, sought))
            if search.level is None:
                self._offer(Waiting(number, case, made.aims, visit), outcome)
        self._hand_over(number, case, outcome, route)

    def _make(self, number: int, parent: guidance.Genome | None, has_lead: bool) -> Made:
        return self._mixer.case(self._search.seed, number, parent, has_lead)

    def _is_worthy(self, case: Case, outcome: Outcome, route: Route) -> bool:
        """Relatives of a failing case would mostly fail the same way, and hide whatever else is there."""
        return outcome.status is Status.PASSED and route is not Route.DYNAMO

    def _probe(self, case: Case, route: Route) -> Outcome:
        return self._runner.probe(case, route, screening=True, coverage=self._search.coverage)

    def _offer(self, offered: Waiting, outcome: Outcome) -> None:
        self._sample.offer(offered, {rewrite.name for rewrite in outcome.deferred} & self.under_test)

    def _replay(self, entry: entries.Entry) -> None:
        self._intake.replay(entry)

    def _compile(self, number: int, case: Case, aims: frozenset[str], earlier: Visit) -> None:
        case = for_compiling(case, self._runner.catalog.settings)
        outcome = self._probe(case, Route.COMPILE)
        visit = visit_of(case, outcome, Route.COMPILE, self._runner.catalog, self.under_test | aims, earlier)
        self._record(number, case, outcome, Route.COMPILE, visit)
        self._hand_over(failure_key(number, visit), case, outcome, Route.COMPILE)

    def _record(self, number: int, case: Case, outcome: Outcome, route: Route, visit: Visit) -> None:
        self._store.add_visit(number, visit, (outcome.variant or case, route) if outcome.failure else None)
        with self._lock:
            self._summary.count(visit)
            self._unhooked.update(rewrite.name for rewrite in outcome.fired if rewrite.name in self._stages)

    def _hand_over(self, number: int | None, case: Case, outcome: Outcome, route: Route) -> None:
        if outcome.failure:
            with self._lock:
                self._schedule.begin(threading.get_ident(), Work.TRIAGE)
            self._intake.receive(number, Failing(outcome.variant or case, outcome, route))

    def _revisit(self, number: int) -> None:
        case, route = self._store.failure(number)
        outcome = self._runner.probe(case, route)
        if outcome.failure is None and outcome.status is not Status.INCONCLUSIVE:
            self._store.settle(number, None)  # it does not fail again, and what it showed was not stored
        self._hand_over(number, case, outcome, route)
