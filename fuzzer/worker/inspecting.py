"""Compiles cases under the follower, to see what of torch each runs. No C++ is built."""

import contextlib
import math
import time

from fuzzer.model.decisions import Footprint
from fuzzer.model.outcomes import GIVEN_UP, Outcome
from fuzzer.model.requests import Inspect, Probe, Rehearse
from fuzzer.torch_internals.hooking import branches, custom
from fuzzer.torch_internals.hooking.recording import Recording
from fuzzer.torch_internals.running import cpp_batch, deadline, program, routes
from fuzzer.torch_internals.stages.footprints import Follower
from fuzzer.worker.judge import new_recording
from oracles import Status
from oracles.observation import observe


def footprints(request: Inspect) -> list[Footprint]:
    """A first compilation goes unseen, so that what torch does only once is in no footprint."""
    with contextlib.suppress(Exception):
        _compile(request.probes[0], new_recording(request.probes[0]), builds=False)
    found = []
    for probe in request.probes:
        recording = new_recording(probe)
        recording.observer = follower = Follower()
        try:
            _compile(probe, recording, request.builds)
        except Exception as error:
            follower.note_error(error)
        follower.note_code(recording.code)
        found.append(follower.footprint)
    return found


def rehearse(request: Rehearse) -> Outcome:
    """Inconclusive if it raises, since it takes a judgement to tell whose error that is."""
    probe, recording, status, detail = request.probe, new_recording(request.probe), Status.PASSED, ""
    began = time.process_time()
    with contextlib.ExitStack() as stack:
        if probe.tracing:
            stack.enter_context(branches.traced(recording, probe))
        if probe.is_interpreted and not request.launches:
            from fuzzer.torch_internals.interpreting.kernel import unlaunched  # it needs Triton

            stack.enter_context(unlaunched())
        cut_off = stack.enter_context(deadline.after(math.inf if request.limit is None else request.limit))
        try:
            _compile(probe, recording, builds=False)
        except Exception:
            status = Status.INCONCLUSIVE
    if cut_off.is_set():
        status, detail = Status.INCONCLUSIVE, GIVEN_UP
    return Outcome(
        status,
        detail=detail,
        fired=tuple(recording.fired),
        branches=frozenset(recording.branches),
        digest=recording.digest(),
        code=tuple(recording.code) if probe.keeps_code else (),
        decisions=tuple(recording.decisions),
        nearby=frozenset(recording.nearby),
        seconds=time.process_time() - began,
    )


def _compile(probe: Probe, recording: Recording, builds: bool) -> None:
    custom.load_all(probe.custom)
    case = probe.case
    with (
        contextlib.nullcontext() if builds else cpp_batch.unbuilt(),
        program.precision_of(case),
        routes.compiler(probe, program.function_of(case), recording) as compiled,
    ):
        for call in range(len(case.later_calls) + 1):
            observe(program.under_autocast(case, compiled), program.input_maker(case, call)(), case.training)
