"""`fusefuzz report`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from fuzzer.campaign import repro_runs, run_folder
from fuzzer.cli import arguments as shared
from fuzzer.cli import display
from fuzzer.model import storage
from fuzzer.report.annotations import annotations_text
from fuzzer.report.causes import by_cause
from fuzzer.report.changes import compare, counted
from fuzzer.report.copying import redacted_run
from fuzzer.report.folder import write_issues
from fuzzer.report.issue import title_of
from fuzzer.report.junit import junit_text
from fuzzer.report.markdown import markdown_text
from fuzzer.report.merging import merge
from fuzzer.report.programs import wrong_line
from fuzzer.report.runs import REPORT, find_runs


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders that hold some.")],
    out: shared.Out = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="DIR", help="An earlier run or report to compare with.")
    ] = None,
    exit_zero: shared.ExitZero = False,
    python: Annotated[
        list[str] | None,
        typer.Option(metavar="INTERPRETER", help="Run each new finding's repro.py with its torch. Repeatable."),
    ] = None,
    with_private: Annotated[
        bool, typer.Option("--with-private", help="Also copy the user's weights and source files.")
    ] = False,
) -> None:
    """Merge runs and shards into one summary, with HTML, Markdown and JUnit XML."""
    from fuzzer.report.page import page_text

    runs = find_runs(folders)
    merged = merge(runs if with_private else list(map(redacted_run, runs)))
    summary = merged.summary
    earlier, pythons = merge(find_runs([baseline])).summary if baseline else None, repro_runs.torches_of(python or ())
    new = {finding.id for finding in compare(summary, earlier).new}
    summary.findings = [
        repro_runs.tried_on(f, merged.folder_of(f), pythons) if f.id in new else f for f in summary.findings
    ]
    changes = dataclasses.replace(compare(summary, earlier), tried_on=tuple(dict.fromkeys(pythons.values())))
    texts = {
        "report.html": page_text(merged, changes),
        "report.md": markdown_text(merged, changes),
        "junit.xml": junit_text(summary, changes),
        "annotations.txt": annotations_text(summary, changes, Path.cwd()),
    }
    with run_folder.claimed(out or run_folder.default_folder(REPORT)) as root:
        merged.copy_findings(root, with_private)
        write_issues(root, summary.findings)
        for name, text in texts.items():
            storage.write_text(root / name, text)
        summary.write(root)
    for result in changes.wrong_programs:
        display.console.print(display.one_line(f"wrong program: {wrong_line(result)}"))
    for group in by_cause(changes.new):
        display.console.print(f"new: {group.lead.id}: {title_of(group.lead)}")
        for version in changes.tried_on:
            display.console.print(f"  torch {version}: {group.lead.versions[version]}")
    for name, counts in changes.lost_passes.items():
        display.console.print(f"no longer reached: {name}: {counts}")
    for gone in changes.gone:
        display.console.print(f"{gone.absence}: {gone.finding.id}: {gone.reason}")
    if with_private:
        display.console.print(f"{root} may hold weights and source files: take care with whom you share it")
    elif kept := sum(bool(finding.private) for finding in summary.findings):
        display.console.print(f"left out the values and sources of {counted(kept, 'finding')}; --with-private has them")
    for warning in summary.warnings:
        display.errors.print(f"WARNING: {warning}", style="bold red")
    display.console.print(
        f"{counted(len(merged.runs), 'run')}, {counted(summary.cases.run, 'case')}, "
        f"{counted(len(summary.findings), 'finding')}: {changes.headline}.\nThe page is {root / 'report.html'}"
    )
    raise typer.Exit(int(changes.fails and not exit_zero))
