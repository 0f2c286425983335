"""Runs a user's script in a worker, and collects the graphs that it hands to Inductor."""

import contextlib
import io
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

from fuzzer.case.model import Case
from fuzzer.passes import CustomPass

SCRIPT_SECONDS = 600.0


@dataclass(frozen=True)
class Captured:
    """`refusals` say why a graph is not among `cases`. `ending` says how the script ended, if not normally."""

    cases: tuple[Case, ...]
    custom: tuple[CustomPass, ...]
    refusals: tuple[str, ...]
    ending: str | None


@dataclass(frozen=True)
class CaptureScript:
    """A job, for a fresh worker. The graphs run in eager, so the script gets past any fault of the compiler."""

    path: Path
    seconds: float = SCRIPT_SECONDS

    def perform(self) -> Captured:
        from fuzzer.capture.collector import Collector
        from fuzzer.torch_internals.interception import intercepting
        from oracles.differential import describe

        collector, ending = Collector(), None
        sys.argv = [str(self.path)]
        sys.path.insert(0, str(self.path.parent))
        with intercepting(collector.on_graph), contextlib.redirect_stdout(io.StringIO()):
            try:
                runpy.run_path(str(self.path), run_name="__main__")
            except SystemExit as leaving:
                ending = f"it exited with {leaving.code!r}" if leaving.code else None
            except BaseException as error:
                ending = f"it raised {describe(error)}"
        return Captured(collector.cases(), tuple(collector.custom.values()), tuple(collector.refusals), ending)
