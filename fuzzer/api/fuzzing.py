"""`fuzz_pass`: a whole campaign as one assertion."""

import contextlib
import dataclasses
import math
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from fuzzer.api import arguments
from fuzzer.api.arguments import Example, Names, PassLike
from fuzzer.campaign.harness import harnessed
from fuzzer.campaign.plan import Plan, Search
from fuzzer.campaign.running import default_devices, run_campaign
from fuzzer.model.errors import InputError
from fuzzer.model.findings import Finding
from fuzzer.model.routes import Level
from fuzzer.model.summary import Summary


def fuzz_pass(
    custom_pass: PassLike,
    *,
    stage: str | None = None,
    cases: int = 1000,
    seed: int = 0,
    devices: Names = (),
    dtypes: Names = (),
    families: Names = (),
    examples: Iterable[Example] = (),
    level: str | None = None,
    workers: int | None = None,
    out: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Fuzz one pass, as `fusefuzz run --custom-pass` does, and return the contents of summary.json.

    Raises AssertionError, with the minimized repro script, at the first finding. It also does if the pass fired in
    no case that got a verdict, since such a run shows nothing.

    Without `out`, the run's folder is temporary and kept only for a finding.
    """
    __tracebackhide__ = True
    arguments.refuse_inside_worker()
    if cases < 1 or (workers is not None and workers < 1):
        raise InputError("`cases` and `workers` must be at least 1")
    custom, only = arguments.located(custom_pass, stage), None if level is None else arguments.level_of(level)
    selection = arguments.selection_of(devices, dtypes, families)
    root, summary = Path(tempfile.mkdtemp(prefix="fusefuzz-run-") if out is None else out), None
    try:
        with contextlib.ExitStack() as stack:
            scripts = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fusefuzz-examples-")))
            files = arguments.example_files([examples] if isinstance(examples, str) else examples, scripts)
            harness = stack.enter_context(harnessed("run", root, workers, selection.devices or None, (custom,)))
            selection = dataclasses.replace(
                selection,
                devices=selection.devices or default_devices(harness.runner.catalog, only),
                custom=(custom.name,),
                generates_code=only is not Level.PASSES,
                examples=files,
            )
            plan = Plan(Search(selection, seed, only), math.inf, cases, max_findings=1)
            summary = run_campaign(harness, plan, time.monotonic(), _Silent())
    finally:
        if out is None and not (summary and summary.findings):
            with contextlib.suppress(OSError):
                shutil.rmtree(root)
    for finding in summary.findings:
        if finding.fails_run:
            script = root / finding.dir / "repro.py"
            raise AssertionError(
                f"{_headline(finding, custom.name)}\n{script}:\n\n{script.read_text(encoding='utf-8')}"
            )
        warnings.warn(
            f"not confirmed by torch.compile: {_headline(finding, custom.name)}; see {root / finding.dir}", stacklevel=2
        )
    if summary.cases.run < cases:
        raise KeyboardInterrupt  # a campaign ends quietly on Ctrl-C, but a test that was cut short has not passed
    if summary.cases.untriaged:
        raise AssertionError(f"{summary.cases.untriaged} cases failed with {custom.name}, and could not be triaged")
    if not summary.cases.rewritten:
        raise AssertionError(f"{custom.name} never fired in {cases} cases at stage {custom.stage}; nothing was tested")
    if summary.no_verdict:
        raise AssertionError("; ".join(summary.no_verdict))
    return msgspec.json.decode(msgspec.json.encode(summary), type=dict[str, Any])


def _headline(finding: Finding, name: str) -> str:
    culprit = name if finding.pass_name == name else f"after {name}, {finding.pass_name or 'the compiler'}"
    return f"{culprit} fails on {finding.device} ({finding.kind}): {finding.detail}"


class _Silent:
    def tick(self, summary: Callable[[], Summary]) -> None:
        """A test shows no progress."""

    def found(self, finding: Finding) -> None:
        """Findings are read from the summary."""
