"""Turns the findings of a run into corpus entries."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fuzzer.model import files
from fuzzer.model import summary as summaries
from fuzzer.model.entries import Entry, Record
from fuzzer.model.errors import InputError
from fuzzer.model.findings import Finding, Identity
from fuzzer.model.outcomes import Origin
from fuzzer.model.vocabulary import is_gpu
from fuzzer.report.issue import title_of
from fuzzer.report.runs import Run, torch_versions


@dataclass(frozen=True)
class Candidates:
    """`left_out` has the ids of a run's findings that are flaky, or that plain torch.compile did not show."""

    entries: list[Entry]
    left_out: list[str]


def candidates(path: Path) -> Candidates:
    """From a run folder, a finding's folder or its case.json. A finding that is named is taken whatever its status."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if (path / summaries.FILE).exists():
        run = Run.read(path)
        sound = [finding for finding in run.summary.findings if not finding.is_doubtful]
        return Candidates([_entry(run, f) for f in sound], [f.id for f in run.summary.findings if f not in sound])
    folder = path.resolve().parent if path.name == "case.json" else path.resolve()
    if not (folder / "case.json").exists() or not (folder.parent.parent / summaries.FILE).exists():
        raise InputError(
            f"{path}: neither a run folder nor a finding's folder in one. "
            "For a case or script of your own, run `fusefuzz minimize` on it and add the result"
        )
    run = Run.read(folder.parent.parent)
    for finding in run.summary.findings:
        if run.folder_of(finding) == folder:
            return Candidates([_entry(run, finding)], [])
    raise InputError(f"{path}: {run.root / summaries.FILE} does not list this finding")


def updated(old: Entry, new: Entry) -> Entry:
    """The old case stays, since it is the one that the old records speak of."""
    for record in new.records:
        old = old.with_record(record)
    for fault, digest in itertools.product(new.faults, new.digests or [""]):
        old = old.seen_as(fault, digest)
    return replace(old, upstream=new.upstream or old.upstream)


def _entry(run: Run, finding: Finding) -> Entry:
    entry = Entry(
        id=finding.id,
        title=title_of(finding),
        identity=finding.identity or Identity(finding.kind, finding.pass_name),
        cause=finding.cause if finding.cause != finding.id else "",
        source=finding.source,
        forgot=finding.forgot,
        records=(),
        growth=finding.growth,
        route="compile" if finding.origin in (Origin.LOWERING, Origin.GENERATED_CODE) else None,
        case=files.load(run.folder_of(finding) / "case.json"),
    )
    for record in _records(run, finding):
        entry = entry.with_record(record)
    return entry.seen_as(finding.fault, finding.digest) if finding.fault else entry


def _records(run: Run, finding: Finding) -> Iterator[Record]:
    hardware = run.summary.devices.get(finding.device, "") if is_gpu(finding.device) else ""
    own = torch_versions(run.summary)
    # A report that merges several versions of torch says in `versions` which of them had the finding.
    is_of_a_review = finding.change and finding.versions
    results = finding.versions | ({own[0]: "fails"} if len(own) == 1 and not is_of_a_review else {})
    for torch, result in results.items():
        if result in ("fails", "passes"):
            fails = result == "fails"
            yield Record(torch, finding.device, fails, fails and bool(finding.confirmed), hardware)
