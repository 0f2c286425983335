"""Decides, for each compiled call of a running program, whether and against what it is judged."""

import contextlib
import gc
import inspect
import os
import sys
import threading
import traceback
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fuzzer.model.transcript import Transcript
from fuzzer.torch_internals.capturing import eager_state
from fuzzer.torch_internals.capturing.eager_state import Switches
from fuzzer.torch_internals.capturing.interception import Compiled, Form, Function, intercepting
from fuzzer.torch_internals.running import poison
from fuzzer.worker.capture.collector import Collector, Sighting
from fuzzer.worker.live import failures, twins
from fuzzer.worker.live.backward import Backward, Flow
from fuzzer.worker.live.comparison import CallComparison
from fuzzer.worker.live.conversation import Alone, Conversation
from fuzzer.worker.live.holders import is_library
from fuzzer.worker.live.sampling import Sampler
from fuzzer.worker.live.score import Reporter, Score
from fuzzer.worker.live.snapshot import Snapshot, Unrepeatable
from fuzzer.worker.live.storages import EarlierResults
from oracles import Kind, Status, Verdict

MAX_WRONG_CALLS = 3  # of one function; later ones would say the same
MAX_COPIES = 8  # so many results are watched for an update
_OVERRUN = "generated code writes past the end of a buffer"
_OVERWRITES = "it overwrites the result of an earlier call"


@dataclass
class _Site:
    """What is known of one compiled function, graph or package. `obstacle` says why eager cannot run it."""

    sampler: Sampler = field(default_factory=Sampler)
    results: EarlierResults = field(default_factory=EarlierResults)
    calls: int = 0
    wrong: int = 0
    obstacle: str = ""
    is_judged: bool = False
    has_twin: bool = False


@dataclass
class _Call:
    """A compiled call that is running. With a `comparison` it is being judged, and so is all that it calls."""

    compiled: Compiled
    site: _Site
    name: str
    outer: "_Call | None"
    conversation: Conversation
    comparison: CallComparison | None = None
    is_judged: bool = False
    sightings: list[Sighting] = field(default_factory=list)
    drawing: list[tuple[Sighting, set[int]]] = field(default_factory=list)
    has_drawn: bool = False
    has_overrun: bool = False

    def chain(self) -> Iterator["_Call"]:
        yield self
        yield from self.outer.chain() if self.outer else ()

    @property
    def judging(self) -> "_Call | None":
        return next((each for each in self.chain() if each.comparison), None)

    @property
    def is_inside_graph(self) -> bool:
        """A graph stands for all that it calls."""
        return self.outer is not None and self.outer.compiled.form is not Form.FUNCTION

    @property
    def is_valid(self) -> bool:
        return any(each.comparison and each.comparison.eager.error is None for each in self.chain())


class _Thread(threading.local):
    call: _Call | None = None


class Session:
    """Listens to the hooks. Nothing that goes wrong in it reaches the program."""

    compiles = True

    def __init__(self, collector: Collector, reporter: Reporter | None = None) -> None:
        self._transcript, self._collector, self._score = collector.transcript, collector, Score(collector, reporter)
        self._sites = weakref.WeakKeyDictionary[Compiled, _Site]()
        self._thread, self._lock, self._process = _Thread(), threading.RLock(), os.getpid()
        self._twins: list[tuple[Sighting, set[int]]] = []
        self._copies: deque[tuple[str, str, torch.Tensor, object]] = deque()
        self._unjudged: dict[Compiled, str] = {}
        self._named = Counter[str]()  # the calls so far, by the name of what was called
        self._is_open, self._has_reset = True, False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with intercepting(self), poison.poisoned():
            yield

    def on_graph(self, compiled: Compiled, examples: Sequence[Any]) -> None:
        if os.getpid() == self._process:
            self._collector.on_graph(compiled, examples)
            self._score.report()

    def on_call(self, compiled: Compiled, real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if os.getpid() != self._process:
            return real(*args, **kwargs)
        site = self._sites.setdefault(compiled, _Site())
        site.calls += 1
        self._named[compiled.name] += 1
        conversation = Conversation(f"{compiled.name}/{self._named[compiled.name]}")
        call = _Call(
            compiled, site, f"call {site.calls} of {compiled.name}{_caller()}", self._thread.call, conversation
        )
        self._transcript.calls += call.outer is None
        if eager_state.is_tracing():
            if compiled.is_graph and not (site.is_judged or call.judging or call.is_inside_graph):
                self._unjudged[compiled] = f"{compiled.name} ran only under a transform or a capture, unjudged"
            return self._run(call, real, args, kwargs)
        # Eager borrows the program's state, which another thread's compiled call must not see or change.
        with self._lock if not (site.obstacle or eager_state.is_in_backward()) else contextlib.nullcontext():
            switches = Switches.current()
            with self._score.own_work(call.name), contextlib.closing(call.conversation):
                self._before(call, args, kwargs, switches)
            if not site.obstacle:
                return self._run(call, real, args, kwargs)
        return self._run(call, real, args, kwargs)

    def finish(self, error: BaseException | None = None) -> None:
        """With the exception that ended the program, if any."""
        if isinstance(error, Exception) and failures.is_compilers(error) and not self._transcript.wrong:
            codes = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
            if Session._run.__code__ not in codes:
                self._score.record("compiled code outside a call", failures.of_exception(error))
                self._transcript.suspect_last_graph()
        self._judge_copies(0)
        while self._twins:
            sighting, written = self._twins.pop(0)
            gc.collect()  # the program's gradients may be gone by now
            self._score.running(name := f"{sighting.compiled.name}, compiled again without dropout")
            with self._score.own_work(name):
                verdict = twins.judge_twin(sighting, written)
                if verdict.failed:
                    self._collector.add(sighting, suspect=True)
                self._score.record(name, verdict)
            self._score.running("")

    def close(self) -> Transcript:
        """Gradients that are asked for from now on are not judged."""
        self._is_open = False
        late = (f"{sighting.compiled.name} draws random numbers, and ran too late" for sighting, _ in self._twins)
        for reason in (*self._unjudged.values(), *late):
            self._score.doubt(reason)
        return self._transcript

    def _before(self, call: _Call, args: tuple[Any, ...], kwargs: dict[str, Any], switches: Switches) -> None:
        compiled, site, judging = call.compiled, call.site, call.judging
        if compiled.form is Form.INDUCTOR_GRAPH:
            self._collector.on_call(sighting := Sighting(compiled, args, switches))
            if site.calls == 1:
                self._score.report()
            if judging and judging.comparison:
                judging.sightings.append(sighting.kept(judging.comparison.snapshot))
        if call.is_inside_graph:
            if judging:
                self._mark_judged(call)
            return
        is_new = site.sampler.is_new((args, kwargs)) or not site.is_judged
        if judging and judging.comparison and judging.comparison.eager.shows_all:
            self._mark_judged(call)
            return
        thinned = [each.site for each in list(call.chain())[1:] if not (each.site.obstacle or each.comparison)]
        if (site.sampler.is_due() and not thinned) or is_new or judging:
            for each in thinned:
                each.sampler.take_next()
            if not site.obstacle and site.wrong < MAX_WRONG_CALLS:
                self._rehearse(call, args, kwargs, switches)

    def _rehearse(self, call: _Call, args: tuple[Any, ...], kwargs: dict[str, Any], switches: Switches) -> None:
        compiled, site = call.compiled, call.site
        try:
            if compiled.reference is None:
                raise Unrepeatable("there is nothing to compare it with")
            if compiled.form is Form.FUNCTION and switches.has_dispatch_modes:
                raise Unrepeatable("it runs under a dispatch mode")
            names = _parameter_names(compiled.reference, len(args), kwargs)
            snapshot = Snapshot(compiled.reference, args, kwargs, names, switches)
            call.comparison = CallComparison(snapshot, compiled.form, call.conversation)
            site.sampler.watch(snapshot)
            site.results.before_call()
            self._mark_judged(call)
        except Unrepeatable as reason:
            if isinstance(reason, Alone) and site.is_judged:  # only on this rank does the call have something new
                return
            site.obstacle = str(reason)
        if site.obstacle and compiled.form is Form.FUNCTION and compiled.reference is not None:
            self._score.note(f"{compiled.name} was judged by its graphs, and not as you wrote it: {site.obstacle}")
        elif site.obstacle:
            self._score.doubt(f"{compiled.name} was not judged: {site.obstacle}")
        needs_graphs = call.comparison is None or call.comparison.eager.has_drawn
        if compiled.predates and needs_graphs and not self._has_reset:
            self._has_reset = True
            torch.compiler.reset()

    def _run(self, call: _Call, real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first, self._thread.call = eager_state.next_node_number(), call
        self._score.running((call.judging or call).name, call.is_valid)
        try:
            try:
                with self._watching_draws(call, args), _watching_memory(call):
                    result = real(*args, **kwargs)
            finally:
                self._thread.call = outer = call.outer
                self._score.running((outer.judging or outer).name if outer else "", bool(outer and outer.is_valid))
        except Exception as error:
            if call.comparison and not call.is_valid:
                self._count(call)  # both refuse it
            elif call.comparison or (call.outer is None and failures.is_compilers(error)):
                with self._score.own_work(call.name):
                    self._conclude(call, failures.of_exception(error))
            raise
        if call.comparison:
            numbers = range(first, eager_state.next_node_number())
            with self._score.own_work(call.name):
                self._judge(call, call.comparison, result, numbers)
        return result

    @contextlib.contextmanager
    def _watching_draws(self, call: _Call, args: tuple[Any, ...]) -> Iterator[None]:
        """For the outermost graph of a call that is judged, and that draws in eager."""
        judging, sighting = call.judging, None
        is_outermost = call.compiled.form is not Form.FUNCTION and not call.is_inside_graph
        draws = judging and judging.comparison and judging.comparison.eager.has_drawn
        if not (judging and draws and is_outermost) or eager_state.is_tracing():
            yield
            return
        switches, versions = Switches.current(), eager_state.versions_of(args)
        if not call.site.has_twin and call.compiled.backend:
            with self._score.own_work(call.name):
                sighting = Sighting(call.compiled, args, switches).kept()
        yield
        if call.compiled.form is Form.PACKAGE or not eager_state.are_equal(
            switches.generators, eager_state.generator_states()
        ):
            for each in call.chain():
                each.has_drawn = True
        if sighting:
            written = {i for i, version in enumerate(eager_state.versions_of(args)) if version != versions[i]}
            judging.drawing.append((sighting, written))

    def _judge(self, call: _Call, comparison: CallComparison, result: Any, numbers: range) -> None:
        try:
            verdict = comparison.of_result(result, call.has_drawn)
        except Unrepeatable as reason:
            verdict, call.site.obstacle = Verdict(Status.INCONCLUSIVE, detail=str(reason)), str(reason)
        overwrites = call.site.results.were_overwritten(result, comparison.snapshot.storages)
        if not verdict.failed and (harm := _OVERRUN if call.has_overrun else _OVERWRITES * overwrites):
            verdict = Verdict(Status.FAILED, Kind.MUTATION, harm, outline=harm)
        self._conclude(call, verdict)
        roots, comparison.roots = comparison.roots, {}
        self._copies += [(call.name, k, x, eager_state.versions_of([x])) for k, x in comparison.copies.items()]
        comparison.copies = {}
        self._judge_copies(MAX_COPIES)
        if comparison.is_random:
            self._plan_twins(call)
        call.drawing = []
        if roots and not verdict.failed:
            name = f"the backward pass of {call.name}"

            def on_flow(flow: Flow) -> None:
                self._transcript.gradients = True
                if self._is_open and not comparison.is_random:
                    with self._score.own_work(name):
                        self._judge_flow(name, call, comparison, flow)

            def on_node(starts: bool) -> None:
                self._score.running(name if starts else "", starts)

            Backward(roots, list(comparison.snapshot.tensors.values()), numbers, on_flow, on_node)

    def _judge_copies(self, kept: int) -> None:
        while len(self._copies) > kept:
            name, label, tensor, version = self._copies.popleft()
            if eager_state.versions_of([tensor]) != version:
                harm = f"{label} is a copy where eager gives a view, and the program updates it"
                self._score.record(name, Verdict(Status.FAILED, Kind.ALIAS, harm, outline=harm))

    def _plan_twins(self, call: _Call) -> None:
        self._score.note(f"{call.compiled.name} draws random numbers, so its graphs were also compiled without dropout")
        for sighting, written in call.drawing:
            if not (own := self._sites[sighting.compiled]).has_twin:
                own.has_twin = True
                self._twins.append((sighting, written))
        if call.compiled.form is Form.PACKAGE:
            self._score.doubt(f"{call.compiled.name} draws random numbers")

    def _judge_flow(self, name: str, call: _Call, comparison: CallComparison, flow: Flow) -> None:
        if isinstance(flow, str):
            verdict = Verdict(Status.INCONCLUSIVE, detail=f"its gradients cannot be followed: {flow}")
        else:
            verdict = comparison.of_gradients(*flow)
        self._record(name, call, verdict)

    def _conclude(self, call: _Call, verdict: Verdict | None) -> None:
        if verdict is not None:
            if verdict.status is not Status.INCONCLUSIVE or verdict.is_noise:
                self._count(call)
            self._record(call.name, call, verdict)

    def _record(self, name: str, call: _Call, verdict: Verdict) -> None:
        call.site.wrong += verdict.failed
        self._transcript.inexact |= bool(call.comparison and call.comparison.inexact)
        self._score.record(name, verdict, call.sightings, call.comparison.snapshot if call.comparison else None)
        if verdict.kind in (Kind.CRASH, Kind.RECURSION):  # the graph may never have run
            self._transcript.suspect_last_graph()

    def _count(self, call: _Call) -> None:
        *_, outermost = call.chain()
        self._transcript.judged += not outermost.is_judged
        outermost.is_judged = True

    def _mark_judged(self, call: _Call) -> None:
        call.site.is_judged = True
        self._unjudged.pop(call.compiled, None)


def _watching_memory(call: _Call) -> contextlib.AbstractContextManager[None]:
    compiled, judging = call.compiled, call.judging
    if compiled.form is Form.PACKAGE or (compiled.setup and compiled.setup.settings.get("cpp_wrapper")):
        return poison.poisoned_heap()
    if judging and compiled.form is Form.INDUCTOR_GRAPH:
        return poison.fenced(lambda: setattr(judging, "has_overrun", True))
    return contextlib.nullcontext()


def _caller() -> str:
    frame: Any = sys._getframe()
    while frame and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    rank = f" on rank {torch.distributed.get_rank()}" if eager_state.world_size() > 1 else ""
    return f" ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}){rank}" if frame else rank


def _parameter_names(function: Any, count: int, taken: dict[str, Any]) -> list[str]:
    owner = getattr(function, "__self__", function)
    try:
        parameters = inspect.signature(owner.forward if isinstance(owner, torch.nn.Module) else function).parameters
    except (TypeError, ValueError):
        parameters = {}  # type: ignore[assignment]
    own = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD and name not in taken]
    return [own[i] if i < len(own) else f"argument {i}" for i in range(count)]
