"""Copies findings from one folder of results to another, with or without their private parts."""

import shutil
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from fuzzer.model import files, private, storage
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError
from fuzzer.model.findings import Finding
from fuzzer.model.private import Private
from fuzzer.model.requests import CANNOT_TELL
from fuzzer.report import observed, pass_files, regression_test
from fuzzer.report.folder import ISSUE, SCRIPT, private_folder
from fuzzer.report.issue import title_of
from fuzzer.report.markup import escaped
from fuzzer.report.redaction import private_note, redacted_finding, redacted_observed, redacted_warning
from fuzzer.report.runs import Run

FINDINGS = "findings"


def redacted_run(run: Run) -> Run:
    """With the summary that it would have, had it been written with a private part."""
    findings = []
    for finding in run.summary.findings:
        case, parts = _exposed(run.folder_of(finding))
        if case and case.extra_passes and Private.SOURCES not in (*parts, *finding.private):
            parts = (*parts, Private.SOURCES)  # the first release copied no pass, but quoted the line that raised
        findings.append(redacted_finding(finding, parts) if parts else finding)
    warnings = list(map(redacted_warning, run.summary.warnings))
    return Run(run.root, replace(run.summary, findings=findings, warnings=warnings))


def copy_whole(root: Path, finding: Finding, out: Path) -> None:
    """From the results in `root` to those in `out`."""
    _copy(root / finding.dir, out / FINDINGS / finding.id)
    kept = private_folder(root.resolve(), finding)
    if kept.is_dir() and kept.resolve() == kept:
        _copy(kept, private_folder(out, finding))


def copy_shareable(root: Path, finding: Finding, out: Path) -> None:
    folder, copy = root / finding.dir, out / FINDINGS / finding.id
    case, parts = _exposed(folder)
    if not parts:
        _copy(folder, copy, {private.FOLDER})
        return
    _copy(folder, copy, {private.FOLDER, pass_files.FOLDER, files.NAME, observed.FILE, ISSUE})
    if case:
        files.save(private.with_values(case, None), copy / files.NAME)
    if seen := observed.Observed.read(folder) if _is_plain(folder / observed.FILE) else None:
        redacted_observed(seen, parts).write(copy)
    else:
        storage.write_text(copy / ISSUE, f"# {escaped(title_of(finding))}\n\n{private_note(parts)}\n")
    for script in (path for path in (copy / SCRIPT, copy / regression_test.FILE) if path.is_file()):
        storage.write_text(script, _notice(parts) + script.read_text(encoding="utf-8", errors="replace"))


def _exposed(folder: Path) -> tuple[Case | None, tuple[Private, ...]]:
    """A finding's case, and the private parts that lie in its own folder, where earlier releases put them."""
    sources = (Private.SOURCES,) if (folder / pass_files.FOLDER).exists() else ()
    try:
        case = files.as_stored(folder / files.NAME) if _is_plain(folder / files.NAME) else None
    except InputError:  # it is damaged or too large to be read, and may hold anything
        return None, (Private.VALUES, *sources)
    has_values = case and any(spec.data.captured for spec in case.inputs)
    return case, (Private.VALUES, *sources) if has_values else sources


def _notice(parts: Collection[Private]) -> str:
    """For the top of a script that expects these parts beside it. It may still find source files where they were."""
    lines = ["import sys", f"print({private_note(parts)!r}, file=sys.stderr)"]
    if Private.VALUES in parts:
        lines.append(f"sys.exit({CANNOT_TELL})")
    return "\n".join([*lines, "", ""])


def _copy(folder: Path, copy: Path, left_out: Collection[str] = ()) -> None:
    def ignored(parent: str, names: list[str]) -> list[str]:
        unfinished = [name for name in names if name.endswith(storage.PARTIAL)]
        return [*left_out, *unfinished, *(name for name in names if not _is_plain(Path(parent, name)))]

    shutil.copytree(folder, copy, ignore=ignored, copy_function=shutil.copyfile, dirs_exist_ok=True)


def _is_plain(path: Path) -> bool:
    """A link could bring any file of this machine into a published report."""
    return not path.is_symlink() and (path.is_file() or path.is_dir())
