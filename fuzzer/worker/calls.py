"""Compares all the calls of a case.

Generated code gets its inputs between guard bytes. A read of those gives NaN or -1, and a write to them is seen.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuzzer.model.case import Case, storage_sizes
from fuzzer.model.operators import draws_alike, name_of
from fuzzer.model.outcomes import TOO_COSTLY
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route
from fuzzer.model.source import GUARD_BYTE
from fuzzer.torch_internals.running import program
from fuzzer.worker.oracle_time import OracleTime
from oracles import Kind, Status, Verdict
from oracles.differential import compare_metered
from oracles.observation import observe
from oracles.verdict import NUMERIC, PASSED

Function = Callable[..., Any]
MAX_GUARDED_ELEMENTS = 1 << 22


def compare_probe(
    probe: Probe, eager: Function, compiled: Function, oracle_time: OracleTime
) -> tuple[Verdict, int, bool]:
    """`compare`, and whether it takes guard bytes to show the failure."""
    case, guards = probe.case, list[Tensor]()
    if not probe.compares:
        with contextlib.suppress(Exception):  # the comparison tells whose error it is
            observe(compiled, program.input_maker(case)(), case.training)
            return PASSED, 0, False
    if not is_guarded(probe):
        return *compare(case, eager, compiled, oracle_time), False
    verdict, call = compare(case, eager, compiled, oracle_time, guards)
    if verdict.kind in NUMERIC:
        is_plain = probe.only is None and not probe.without  # no other is reported
        if is_plain and not compare(case, eager, compiled, oracle_time)[0].failed:
            return dataclasses.replace(verdict, detail=f"between guard bytes, {verdict.detail}"), call, True
    elif verdict.status in (Status.PASSED, Status.INCONCLUSIVE) and not _are_intact(guards):
        guards.clear()
        observe(eager, program.input_maker(case, 0, guards)(), case.training)
        if _are_intact(guards):
            return Verdict(Status.FAILED, Kind.MUTATION, "it writes outside the storage of an input"), 0, True
        verdict = Verdict(Status.INCONCLUSIVE, detail="eager writes outside the storage of an input")
    return verdict, call, False


def compare(
    case: Case, eager: Function, compiled: Function, oracle_time: OracleTime, guards: list[Tensor] | None = None
) -> tuple[Verdict, int]:
    """The verdict on all calls, and the number of the one that failed."""
    result = PASSED
    for call in range(len(case.later_calls) + 1):
        if oracle_time.is_used_up:
            return Verdict(Status.INCONCLUSIVE, detail=TOO_COSTLY), 0
        inputs = program.input_maker(case, call, guards)
        verdict = compare_metered(eager, compiled, inputs, case.training, oracle_time.spending(), draws_alike(case))
        if verdict.failed:
            return dataclasses.replace(verdict, detail=f"in call {call + 1}, " * bool(call) + verdict.detail), call
        if verdict.status is Status.INVALID:
            return result if call else verdict, 0
        if verdict.status is Status.INCONCLUSIVE:
            result = verdict
    return result, 0


def is_guarded(probe: Probe) -> bool:
    """The interpreter checks every address itself. A storage between guards cannot grow."""
    if probe.route is not Route.COMPILE or probe.is_interpreted:
        return False
    case = probe.case
    resizes = any(name_of(node).startswith(("resize", "set_")) or "out" in node.kwargs for node in case.nodes)
    return not resizes and sum(storage_sizes(case.inputs).values()) <= MAX_GUARDED_ELEMENTS


def _are_intact(guards: list[Tensor]) -> bool:
    places = {guard.device for guard in guards}
    return all(bool((torch.cat([g for g in guards if g.device == place]) == GUARD_BYTE).all()) for place in places)
