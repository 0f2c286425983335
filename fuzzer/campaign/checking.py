"""Gives each of a user's files a verdict. A file has passed only if all that it asked for was judged, and agreed."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from fuzzer.campaign import given
from fuzzer.campaign.investigation import Investigator
from fuzzer.campaign.judging import judge_given
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError, Stopped
from fuzzer.model.findings import Finding
from fuzzer.model.outcomes import Outcome
from fuzzer.model.summary import FileResult, FileVerdict, Summary, visit_of
from fuzzer.triage.reduction import Effort
from fuzzer.triage.workarounds import workaround
from oracles import Status


class Watcher(Protocol):
    def said(self, line: str) -> None: ...

    def doing(self, step: str) -> None: ...

    def shrunk(self, case: Case) -> None: ...


@dataclass(frozen=True)
class Submitted:
    """A FILE as the user spelled it. It is a script unless it has a `case`, or a `refusal` to say why not."""

    name: str
    case: Case | None = None
    refusal: str = ""
    arguments: tuple[str, ...] = ()

    @classmethod
    def read(cls, name: str, arguments: Sequence[str] = ()) -> "Submitted":
        try:
            return cls(name, given.read(Path(name)), arguments=tuple(arguments))
        except InputError as error:
            return cls(name, refusal=str(error))


class Checker:
    """Fills in `summary` as it goes. `refusals` are those of its warnings that are the user's to fix."""

    def __init__(
        self,
        investigator: Investigator,
        device: str | None,
        extra: Sequence[str],
        seconds: float,
        watcher: Watcher,
        compiles: bool = True,
    ) -> None:
        self._investigator, self._runner, self._watcher = investigator, investigator.runner, watcher
        self._device, self._extra, self._compiles = device, extra, compiles
        self._effort = Effort(investigator.runner.executor.width, seconds, keeps_kind=True, on_progress=watcher.shrunk)
        self._tested: dict[str, bool] = {}  # each custom pass, and whether it fired in a case that got a verdict
        self.summary = Summary(torch=investigator.runner.catalog.torch)
        self.refusals: list[str] = []
        self.devices: set[str] = set()

    def check(self, files: Sequence[Submitted]) -> None:
        """Once the workers are stopped, what is left of the files is inconclusive."""
        self.summary.files = [FileResult(_as_text(file.name), FileVerdict.INCONCLUSIVE) for file in files]
        for file, result in zip(files, self.summary.files, strict=True):
            try:
                if file.refusal:
                    self._refuse(result, file.refusal)
                else:
                    self._watcher.doing(f"reading {result.file}")
                    self._check_file(file, result)
            except InputError as error:
                self._refuse(result, f"{result.file}: {error}")
            except Stopped:
                self._doubt(result, "interrupted before all of it was examined")
        for name in (name for name, fired in self._tested.items() if not fired):
            self.summary.lacks_verdict(f"{name} never fired in a case that was judged, so this says nothing about it")

    def check_captured(self, name: str, found: given.Given) -> FileVerdict:
        self.summary.files.append(result := FileResult(name, FileVerdict.INCONCLUSIVE))
        self._check(found, result)
        return result.verdict

    def _check_file(self, file: Submitted, result: FileResult) -> None:
        with tempfile.TemporaryDirectory(prefix="fusefuzz-data-") as folder:
            path, options = Path(file.name), (self._device, self._extra, self._compiles, file.arguments, Path(folder))
            self._check(given.collect(self._runner, path, file.case, *options), result)

    def _check(self, found: given.Given, result: FileResult) -> None:
        self._investigator.use(found.runner)  # two scripts may each have a pass of the same name
        for refusal in found.refusals:
            self._refuse(result, f"{result.file}: {refusal}")
        for omission in found.omissions:
            self._doubt(result, omission)
        whole, several = not (found.refusals or found.omissions), len(found.cases) > 1
        labels = [f"{result.file}{f' #{i + 1}' * several}" for i in range(len(found.cases))]
        places = found.places or (dict[str, str](),) * len(labels)
        outcomes = [self._judge(*each, result, whole) for each in zip(labels, found.cases, places, strict=True)]
        result.not_judged += [*found.notes, *(f"not judged: {part}" for part in found.unjudged)]
        self.summary.warnings += [_as_text(f"{result.file}: {note}") for note in result.not_judged]
        if found.differences and result.verdict is not FileVerdict.FAILED:
            result.verdict = FileVerdict.FAILED
            self.summary.warnings += [
                f"{result.file}: {d}; no part that a case can hold does" for d in found.differences
            ]
        if outcomes and all(outcome.status is Status.INVALID for outcome in outcomes):
            raise InputError(f"eager and torch.compile both refuse it: {outcomes[0].detail}")
        for label, outcome in zip(labels, outcomes, strict=True):
            if outcome.status in (Status.INVALID, Status.INCONCLUSIVE):
                self.summary.lacks_verdict(_as_text(f"{label} is {outcome.status}: {outcome.detail}"))
        if not outcomes and found.unjudged:
            self._doubt(result, "no part of it could be judged")
        elif whole and not found.differences and all(outcome.status is Status.PASSED for outcome in outcomes):
            result.verdict = FileVerdict.PASSED
        if len(outcomes) != 1 or found.differences or not whole:
            self._watcher.said(f"{result.file}: {result.verdict}")

    def _judge(self, label: str, case: Case, places: dict[str, str], result: FileResult, whole: bool) -> Outcome:
        runner = self._investigator.runner
        self._watcher.doing(f"compiling and judging {label}, which has {len(case.nodes)} operators")
        judged = judge_given(runner, case, self._investigator.policy.shrinks, self._compiles)
        failing, result.not_judged = judged.result, [*result.not_judged, *(f"not judged: {n}" for n in judged.notes)]
        result.fired, result.validated = (
            judged.fired + Counter(result.fired),
            judged.validated + Counter(result.validated),
        )
        outcome, fired = failing.outcome, {rewrite.name for rewrite in failing.outcome.fired}
        under_test = [name for name, target in runner.catalog.targets.items() if target.counts]
        self.summary.count(visit_of(case, outcome, failing.route, runner.catalog, under_test))
        self.devices.add(case.device)
        for name in case.extra_passes:
            tested = outcome.status is Status.FAILED or (outcome.status is Status.PASSED and name in fired)
            self._tested[name] = self._tested.get(name, False) or tested
        self._watcher.said(f"{label}: {_account(outcome, case.device, whole)}")
        if judged.fired and outcome.status is Status.PASSED:
            counts = ", ".join(f"{name} {judged.validated[name]} of {count}" for name, count in judged.fired.items())
            self._watcher.said(f"  rewrites validated: {counts}")
        if outcome.failure:
            result.verdict = FileVerdict.FAILED
            self.summary.cases.untriaged += 1
            name = self._investigator.investigate(failing, self._effort)
            self.summary.cases.untriaged -= 1
            finding = self._investigator.count(name, case)
            result.findings = list(dict.fromkeys((*result.findings, name)))
            if places and not finding.in_program:
                self._advise(finding, case, places, outcome)
        return outcome

    def _advise(self, finding: Finding, case: Case, places: dict[str, str], outcome: Outcome) -> None:
        event = outcome.failure and outcome.failure.event
        taken = (
            name for rewrite, names in outcome.regions if rewrite.name == finding.pass_name for name in sorted(names)
        )
        lines = [places[name] for name in (event.region if event else None) or taken if places.get(name)]
        findings = self._investigator.findings
        findings[finding.id] = finding = replace(finding, in_program=_as_text(lines[-1]) if lines else "")
        self._watcher.doing("looking for a setting that avoids the fault")
        findings[finding.id] = replace(
            finding, workaround=workaround(self._investigator.runner, case, finding.pass_name)
        )

    def _refuse(self, result: FileResult, message: str) -> None:
        if result.verdict is not FileVerdict.FAILED:
            result.verdict = FileVerdict.REFUSED
        self.refusals.append(_as_text(message))
        self.summary.warnings.append(_as_text(message))

    def _doubt(self, result: FileResult, reason: str) -> None:
        self.summary.lacks_verdict(_as_text(f"{result.file}: {reason}"))


def _account(outcome: Outcome, device: str, whole: bool) -> str:
    """A failure may be blamed on any pass, so its list leaves none out, and never claims that none fired."""
    fired = dict.fromkeys(r.name for r in outcome.fired if outcome.failure or "normaliz" not in r.name)
    passes = ", ".join(fired) or ("no fusion pass" if outcome.status is Status.PASSED else "")
    status = "no difference in a partial replay" if outcome.status is Status.PASSED and not whole else outcome.status
    detail = outcome.failure.detail if outcome.failure else outcome.detail
    return f"{status} on {device}{f' ({passes} fired)' * bool(passes)}{f': {detail}' * bool(detail)}"


def _as_text(text: str) -> str:
    """JSON cannot hold the bytes of a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
