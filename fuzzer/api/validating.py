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
from fuzzer.model import files
from fuzzer.model.case import Case
from fuzzer.model.requests import Captured
from fuzzer.model.routes import Level
from fuzzer.model.summary import FileVerdict
from fuzzer.report.folder import write_issues
from fuzzer.worker.capture.collector import collecting

SHRINK_SECONDS = 60.0


@contextlib.contextmanager
def validating(
    *, level: str = Level.PASSES.value, save: str | os.PathLike[str] | None = None
) -> Iterator[dict[str, Any]]:
    """Judges each graph that torch.compile is given inside, when the block ends. The code inside runs as ever.

    Raises AssertionError, with a minimized repro, if a rewrite is wrong. The dict is then filled with summary.json's
    fields. With `save`, each graph is also written to that folder as a case file.
    """
    __tracebackhide__ = True
    compiles, result = arguments.level_of(level) is Level.COMPILE, dict[str, Any]()
    try:
        with collecting(compiles=True) as collector:
            yield result
    except Exception:
        _judge(collector.captured(), compiles, save, result)  # a wrong rewrite may be why the block failed
        raise
    _judge(collector.captured(), compiles, save, result)


def _judge(captured: Captured, compiles: bool, save: str | os.PathLike[str] | None, result: dict[str, Any]) -> None:
    __tracebackhide__ = True
    if save is not None:
        for case in captured.cases:
            files.save(case, Path(save, f"{hashlib.sha256(msgspec.json.encode(case)).hexdigest()[:12]}.json"))
    if not (captured.cases or captured.refusals or captured.differences):
        return
    runner, root = shared_runner(()), Path(tempfile.mkdtemp(prefix="fusefuzz-check-"))
    investigator = Investigator(runner, root, Policy(confirms=compiles))
    checker = Checker(investigator, None, (), SHRINK_SECONDS, _Silent(), compiles)
    verdict = checker.check_captured("the block", given.of_captured(runner, captured))
    summary = checker.summary
    summary.findings = list(investigator.findings.values())
    result |= msgspec.json.decode(msgspec.json.encode(summary))
    if not summary.findings:
        shutil.rmtree(root)
    else:
        summary.write(root)
        write_issues(root, summary.findings)
    for finding in summary.findings:
        script = root / finding.dir / "repro.py"
        headline = f"{finding.pass_name or 'the compiler'} is wrong ({finding.kind}): {finding.detail}"
        raise AssertionError("\n".join([headline, *finding.advice, f"{script}:\n", script.read_text(encoding="utf-8")]))
    if verdict is FileVerdict.FAILED:
        raise AssertionError("; ".join(summary.warnings))
    for warning in summary.warnings:
        warnings.warn(f"fusefuzz: {warning}", stacklevel=4)


class _Silent:
    def said(self, line: str) -> None:
        """A test shows no progress."""

    def doing(self, step: str) -> None:
        """Nor this."""

    def shrunk(self, case: Case) -> None:
        """Nor this."""
