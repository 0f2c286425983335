"""A campaign: one thread for each worker takes the next thing to do, until the time or the cases are used up."""

import dataclasses
import functools
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fuzzer.campaign import guidance
from fuzzer.campaign.compile_sample import Waiting
from fuzzer.campaign.intake import Intake
from fuzzer.campaign.referee import Referee, Setting, Task
from fuzzer.campaign.schedule import Schedule, Work
from fuzzer.campaign.store import failure_key
from fuzzer.model import entries, storage
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError, Stopped
from fuzzer.model.outcomes import Outcome
from fuzzer.model.requests import CountBranches
from fuzzer.model.routes import Level, Route
from fuzzer.model.summary import PassCounts, Summary, Visit, visit_of
from fuzzer.sources.kernel_settings import for_compiling
from fuzzer.triage.faults import Failing
from fuzzer.triage.reduction import Effort
from oracles import Status

RELATIVES_SHARE, NAMED_RELATIVES_SHARE = 0.15, 0.65
COUNTING_SECONDS = 4.0
IDLE_SECONDS = 0.02
MAX_OWN_FAULTS = 5
LEAST_BATCH = 10


class _Pick(NamedTuple):
    position: int
    parent: guidance.Genome | None
    has_lead: bool


class Campaign:
    def __init__(self, setting: Setting, referee: Referee) -> None:
        runner, plan, store = setting.runner, setting.plan, setting.store
        self._runner, self._plan, self._search, self._root, self._store = runner, plan, plan.search, setting.root, store
        self._referee, self._investigator, self.under_test = referee, referee.investigator, setting.mixer.under_test
        self._investigator.replays.on_trial = self._book_replay
        self._intake = Intake(self._investigator, store, self.under_test, referee.is_exclusive, bounded=plan.is_limited)
        self._summary = Summary(torch=runner.catalog.torch)
        self._stages, self._unhooked = {name for name, t in runner.catalog.targets.items() if t.stage}, set[str]()
        self._done: set[int] = set()
        for number, visit in store.visits():
            self._summary.count(visit)
            self._done.add(number)
        self._untriaged = deque(store.untriaged())
        self._guidance = self._restored_guidance(setting.names_passes)
        self._position = 0
        self._schedule = Schedule(setting.started, plan.seconds, referee.shares)
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._errors: list[BaseException] = []
        self._own_faults: list[Exception] = []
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
        """Stop the workers. Raises what ended a thread, or a fault of ours if the run is otherwise green."""
        self._runner.executor.stop()
        for thread in self._threads:
            thread.join()
        self._referee.save()
        if self._errors:
            raise self._errors[0]
        if self._search.guided:
            storage.write_text(self._root / guidance.FILE, msgspec.json.encode(self._guidance.memory).decode())
        if self._own_faults and not self._count_red():
            raise self._own_faults[0]

    def summary(self, complete: bool = False) -> Summary:
        with self._lock, self._investigator.lock:
            cases = replace(self._summary.cases)
            summary = replace(
                self._summary,
                cases=cases,
                passes=dict(self._summary.passes),
                gaps=dict(self._summary.gaps),
                sources=dict(self._summary.sources),
                findings=self._referee.findings(),
            )
            summary.warnings = [
                f"{stage} changed graphs outside the hooked passes; that is judged, but cannot be switched off"
                for stage in sorted(self._unhooked)
            ]
            summary.warnings += [
                f"a fault in fusefuzz cost some cases: {''.join(traceback.format_exception(error)[-2:])}"
                for error in self._own_faults
            ]
            summary.work = {work.value: round(seconds, 1) for work, seconds in self._schedule.account().items()}
        if complete:
            cases.elsewhere, cases.untriaged = self._store.count_elsewhere(), len(self._store.untriaged())
            self._referee.complete(summary)
        return summary

    def _restored_guidance(self, exclusive: bool) -> guidance.Guidance:
        own = self._root / guidance.FILE
        path = own if own.exists() else self._plan.guidance
        share = (NAMED_RELATIVES_SHARE if exclusive else RELATIVES_SHARE) * self._search.guided
        memory = guidance.Memory.read(path) if path else guidance.Memory()
        return guidance.Guidance(share, memory, exclusive, self._referee.temper)

    def _book_replay(self, seconds: float) -> None:
        """An entry is replayed once in a run, whether its turn comes or a failure calls for it first."""
        with self._lock:
            self._schedule.lend(threading.get_ident(), Work.CORPUS, seconds)

    def _count_red(self) -> int:
        """The causes that fail the run."""
        return len({finding.cause for finding in self._referee.findings() if finding.fails_run and finding.count > 0})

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
                except (Stopped, InputError, OSError):
                    raise
                except Exception as error:  # one odd case is not to cost all the others
                    self._own_faults.append(error)
                    if len(self._own_faults) >= MAX_OWN_FAULTS:
                        raise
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
        ready = {
            Work.SEARCH: self._is_searching() and self._guidance.is_ready(self._position),
            Work.TRIAGE: self._untriaged or self._intake.has_ready(),
            Work.CORPUS: self._referee.entries,
            Work.COMPILE: self._referee.sample.is_ready(self._least_batch()),
        }
        return {work for work, waits in ready.items() if waits}.union(self._referee.ready())

    def _is_searching(self) -> bool:
        return self._plan.cases is None or self._position < self._plan.cases

    def _task(self, work: Work) -> Callable[[], None] | None:
        match work:
            case Work.SEARCH:
                builds = self._search.level is Level.COMPILE and "cpu" in self._search.selection.devices
                picks = [self._pick()]
                while builds and len(picks) < self._batch_size() and Work.SEARCH in self._ready():
                    picks.append(self._pick())
                return functools.partial(self._screen, picks)
            case Work.TRIAGE:
                if pending := self._intake.take():
                    effort = Effort(1, self._schedule.shrink_seconds, until=self._schedule.latest_end)
                    return functools.partial(self._intake.investigate, pending, effort)
                return functools.partial(self._revisit, self._untriaged.popleft()) if self._untriaged else None
            case Work.CORPUS:
                return functools.partial(self._replay, self._referee.entries.popleft())
            case Work.COMPILE:
                taken = self._referee.sample.take(self._least_batch(), self._batch_size())
                return functools.partial(self._compile, taken)
        task = self._referee.task(work, self._search.number(self._position), self._schedule.shrink_seconds)
        return functools.partial(self._adopt, task) if task else None

    def _adopt(self, task: Task) -> None:
        for finding in task():
            self._intake.adopt(finding)

    def _pick(self) -> _Pick:
        position, self._position = self._position, self._position + 1
        return _Pick(position, self._guidance.parent(self._search.seed, position), self._guidance.has_lead(position))

    def _batch_size(self) -> int:
        """The workers share the cases that may be under way, which are few in a short run."""
        most = self._schedule.batch_size if self._referee.sample.batches else 1
        at_once = min(self._plan.cases or math.inf, self._guidance.lag(self._position))
        return min(most, math.ceil(at_once / len(self._threads)))

    def _least_batch(self) -> int:
        return min(self._batch_size(), LEAST_BATCH) if self._is_searching() else 1

    def _screen(self, picks: Sequence[_Pick]) -> None:
        """Only at the compile level are there several."""
        search, catalog, began = self._search, self._runner.catalog, time.monotonic()
        try:
            drawn = [self._referee.case(search.number(pick.position), pick.parent, pick.has_lead) for pick in picks]
            if search.level is Level.COMPILE:
                cases, route = [for_compiling(made.case, catalog.settings) for made in drawn], Route.COMPILE
            else:
                with self._lock:
                    cases, route = [made.case for made in drawn], self._referee.first_route(drawn[0])
            outcomes = list(self._referee.probe_all(cases, route))
        except Exception:
            with self._lock:
                for pick in picks:  # later cases wait for what these have taught
                    self._guidance.learn(pick.position, None, ())
            raise
        seconds = round((time.monotonic() - began) / len(picks), 3)
        for pick, made, case, outcome in zip(picks, drawn, cases, outcomes, strict=True):
            number, sought = search.number(pick.position), self.under_test | made.aims
            visit = replace(visit_of(case, outcome, route, catalog, sought), source=made.source, seconds=seconds)
            self._record(number, case, outcome, route, visit)
            with self._lock:
                lesson = self._referee.lesson(dataclasses.replace(made, case=case), outcome, route, seconds)
                self._guidance.learn(pick.position, *lesson)
                if search.level is None:
                    self._referee.offer(Waiting(number, case, made.aims, visit), outcome)
        for pick, case, outcome in zip(picks, cases, outcomes, strict=True):
            self._hand_over(search.number(pick.position), case, outcome, route)

    def _replay(self, entry: entries.Entry) -> None:
        if failing := self._referee.replay(entry, self._intake):
            self._hand_over(None, failing.case, failing.outcome, failing.route)

    def _compile(self, taken: Sequence[Waiting]) -> None:
        catalog, failed = self._runner.catalog, []
        cases = [for_compiling(waiting.case, catalog.settings) for waiting in taken]
        for waiting, case, outcome in zip(taken, cases, self._referee.probe_all(cases, Route.COMPILE), strict=True):
            visit = visit_of(case, outcome, Route.COMPILE, catalog, self.under_test | waiting.aims, waiting.visit)
            self._record(waiting.number, case, outcome, Route.COMPILE, visit)
            failed += [(failure_key(waiting.number, visit), case, outcome)] * bool(outcome.failure)
        for key, case, outcome in failed:
            self._hand_over(key, case, outcome, Route.COMPILE)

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
