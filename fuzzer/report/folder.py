"""A finding's folder."""

import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from fuzzer.model import files, storage
from fuzzer.model.case import Case
from fuzzer.model.evidence import Evidence
from fuzzer.model.findings import Finding
from fuzzer.model.passes import Catalog, PassForm
from fuzzer.model.vocabulary import torch_device
from fuzzer.report.causes import by_cause
from fuzzer.report.function_text import function_text
from fuzzer.report.issue import issue_text
from fuzzer.report.markup import printable
from fuzzer.report.observed import Cost, Observed
from fuzzer.report.pass_files import copies_of
from fuzzer.report.repro_guards import core_of

ISSUE = "issue.md"


def write_finding(
    root: Path,
    finding: Finding,
    case: Case,
    script: str,
    evidence: Evidence,
    catalog: Catalog,
    passes: Sequence[PassForm] = (),
    costs: Sequence[Cost] = (),
) -> None:
    """Its issue.md knows of this finding alone, until `write_issues` adds the others of its cause."""
    folder = root / finding.dir
    files.save(case, folder / "case.json")
    storage.write_text(folder / "repro.py", script)
    for form in passes:
        for path, source in copies_of(form.custom).items():
            storage.write_text(folder / path, source)
    if evidence.event and evidence.event.before:
        storage.write_text(folder / "before.txt", printable(evidence.event.before) + "\n")
        storage.write_text(folder / "after.txt", printable(evidence.event.after) + "\n")
    Observed(
        evidence=replace(evidence, nearest=None, expected=()),
        core=core_of(script),
        machine=f"torch {catalog.torch}\nPython {catalog.python}, {platform.system()}\n"
        f"{case.device}: {catalog.hardware(case.device)}",
        configured=bool(case.config or case.extra_passes),
        nearest=evidence.nearest and (evidence.nearest[0], _source_text(evidence.nearest[1])),
        costs=tuple(costs),
    ).write(folder)
    write_issues(root, [finding])


def write_issues(root: Path, findings: Iterable[Finding]) -> None:
    """Gives every folder of a cause the same report, led by its best-ranked finding that has stored evidence."""
    for group in by_cause(findings):
        stored = [(finding, seen) for finding in group.findings if (seen := Observed.read(root / finding.dir))]
        if stored:
            text = issue_text(*stored[0], group)
            for finding, _ in stored:
                storage.write_text(root / finding.dir / ISSUE, text)


def _source_text(case: Case) -> str:
    text = function_text(case, torch_device(case.device), folded=True)
    return "\n".join([*text.lines, *(f"{name} = {expression}" for name, expression in text.arguments.items())])
