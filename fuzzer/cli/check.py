"""`fusefuzz check` and `fusefuzz minimize`."""

import contextlib
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from fuzzer.campaign import repro_runs
from fuzzer.campaign.checking import Checker, Submitted
from fuzzer.campaign.harness import harnessed
from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.cli import arguments as shared
from fuzzer.cli import display
from fuzzer.model import entries
from fuzzer.model.errors import InputError
from fuzzer.model.summary import FileVerdict, Summary
from fuzzer.model.vocabulary import device_name
from fuzzer.runner import torchrun

IDENTIFY_SECONDS = 30.0
Pythons = Annotated[
    list[str] | None,
    typer.Option("--python", metavar="INTERPRETER", help="Also try each finding with its torch. Repeatable."),
]


def check(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE... [-- ARGUMENTS]", help="Case files, or scripts, which are run with ARGUMENTS."),
    ] = None,
    device: shared.Device = None,
    out: shared.Out = None,
    workers: shared.Workers = None,
    custom_pass: shared.CustomPasses = None,
    python: Pythons = None,
    no_corpus: shared.NoCorpus = False,
    corpus: shared.Corpora = None,
    strict: shared.Strict = True,
) -> None:
    """Compare what a script or a case compiles with eager, and name the pass at fault."""
    folders = shared.corpus_folders(no_corpus, corpus)
    _examine(
        "check",
        _submitted(context, files),
        device,
        out,
        workers,
        custom_pass,
        python,
        folders,
        IDENTIFY_SECONDS,
        strict,
    )


def minimize(
    context: typer.Context,
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE [-- ARGUMENTS]", help="A case file, or a script, which is run with ARGUMENTS."),
    ] = None,
    device: shared.Device = None,
    out: shared.Out = None,
    workers: shared.Workers = None,
    custom_pass: shared.CustomPasses = None,
    python: Pythons = None,
    time_limit: Annotated[str, typer.Option("--time", metavar="T", help="Then the best so far is written.")] = "10m",
    no_corpus: shared.NoCorpus = False,
    corpus: shared.Corpora = None,
    strict: shared.Strict = True,
) -> None:
    """Shrink a failing case or script to a short repro that names the pass."""
    folders = shared.corpus_folders(no_corpus, corpus)
    if len(files := _submitted(context, None if file is None else [file])) > 1:
        context.fail("minimize takes one FILE.")
    _examine("minimize", files, device, out, workers, custom_pass, python, folders, shared.seconds(time_limit), strict)


def _submitted(context: typer.Context, names: list[str] | None) -> list[Submitted]:
    """With no file before it, `--` only ends the options."""
    names, arguments = (names, context.obj or ()) if names else (context.obj, ())
    if not names:
        context.fail("Missing argument 'FILE'.")
    if arguments and not any(name.endswith(".py") for name in names):
        names, arguments = [*names, *arguments], ()
    return [Submitted.read(name, arguments) for name in names]


def _examine(
    command: str,
    files: Sequence[Submitted],
    device: str | None,
    out: Path | None,
    workers: int | None,
    custom_pass: list[str] | None,
    python: list[str] | None,
    corpus: Sequence[Path],
    seconds: float,
    strict: bool,
) -> None:
    if torchrun.is_later_rank():
        return
    custom, device = shared.custom_passes(custom_pass), None if device is None else device_name(device)
    if out is None and all(file.refusal for file in files):
        raise InputError("\nerror: ".join(display.one_line(file.refusal) for file in files))
    pythons = repro_runs.torches_of(python or ())
    on_cpu = all((device or (file.case and file.case.device)) == "cpu" for file in files if not file.refusal)
    shrinks = command == "minimize"
    with harnessed(command, out, workers, ("cpu",) if on_cpu else None, custom) as harness:
        policy = Policy(shrinks)
        investigator = Investigator(harness.runner, harness.root, policy, entries.load_all(corpus))
        with display.progress() as status, contextlib.ExitStack() as stack:
            checker = Checker(investigator, device, [each.name for each in custom], seconds, display.CheckView(status))
            stack.enter_context(_stopped_by_interrupt(checker))
            summary = checker.summary
            try:
                checker.check(files)
                if shrinks:
                    repro_runs.verify(investigator)
                for name, finding in investigator.findings.items():
                    investigator.findings[name] = repro_runs.tried_on(finding, harness.root / finding.dir, pythons)
            finally:
                summary.findings, harness.devices = list(investigator.findings.values()), sorted(checker.devices)
                harness.summary = summary if out or _has_results(summary) else None
    if _has_results(summary):
        _print_findings(summary, harness.root, with_script=shrinks)
        display.print_tally(summary, harness.root)
    display.print_warnings(warning for warning in summary.warnings if warning not in checker.refusals)
    verdicts = {result.verdict for result in summary.files}
    problems = "\nerror: ".join(map(display.one_line, checker.refusals))
    if FileVerdict.FAILED in verdicts:
        if problems:
            display.errors.print(f"error: {problems}")
        raise typer.Exit(1)
    if problems or not (_has_results(summary) or (summary.no_verdict and not checker.is_stopped)):
        raise InputError(problems or "interrupted before any case was judged")
    raise typer.Exit(shared.NO_VERDICT if strict and summary.no_verdict else 0)


def _has_results(summary: Summary) -> bool:
    return bool(summary.cases.run) or any(result.calls or result.wrong for result in summary.files)


def _print_findings(summary: Summary, root: Path, with_script: bool) -> None:
    for finding in summary.findings:
        where = (
            f"pass {finding.pass_name}"
            if finding.pass_name
            else f"no pass: it arises in {finding.origin or 'an unknown place'}"
        )
        config = "the default config" if finding.default_config else "a config that is not the default"
        display.console.print(f"{finding.id}: {finding.kind}; {where}; under {config}; {display.standing(finding)}")
        display.print_cause([finding], root)
        for line in finding.advice:
            display.console.print(f"  {line}")
        for version, result in finding.versions.items():
            display.console.print(f"  torch {version}: {result}")
        if with_script:
            note = "" if finding.minimal else " (the best so far; shrinking was cut short)"
            display.console.print(f"\n{root / finding.dir / 'repro.py'}{note}:\n")
            display.console.print((root / finding.dir / "repro.py").read_text(encoding="utf-8"))


@contextlib.contextmanager
def _stopped_by_interrupt(checker: Checker) -> Iterator[None]:
    """Ctrl-C stops the workers, after which the best so far is written."""
    before = signal.signal(signal.SIGINT, lambda *_: checker.stop())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
