"""Turns a reduced failure into a finding, and writes its folder."""

import contextlib
from pathlib import Path

from msgspec.structs import replace

from fuzzer import storage
from fuzzer.case import files
from fuzzer.case.model import Case
from fuzzer.execute.lab import DIED, Lab
from fuzzer.execute.protocol import Failure
from fuzzer.execute.scripts import ReadPassForm, RunRepro
from fuzzer.report.issue import issue_text, title_of
from fuzzer.report.repro import PassForm, repro_script
from fuzzer.triage.evidence import Evidence, origin_of
from fuzzer.triage.finding import Finding
from fuzzer.triage.reduction import Reduced
from fuzzer.triage.traits import dtypes_of
from fuzzer.workers.messages import Stopped, WorkerLost
from oracles import Kind

_RAISING = (Kind.CRASH, Kind.RECURSION, Kind.ACCEPTS_INVALID)


def finding_of(lab: Lab, reduced: Reduced, case: Case, evidence: Evidence) -> Finding:
    """`case` is what the folder will hold: the reduced one, or the original if it is not to be shrunk."""
    identity, culprit = reduced.identity, reduced.cause.culprit
    target = lab.catalog.targets.get(culprit.name) if culprit else None
    return Finding(
        id=identity.id,
        kind=identity.kind,
        pass_name=identity.pass_name,
        device=case.device,
        confirmed=evidence.confirmed,
        nodes=len(case.nodes),
        dir=f"findings/{identity.id}",
        detail=evidence.failure.detail,
        identity=identity,
        default_config=not (
            (case.config and (target is None or target.switch or reduced.minimal)) or case.extra_passes
        ),
        origin=origin_of(reduced.cause),
        minimal=reduced.minimal and case is reduced.case,
    )


def sighted(finding: Finding, lab: Lab, case: Case) -> Finding:
    """`finding` with the device and dtypes of one more case that had it."""
    device = lab.catalog.hardware(case.device) if case.device.startswith("cuda") else case.device
    dtypes = dtypes_of(case) | set(filter(None, [case.autocast]))
    return replace(
        finding, seen_on=tuple(sorted({*finding.seen_on, device})), dtypes=tuple(sorted({*finding.dtypes, *dtypes}))
    )


def pass_forms(lab: Lab, case: Case) -> list[PassForm]:
    forms = []
    for custom in lab.passes_of(case):
        try:
            forms.append(PassForm(custom, *lab.executor.run(ReadPassForm(custom))))
        except (Stopped, WorkerLost):
            forms.append(PassForm(custom, is_class=f"class {custom.attribute}" in custom.source))
    return forms


def write_folder(lab: Lab, root: Path, finding: Finding, case: Case, evidence: Evidence) -> None:
    title = f"{title_of(finding)}. Seen on torch {lab.catalog.torch}."
    forms = pass_forms(lab, case)
    folded, plain = (repro_script(case, evidence.failure, title, forms, fold) for fold in (True, False))
    # Folding can reorder calls and redraw data, so it is kept only if it is seen to fail, or nothing can be seen.
    script = (
        plain if evidence.confirmed and folded != plain and not _fails(lab, folded, case, evidence.failure) else folded
    )
    folder = root / finding.dir
    files.save(case, folder / "case.json")
    storage.write_text(folder / "repro.py", script)
    storage.write_text(folder / "issue.md", issue_text(finding, case, script, evidence, lab.catalog))
    if evidence.graphs:
        for name, text in zip(("before.txt", "after.txt"), evidence.graphs, strict=True):
            storage.write_text(folder / name, text + "\n")


def _fails(lab: Lab, script: str, case: Case, failure: Failure) -> bool:
    if failure.kind is Kind.TIMEOUT or failure.signature == DIED:
        return True
    with contextlib.suppress(Stopped, WorkerLost):
        status, raised = lab.executor.run(RunRepro(script, files.dumps(case)))
        return status == 1 and (raised == "AssertionError" or (failure.kind in _RAISING and raised != "NameError"))
    return False
