"""Turns an investigated failure into a finding, and writes its folder with a script that is seen to fail."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from fuzzer.model import private, storage
from fuzzer.model.case import Case
from fuzzer.model.errors import Stopped, WorkerLost
from fuzzer.model.evidence import Evidence
from fuzzer.model.findings import Effect, Finding, Identity, Novelty, Workaround
from fuzzer.model.outcomes import DIED, Failure, Origin
from fuzzer.model.requests import RunRepro
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import is_real
from fuzzer.report import folder, regression_test
from fuzzer.report.issue import title_of
from fuzzer.report.pass_files import users_own
from fuzzer.report.repro import repro_script
from fuzzer.runner.runner import Runner
from fuzzer.triage.causes import Cause
from fuzzer.triage.faults import Failing
from fuzzer.triage.known import site_digest
from oracles import Kind


class Control(Protocol):
    """Another torch, with which an investigation compares its own."""

    def compared(self, failing: Failing) -> Failing:
        """With its `change`, if failures are told apart by that."""

    def wants(self, failing: Failing) -> bool:
        """Whether a failure is still of the kind that is being looked for."""

    def examine(self, name: str, failing: Failing, evidence: Evidence) -> Effect | None:
        """Try the case of a finding that is about to be filed, and add to its evidence. It may decide its `change`."""


class Advice(NamedTuple):
    in_program: str
    workaround: Workaround


@dataclass
class Filer:
    runner: Runner
    root: Path
    started: float
    control: Control | None = None

    def file(
        self,
        identity: Identity,
        failing: Failing,
        cause: Cause,
        evidence: Evidence,
        status: Novelty,
        minimal: bool,
        name: str = "",
        advice: Advice | None = None,
    ) -> Finding:
        """`failing` has the case that the folder will hold. `name` is for an entry, whose id is whatever it says."""
        case, name = failing.case, name or identity.id
        change = self.control.examine(name, failing, evidence) if self.control and status is not Novelty.FLAKY else None
        finding = Finding(
            id=name,
            kind=identity.kind,
            pass_name=identity.pass_name,
            device=case.device,
            status=status,
            confirmed=evidence.confirmed,
            count=0,
            nodes=len(case.nodes),
            dir=f"findings/{name}",
            detail=evidence.failure.detail,
            identity=identity,
            default_config=not (case.extra_passes or self._needs_config(identity, failing, minimal)),
            origin=None if identity.pass_name or status is Novelty.FLAKY else failing.failure.origin,
            minimal=minimal,
            seconds=round(time.monotonic() - self.started, 1),
            cause=cause.id,
            fault=cause.fault,
            digest=self._digest(failing),
            source=cause.source,
            forgot=cause.forgot,
            obstacle=evidence.obstacle,
            change=None if status is Novelty.KNOWN and change is Effect.INTRODUCED else change,
            in_program=advice.in_program if advice else "",
            workaround=advice.workaround if advice else {},
            interpreted=failing.route is Route.COMPILE and not is_real(case.device),
        )
        return self._written(finding, case, evidence)

    def _needs_config(self, identity: Identity, failing: Failing, minimal: bool) -> bool:
        """A case that was not shrunk may have settings that play no part."""
        case, target = failing.case, self.runner.catalog.targets.get(identity.pass_name or "")
        if case.config and target and not (target.switch or minimal):
            with contextlib.suppress(Stopped, WorkerLost):
                failure = self.runner.probe(replace(case, config={}), failing.route).failure
                return not failure or failure.kind is not failing.failure.kind
        return bool(case.config)

    def _digest(self, failing: Failing) -> str:
        with contextlib.suppress(Stopped):
            return site_digest(self.runner, failing)
        return ""

    def _written(self, finding: Finding, case: Case, evidence: Evidence) -> Finding:
        runner, compiled = self.runner, "inductor" in evidence.ablation
        title, forms = f"{title_of(finding)}. Seen on torch {runner.catalog.torch}.", runner.pass_forms(case)
        folded, plain = (repro_script(case, evidence.failure, title, forms, fold) for fold in (True, False))
        # Folding can reorder calls and redraw data, so it is kept only if it is seen to fail, or nothing can be seen.
        # For ranks that would take a process each.
        tried = evidence.confirmed and compiled and folded != plain
        script = plain if tried and (case.ranks or not _fails(runner, folded, case, evidence.failure)) else folded
        if finding.status is Novelty.NEW or compiled:
            evidence.environment = runner.environment()
        finding = folder.write_finding(self.root, finding, case, script, evidence, runner.catalog, forms)
        if Origin.EAGER not in (finding.origin, evidence.failure.origin) and finding.status is not Novelty.FLAKY:
            test = regression_test.regression_test(finding, title, case, evidence, forms)
            storage.write_text(self.root / finding.dir / regression_test.FILE, test)
        return finding


def _fails(runner: Runner, script: str, case: Case, failure: Failure) -> bool:
    if failure.kind is Kind.TIMEOUT or failure.signature == DIED:
        return True
    own = users_own(runner.pass_forms(case))
    kept = {f"{private.FOLDER}/{name}": text for name, text in folder.private_files(case, own)}
    with contextlib.suppress(Stopped, WorkerLost):
        return runner.executor.run(RunRepro(script, "", kept)) == 1
    return False
