"""Judges one case: compiled against eager and, where kernels are suspect, eager against float64."""

import contextlib
import dataclasses
import errno
import functools
import itertools
import re
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from fuzzer.model import datasets
from fuzzer.model.case import Case
from fuzzer.model.operators import may_draw
from fuzzer.model.outcomes import GAP, IN_EAGER, Failure, Origin, Outcome
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import FAKE_CUDA, is_gpu
from fuzzer.torch_internals.hooking import branches, signs
from fuzzer.torch_internals.hooking.explanation import region_of
from fuzzer.torch_internals.hooking.journal import Journal
from fuzzer.torch_internals.hooking.recording import Recording
from fuzzer.torch_internals.interpreting.conditions import Conditions, OutOfBounds
from fuzzer.torch_internals.running import program, routes
from fuzzer.torch_internals.stages import scouting
from fuzzer.worker import activity, calls, crashes, device_gaps, explaining
from fuzzer.worker.kernel_checks import KernelChecks
from fuzzer.worker.oracle_time import OracleTime
from oracles import Kind, Status, Verdict
from oracles.differential import compare_with_float64, describe, root_cause
from oracles.observation import observe
from oracles.verdict import NUMERIC, PASSED

Function = Callable[..., Any]
FEW_NODES = 3
_DEPENDS_ON_DATA = re.compile("PendingUnbackedSymbolNotFound|DynamicOutputShapeException|DataDependentOutputException")
_NEEDS_A_GPU, _NEEDS_LOWERING = "a pass needs a real GPU", "the rewritten graph can only run as generated code"
VALIDATION_SHARE = 0.5  # of a probe's time limit, by when the search for the event at fault gives up


class Compiled(NamedTuple):
    """A case's function that Dynamo has compiled as a part of a batch, and what was recorded then."""

    function: Function
    recording: Recording


def new_recording(probe: Probe) -> Recording:
    recording = Recording(probe.only, probe.without, probe.route is Route.COMPILE, activity.write, Journal())
    if probe.scouts:
        recording.observer = scouting.scout(recording, has_symbols=probe.case.dynamic)
    return recording


def judge(probe: Probe, earlier: Compiled | None = None) -> Outcome:
    """Only Dynamo sets a compilation up for sizes that depend on data, and no list tells which calls have those."""
    outcome = _judge(probe, earlier)
    if probe.route < Route.DYNAMO and outcome.failure and _DEPENDS_ON_DATA.match(outcome.failure.detail):
        return _judge(dataclasses.replace(probe, route=Route.DYNAMO), None)
    is_hidden = probe.screening and outcome.detail.startswith(device_gaps.DIFFERS)
    if is_hidden and (part := device_gaps.comparable_part(probe.case)):
        rest = _judge(dataclasses.replace(probe, case=part), None)
        return dataclasses.replace(rest, variant=rest.variant or part) if rest.failure else outcome
    return outcome


def _announcing(eager: Function) -> Function:
    """A worker that dies in eager leaves IN_EAGER."""

    def call(*args: Any) -> Any:
        with activity.noting(IN_EAGER):
            return eager(*args)

    return call


def _judge(probe: Probe, earlier: Compiled | None) -> Outcome:
    case, began = probe.case, time.process_time()
    eager, recording = earlier or (program.function_of(case), new_recording(probe))
    if program.would_trip_a_gpu(case):
        return Outcome(Status.INVALID, detail="an index is out of range")
    if not program.keeps_contracts(case):
        return Outcome(Status.INVALID, detail="it breaks the rules of an operator, a collective or a `cond`")
    if probe.valid_only and not _runs(case, _announcing(program.in_eager(case, eager))):
        return Outcome(Status.INVALID)
    journal, seen = recording.journal, Counter[str]()
    assert journal is not None
    oracle_time = OracleTime(probe.seconds)
    with (
        program.precision_of(case),
        branches.traced(recording, probe) if probe.coverage or probe.tracing else contextlib.nullcontext(),
        routes.compiler(probe, eager, recording, in_batch=earlier is not None) as compiled,
        signs.gathered(seen) if probe.signs else contextlib.nullcontext(),
    ):
        eager, compiled = _announcing(program.in_eager(case, eager)), program.under_autocast(case, compiled)
        verdict, call, guarded = calls.compare_probe(probe, eager, compiled, oracle_time)
        variant, about_a_pass = None, bool(probe.only or probe.without or probe.valid_only or not probe.compares)
        in_eager = _broken_by_eager(verdict)
        if is_refused := _is_a_limit_of_eager(case, eager, verdict, call):
            refusal = Verdict(Status.INCONCLUSIVE, detail=f"eager refuses a valid program: {verdict.detail}")
            verdict = PASSED if call else refusal
        compare = functools.partial(calls.compare, eager=eager, compiled=compiled, oracle_time=oracle_time)
        checks, conditions = KernelChecks(case, compiled, compare), Conditions()
        if probe.is_interpreted and probe.compares and verdict.status is Status.PASSED and not is_refused:
            verdict, call, conditions = checks.failure() or (verdict, call, conditions)
        # Whether it may well be here for a decomposition, a lowering or a kernel.
        is_below = bool(recording.decisions) and (probe.route is Route.COMPILE or len(case.nodes) <= FEW_NODES)
        is_below = is_below or probe.thorough
        if verdict.status is Status.PASSED and probe.screening and (recording.fired or is_below) and not is_refused:
            is_dear = probe.is_interpreted and any(map(may_draw, case.nodes))  # each takes dozens of runs
            extremes = (other for other in datasets.extremes(case) if _runs(other, eager)) if probe.thorough else ()
            resized = (
                other for other in datasets.resized(case, recording.suspect_sizes) if _runs(other, eager, call=1)
            )
            for other in () if is_dear else itertools.chain(datasets.variants(case, is_below), extremes, resized):
                if program.keeps_contracts(other) and (found := compare(other))[0].failed:
                    (verdict, call), variant = found, other
                    break
        failure = _failure_of(verdict, probe, recording, guarded)
        if failure and probe.is_interpreted and failure.kind in NUMERIC:
            if variant:
                checks = KernelChecks(variant, compiled, compare)
            failure = dependence.of(failure) if (dependence := checks.dependence(conditions)) else failure
        gpu_is_lost = verdict.error is not None and crashes.is_gpu_fault(verdict.error)
        if failure and (probe.validates or failure.inside) and not gpu_is_lost:
            deadline = began + VALIDATION_SHARE * probe.seconds
            event = explaining.event_at_fault(probe, variant or case, call, failure, compiled, recording, deadline)
            failure = dataclasses.replace(failure, event=event)
            if probe.validates and not event and time.process_time() < deadline:
                diverged = explaining.first_divergence(probe, variant or case, call, failure, compiled, recording)
                failure = dataclasses.replace(failure, diverged=diverged)
        if reason := _no_verdict(verdict, failure, probe):
            verdict, failure = Verdict(Status.INCONCLUSIVE, detail=reason), None
            if reason.startswith((_NEEDS_A_GPU, _NEEDS_LOWERING)):  # its kernels may still tell
                recording.deferred |= recording.fired
        if not about_a_pass and (in_eager or (verdict.status is Status.PASSED and not is_refused)):
            failure = in_eager or _wrong_in_eager(case, eager, oracle_time)
        failure = failure or recording.broken_graph
    return Outcome(
        Status.FAILED if failure else verdict.status,
        failure,
        tuple(recording.fired),
        tuple(recording.deferred),
        verdict.detail,
        variant,
        recording.touched,
        *explaining.watched(journal.changes, case, probe.watch),
        frozenset(recording.branches),
        tuple((c.rewrite, frozenset(region_of(c, case))) for c in journal.changes) if probe.regions else (),
        digest=recording.digest() if probe.tracing else "",
        signs=dict(seen),
        code=tuple(recording.code) if probe.keeps_code else (),
        decisions=tuple(recording.decisions),
    )


def _no_verdict(verdict: Verdict, failure: Failure | None, probe: Probe) -> str | None:
    """Why what the oracles saw says nothing about torch."""
    if verdict.status is Status.PASSED:
        return routes.left_to_eager(probe.route)
    if probe.case.device == FAKE_CUDA and failure and (difference := device_gaps.difference(probe.case, failure)):
        return difference
    if verdict.error is None:
        return None
    if probe.case.device == FAKE_CUDA and verdict.failed and (gap := crashes.gap_of(verdict.error)):
        return GAP + gap if probe.is_interpreted else f"{_NEEDS_A_GPU}: {verdict.detail}"
    if failure is None or failure.kind is not Kind.CRASH:
        return None
    if crashes.needs_lowering(verdict.error):
        return _NEEDS_LOWERING
    declines = crashes.is_deliberate(verdict.error) and not (failure.event or failure.inside)
    return f"torch declines to compile it: {verdict.detail}" if declines else None


def _failure_of(verdict: Verdict, probe: Probe, recording: Recording, guarded: bool) -> Failure | None:
    if verdict.kind is None:
        return None
    raised = verdict.error if verdict.kind in (Kind.CRASH, Kind.RECURSION) else None
    failure = Failure(
        verdict.kind,
        verdict.detail,
        tolerance=verdict.tolerance,
        inside=recording.inside,
        origin=crashes.origin(raised, probe.route is Route.COMPILE),
        output=verdict.output,
        beyond_defaults=verdict.beyond_defaults,
        by_draws=verdict.by_draws,
        non_finite=verdict.non_finite,
        guarded=guarded,
    )
    if raised is None:
        return failure
    if isinstance(overrun := root_cause(raised), OutOfBounds) and (seen := overrun.seen):
        detail, origin = f"{overrun}: {seen.place}", Origin.GENERATED_CODE
        return Failure(Kind.OUT_OF_BOUNDS, detail, overrun.access, origin=origin, in_kernel=seen)
    if crashes.is_out_of_disk(raised):
        raise OSError(errno.ENOSPC, "No space left on device")
    return dataclasses.replace(
        failure,
        signature=crashes.signature(raised, recording.inside is not None, tuple(p.code.path for p in probe.custom)),
        traceback=crashes.traceback_text(raised),
        raised_in=None if recording.inside else crashes.raised_in_torch(raised),
    )


def _raised_in_eager(verdict: Verdict) -> BaseException | None:
    return verdict.error if verdict.status is Status.INVALID or verdict.kind is Kind.ACCEPTS_INVALID else None


def _broken_by_eager(verdict: Verdict) -> Failure | None:
    """A kernel of eager's that touches memory which it must not."""
    if (error := _raised_in_eager(verdict)) is None or not crashes.is_bad_access(error):
        return None
    return Failure(Kind.CRASH, f"eager raises {describe(error)}", Origin.EAGER, origin=Origin.EAGER)


def _is_a_limit_of_eager(case: Case, eager: Function, verdict: Verdict, call: int) -> bool:
    """Whether eager raises only since its kernel or library cannot take these operands. The compiler may run them."""
    if (error := _raised_in_eager(verdict)) is None or crashes.is_refusal_on_gpu(error):
        return False
    if crashes.is_gpu_fault(error):
        return True
    inputs = case.inputs_of_call(call)
    if any(spec.base for spec in inputs) or not any(spec.layout.offset for spec in inputs):
        return False  # eager rightly refuses some writes to inputs that overlap
    return _runs(case, eager, program.aligned, call)  # with other data, it might run for that reason


def _wrong_in_eager(case: Case, eager: Function, oracle_time: OracleTime) -> Failure | None:
    """GPU kernels, and kernels given misaligned operands, can be wrong on both sides alike.

    torch promises no more of its kernels than the default tolerances: some use float32 constants for float64.
    """
    if not (is_gpu(case.device) or any(spec.layout.offset for spec in case.inputs)):
        return None
    with oracle_time.spending():
        own = compare_with_float64(eager, program.input_maker(case), gradients=case.training)
    if own.kind is None or not own.beyond_defaults:
        return None
    detail = f"in eager, {own.detail}"
    return Failure(own.kind, detail, Origin.EAGER, own.tolerance, origin=Origin.EAGER, beyond_defaults=True)


def _runs(case: Case, eager: Function, prepared: Function = lambda tensor: tensor, call: int = 0) -> bool:
    try:
        observe(eager, list(map(prepared, program.input_maker(case, call)())), case.training)
    except Exception:
        return False
    return True
