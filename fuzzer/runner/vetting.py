"""Keeps the machine's troubles from being taken for a case's.

A failure that a broken toolchain could explain is believed only if a trivial program compiles right after it.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from fuzzer.model.errors import InputError, WorkerLost
from fuzzer.model.outcomes import Origin, Outcome
from fuzzer.model.requests import Probe, ProveToolchain, Request
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import is_gpu
from oracles import Kind, Status

Run = Callable[[Request[Any], bool], Any]
_SHORTAGE = re.compile(
    r"(CUDA|HIP)( error:)? out of memory|_STATUS_ALLOC_FAILED|busy or unavailable"
    r"|\[Errno \d+\] (No space left|Disk quota exceeded|Cannot allocate memory|Too many open files|Resource temp)"
)
_ABOUT_CPP = re.compile(r"CppCompileError|InvalidCxxCompiler")


class Vetting:
    def __init__(self) -> None:
        # Crashes that a sound machine has shown. Shrinking meets each again and again.
        self._believed: set[str] = set()

    def probe(self, run: Run, probe: Probe, fresh: bool) -> Outcome:
        """The probe's outcome, or InputError with the cause if the machine cannot give one. `run` is on one machine."""
        outcome, doubted = self._attempt(run, probe, fresh)
        if doubted:  # the trouble may have passed before the trial
            first, (outcome, _) = outcome, self._attempt(run, probe, fresh)
            if (complaint := _complaint(outcome)) and complaint == _complaint(first):
                self._believed.add(complaint)
        if shortage := _shortage(outcome):
            detail = f"the machine ran short: {shortage}"
            return dataclasses.replace(outcome, status=Status.INCONCLUSIVE, failure=None, detail=detail)
        return outcome

    def _attempt(self, run: Run, probe: Probe, fresh: bool) -> tuple[Outcome, bool]:
        """An outcome, and whether it has to repeat before it is believed."""
        compiles, device = probe.route is Route.COMPILE, probe.case.device
        try:
            outcome: Outcome = run(probe, fresh)
        except WorkerLost as lost:
            if compiles and not lost.note:
                _prove(run, device)
            raise
        failure = outcome.failure
        if _shortage(outcome):
            if compiles or is_gpu(device):
                _prove(run, device)
            return outcome, True
        if compiles and outcome.status is Status.INVALID and not probe.valid_only:
            _prove(run, device)  # or a case that the compiler wrongly accepts would look refused
        if not (compiles and failure and failure.kind is Kind.CRASH) or failure.origin is Origin.EAGER:
            return outcome, False
        if (in_cpp := _complaint(outcome)) in self._believed:
            return outcome, False
        if in_cpp or failure.origin is Origin.GENERATED_CODE:
            _prove(run, "cpu" if in_cpp else device)
            return outcome, True
        if failure.inside or failure.detail in self._believed:
            return outcome, False
        sound = _prove(run, device)
        if sound:
            self._believed.add(failure.detail)
        return outcome, not sound


def _complaint(outcome: Outcome) -> str | None:
    """What the C++ compiler said, without the numbers that change as a case shrinks."""
    detail = outcome.failure.detail if outcome.failure else ""
    return re.sub(r"\d+", "", detail) if _ABOUT_CPP.search(detail) else None


def _shortage(outcome: Outcome) -> str | None:
    detail = outcome.failure.detail if outcome.failure else outcome.detail
    return detail if _SHORTAGE.search(detail) else None


def _prove(run: Run, device: str) -> bool:
    """Whether the first trial succeeded. The second has a new worker, since a case can leave its own unusable."""
    trial = ProveToolchain(device, afresh=True)
    try:
        run(trial, False)
    except (InputError, WorkerLost):
        prove_toolchain(run, trial, fresh=True)
        return False
    return True


def prove_toolchain(run: Run, trial: ProveToolchain, fresh: bool = False) -> None:
    try:
        run(trial, fresh)
    except WorkerLost as lost:
        raise InputError(f"even a trivial program cannot be compiled for {trial.device}: {lost.reason}") from None
