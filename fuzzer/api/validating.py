"""`validating`: whatever is compiled inside it is also judged, as `fusefuzz check` would."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from fuzzer.api import arguments
from fuzzer.api.drawn import shared_runner
from fuzzer.campaign import given
from fuzzer.campaign.checking import Checker
from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.campaign.replays import replays_of
from fuzzer.model import files, mapped
from fuzzer.model.case import Case
from fuzzer.model.routes import Level
from fuzzer.model.transcript import Transcript
from fuzzer.report.folder import write_issues
from fuzzer.worker.live.block import watching

SHRINK_SECONDS = 60.0


@contextlib.contextmanager
def validating(
    *, level: str = Level.COMPILE.value, save: str | os.PathLike[str] | None = None
) -> Iterator[dict[str, Any]]:
    """Compares the compiled calls inside with eager. The code inside runs as ever.

    When the block ends, a wrong call raises AssertionError, with a minimized repro if a replay shows the fault. The
    dict is then filled with summary.json's fields. At the passes level only the rewrites are judged, in replays.
    With `save`, each graph is also written to that folder as a case file.
    """
    __tracebackhide__ = True
    compiles, result = arguments.level_of(level) is Level.COMPILE, dict[str, Any]()
    with mapped.data_file() as data:
        try:
            with watching(data, judges=compiles, needs_graphs=save is not None or not compiles) as transcript:
                yield result
        except Exception:
            _judge(transcript, compiles, save, result)  # a wrong result may be why the block failed
            raise
        _judge(transcript, compiles, save, result)


def _judge(transcript: Transcript, compiles: bool, save: str | os.PathLike[str] | None, result: dict[str, Any]) -> None:
    __tracebackhide__ = True
    if save is not None:
        for case in (replay.case for replay in replays_of(transcript, None, (), was_judged=False)):
            files.save(case, Path(save, f"{hashlib.sha256(msgspec.json.encode(case)).hexdigest()[:12]}.json"))
    if not (transcript.calls or transcript.graph_calls or transcript.wrong or transcript.doubts):
        return
    runner, root = shared_runner(()), Path(tempfile.mkdtemp(prefix="fusefuzz-check-"))
    investigator = Investigator(runner, root, Policy(confirms=compiles))
    checker = Checker(investigator, None, (), SHRINK_SECONDS, _Silent(), compiles)
    checker.check_given("the block", given.of_transcript(runner, transcript, was_judged=compiles))
    summary = checker.summary
    summary.findings = list(investigator.findings.values())
    result |= msgspec.json.decode(msgspec.json.encode(summary))
    if not summary.findings:
        shutil.rmtree(root)
    else:
        summary.write(root)
        write_issues(root, summary.findings)
    complaints = [wrong.detail for wrong in transcript.wrong]
    for finding in summary.findings[:1]:
        script = root / finding.dir / "repro.py"
        headline = f"{finding.pass_name or 'the compiler'} is wrong ({finding.kind}): {finding.detail}"
        complaints += [headline, *finding.advice, f"{script}:\n", script.read_text(encoding="utf-8")]
    if complaints:
        raise AssertionError("\n".join(complaints))
    for warning in (*summary.no_verdict, *checker.refusals):
        warnings.warn(f"fusefuzz: {warning}", stacklevel=4)


class _Silent:
    def said(self, line: str) -> None:
        """A test shows no progress."""

    def doing(self, step: str) -> None:
        """Nor this."""

    def shrunk(self, case: Case) -> None:
        """Nor this."""
