"""Keeps the verdicts on a running program, and keeps our own work and errors away from it."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Protocol

from fuzzer.model.transcript import Transcript, WrongCall
from fuzzer.torch_internals.capturing import eager_state
from fuzzer.torch_internals.capturing.interception import unheard
from fuzzer.worker.capture.collector import Collector, Sighting
from fuzzer.worker.live.snapshot import Snapshot, Unrepeatable
from oracles import Kind, Status, Verdict
from oracles.differential import describe
from oracles.verdict import PASSED

MAX_DOUBTS = 20


class Reporter(Protocol):
    """Is told what would be lost if the process died."""

    def changed(self, transcript: Transcript) -> None:
        """After each verdict, and each graph that is captured."""

    def running(self, name: str, is_valid: bool = False) -> None:
        """Compiled code starts or, with no name, has ended. It `is_valid` if eager has run it."""


class Score:
    def __init__(self, collector: Collector, reporter: Reporter | None) -> None:
        self.transcript, self._collector, self._reporter = collector.transcript, collector, reporter

    def report(self) -> None:
        if self._reporter:
            self._reporter.changed(self.transcript)

    def running(self, name: str, is_valid: bool = False) -> None:
        if self._reporter:
            self._reporter.running(name, is_valid)

    def record(
        self, name: str, verdict: Verdict | None, sightings: Sequence[Sighting] = (), before: Snapshot | None = None
    ) -> None:
        """`sightings` are the graphs that the call ran, on what the program held `before` it."""
        if verdict is None:
            return
        if verdict.is_noise:
            self.note("some results are mostly rounding noise, in eager too, so only a gross error would show there")
            verdict = PASSED
        if verdict.failed:
            outline, detail = (f"{name}: {text}" for text in (verdict.outline or verdict.kind, verdict.detail))
            self.transcript.wrong.append(WrongCall(verdict.kind or Kind.VALUES, outline, detail))
        elif verdict.status is not Status.PASSED:
            self.doubt(f"{name} got no verdict: {verdict.outline or verdict.detail}")
        self.report()
        if sightings and (verdict.status is not Status.PASSED or self._collector.keeps_all):
            with before.revisited() if before else contextlib.nullcontext():
                for sighting in sightings:
                    self._collector.add(sighting, suspect=verdict.status is not Status.PASSED)
            self.report()

    def doubt(self, text: str) -> None:
        if text not in self.transcript.doubts and len(self.transcript.doubts) < MAX_DOUBTS:
            self.transcript.doubts.append(text)
            self.report()

    def note(self, text: str) -> None:
        if text not in self.transcript.notes:
            self.transcript.notes.append(text)

    @contextlib.contextmanager
    def own_work(self, name: str) -> Iterator[None]:
        """An error of ours leaves a call without a verdict, and the program goes on."""
        try:
            with warnings.catch_warnings(action="ignore"), unheard(), eager_state.apart_from_program():
                yield
        except (Exception, Unrepeatable) as error:
            self.doubt(f"{name} could not be judged: {describe(error)}")
