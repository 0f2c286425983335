"""A finding's folder, which can be shared, and its private part."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from fuzzer.model import files, private, storage
from fuzzer.model.case import Case
from fuzzer.model.evidence import Evidence
from fuzzer.model.findings import Finding
from fuzzer.model.passes import Catalog, CustomPass, PassForm
from fuzzer.model.private import Private
from fuzzer.model.vocabulary import torch_device
from fuzzer.report.causes import Group, by_cause
from fuzzer.report.function_text import function_text
from fuzzer.report.issue import issue_text
from fuzzer.report.markup import printable
from fuzzer.report.observed import Cost, Observed
from fuzzer.report.pass_files import copies_of, users_own
from fuzzer.report.redaction import redacted_finding, redacted_observed
from fuzzer.report.repro_guards import core_of

ISSUE, SCRIPT = "issue.md", "repro.py"


def write_finding(
    root: Path,
    finding: Finding,
    case: Case,
    script: str,
    evidence: Evidence,
    catalog: Catalog,
    passes: Sequence[PassForm] = (),
    costs: Sequence[Cost] = (),
) -> Finding:
    """Gives the finding as a summary may hold it.

    Its issue.md knows of this finding alone, until `write_issues` adds the others of its cause.
    """
    needs = {Private.VALUES: private.needs_values(case), Private.SOURCES: bool(users_own(passes))}
    finding = redacted_finding(finding, tuple(part for part in Private if needs[part]))
    folder, kept = root / finding.dir, private_folder(root, finding)
    for name, text in private_files(case, users_own(passes)):
        storage.write_text(kept / name, text)
    files.save(private.with_values(case, None), folder / files.NAME)
    storage.write_text(folder / SCRIPT, script)
    if evidence.event and evidence.event.before:
        storage.write_text(folder / "before.txt", printable(evidence.event.before) + "\n")
        storage.write_text(folder / "after.txt", printable(evidence.event.after) + "\n")
    observed = Observed(
        evidence=replace(evidence, nearest=None, expected=()),
        core=core_of(script),
        machine=f"torch {catalog.torch}\nPython {catalog.python}, {platform.system()}\n"
        f"{case.device}: {catalog.hardware(case.device)}",
        configured=bool(case.config or case.extra_passes),
        nearest=evidence.nearest and (evidence.nearest[0], _source_text(evidence.nearest[1])),
        costs=tuple(costs),
    )
    if finding.private:
        observed.write(kept)
    redacted_observed(observed, finding.private).write(folder)
    write_issues(root, [finding])
    return finding


def private_folder(root: Path, finding: Finding) -> Path:
    return root / private.FOLDER / finding.id


def private_files(case: Case, passes: Iterable[CustomPass]) -> Iterator[tuple[str, str]]:
    """What a script reads from the private part: each file's relative path and text."""
    if private.needs_values(case):
        yield files.NAME, files.dumps(case)
    for custom in passes:
        yield from ((str(path), source) for path, source in copies_of(custom).items())


def write_issues(root: Path, findings: Iterable[Finding]) -> None:
    """Gives every folder of a cause the same report, led by its best-ranked finding that has stored evidence.

    A private part gets a report of its own finding, from which nothing is left out.
    """
    for group in by_cause(findings):
        stored = [(finding, seen) for finding in group.findings if (seen := Observed.read(root / finding.dir))]
        if stored:
            text = issue_text(*stored[0], group)
            for finding, _ in stored:
                storage.write_text(root / finding.dir / ISSUE, text)
        for finding in (finding for finding in group.findings if finding.private):
            _write_private_issue(private_folder(root, finding), finding, group)


def _write_private_issue(kept: Path, finding: Finding, group: Group) -> None:
    if whole := Observed.read(kept):
        storage.write_text(kept / ISSUE, issue_text(replace(finding, private=()), whole, group))


def _source_text(case: Case) -> str:
    text = function_text(case, torch_device(case.device), folded=True)
    return "\n".join([*text.lines, *(f"{name} = {expression}" for name, expression in text.arguments.items())])
