"""Finds the narrowest Inductor setting with which a user's own program no longer has a fault."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from fuzzer.model.case import Case
from fuzzer.model.passes import Target
from fuzzer.model.requests import PATIENCE, SLOW_TO_COMPILE_NODES
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import OPTION_GROUPS
from fuzzer.runner.runner import Runner
from oracles import Status


def workaround(runner: Runner, case: Case, pass_name: str | None) -> dict[str, Any]:
    """Settings with which `case` was seen to pass without that pass firing. Empty if none was found."""
    target = runner.catalog.targets.get(pass_name or "")
    compiles = runner.catalog.runs_kernels(case.device) and len(case.nodes) <= SLOW_TO_COMPILE_NODES
    route = Route.COMPILE if compiles else Route.DYNAMO
    for settings in _candidates(case, target) if target else ():
        outcome = runner.probe(replace(case, config=case.config | settings), route, validates=False, patience=PATIENCE)
        if outcome.status is Status.PASSED and all(rewrite.name != pass_name for rewrite in outcome.fired):
            return settings
    return {}


def _candidates(case: Case, target: Target) -> Iterator[dict[str, Any]]:
    for key in reversed(target.switch):
        if key in OPTION_GROUPS:
            yield {key: {name: options for name, options in case.config.get(key, {}).items() if name != target.name}}
        elif case.config.get(key):
            yield {key: False}
    yield from ({key: False} for key in target.off_switches)
