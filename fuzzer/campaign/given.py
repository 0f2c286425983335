"""Reads and judges the cases that users bring: case files, corpus entries and scripts."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fuzzer.model import entries, files, storage
from fuzzer.model.case import FORMAT, Case
from fuzzer.model.errors import InputError, WorkerLost, unknown
from fuzzer.model.requests import EXPORTED, Captured, CaptureScript
from fuzzer.model.vocabulary import OPTION_GROUPS
from fuzzer.runner.runner import Runner


@dataclass(frozen=True, kw_only=True)
class Given(Captured):
    """The cases of one file, and a runner that knows their passes."""

    runner: Runner


def read(path: Path) -> Case | None:
    """The file's case, or None for a script. This needs no worker."""
    if os.path.exists(path / "case.json"):
        path = path / "case.json"
    if path.suffix == EXPORTED and os.path.isfile(path):
        return None
    if path.suffix == ".py":
        try:
            compile(path.read_bytes(), str(path), "exec")
        except OSError as error:
            raise InputError(f"{path}: cannot read the script: {error.strerror}") from None
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"{path}: not a valid Python script: {error}") from None
        return None
    document = storage.read_document(path, "case file", FORMAT)
    return entries.from_document(document, path).case if "records" in document else files.from_document(document, path)


def collect(
    runner: Runner,
    path: Path,
    case: Case | None,
    device: str | None,
    extra: Sequence[str],
    compiles: bool = True,
    arguments: Sequence[str] = (),
    folder: Path | None = None,
) -> Given:
    """What there is to judge in a file, on `device` and with the `extra` passes. Raises InputError to refuse it.

    With a `folder`, a script's cases keep their large data there.
    """
    if case is not None:
        _check_passes(runner, case)
    found = (
        Given((case,), runner=runner)
        if case
        else _captured(runner, CaptureScript(path.resolve(), tuple(arguments), folder))
    )
    cases = tuple(
        replace(each, device=device or each.device, extra_passes=tuple(dict.fromkeys((*each.extra_passes, *extra))))
        for each in found.cases
    )
    for each in cases if compiles else ():
        runner.catalog.require_device(each.device)
        runner.require_compiler(each.device)
    return dataclasses.replace(found, cases=cases)


def _captured(runner: Runner, request: CaptureScript) -> Given:
    try:
        captured = runner.executor.run(request, fresh=True)
    except WorkerLost as lost:
        raise InputError(f"the script could not be followed to its end: {lost.reason}") from None
    if not (captured.cases or captured.refusals or captured.notes or captured.unjudged or captured.differences):
        why = captured.ending or "it ended without calling a function compiled with Inductor"
        raise InputError(f"the script compiled nothing: {why}")
    return of_captured(runner, captured)


def of_captured(runner: Runner, captured: Captured) -> Given:
    own, omissions = {custom.name: custom for custom in captured.custom}, list(captured.omissions)
    if captured.ending:
        omissions.append(f"{captured.ending}, so what it would have compiled after that was not judged")
    omissions += [
        f"its own pass {other.name} took the place of the one from {other.path} at stage {other.stage}"
        for other in runner.custom
        if own.get(other.name, other) != other
    ]
    custom = (*own.values(), *(other for other in runner.custom if other.name not in own))
    runner = dataclasses.replace(runner, custom=custom, catalog=runner.catalog.with_extra(captured.custom))
    return Given(**vars(dataclasses.replace(captured, omissions=tuple(omissions))), runner=runner)


def _check_passes(runner: Runner, case: Case) -> None:
    """torch ignores most names that it does not know, and a case whose pass is ignored would pass in silence."""
    for name in (name for key in OPTION_GROUPS for name in case.config.get(key, ())):
        if name not in runner.catalog.targets:
            raise InputError(f"{unknown('pass', name, runner.catalog.targets)} (torch {runner.catalog.torch})")
    for key in case.config.keys() - runner.catalog.settings:
        raise InputError(f"{unknown('config', key, runner.catalog.settings)} (torch {runner.catalog.torch})")
