"""Whether another torch has a failure too."""

from typing import Any

from msgspec.structs import replace

from fuzzer.model.case import Case
from fuzzer.model.errors import InputError
from fuzzer.model.outcomes import Failure, Outcome
from fuzzer.model.routes import Route, least_route
from fuzzer.runner.runner import Runner
from fuzzer.triage.faults import Failing, apparent_fault
from oracles import Kind, Status
from oracles.verdict import DEPENDENT

# The oracles stop at the first failure, in these orders. Wrong numbers are news where there was a crash.
_COMPARED = (Kind.SHAPE, Kind.DTYPE, Kind.VALUES, Kind.MUTATION, Kind.GRADIENT, Kind.ALIAS, Kind.STRIDE)
_HIDING = (*((*_COMPARED, kind) for kind in DEPENDENT), (Kind.CRASH, Kind.ALIAS, Kind.STRIDE))


def fails_alike(failure: Failure, other: Outcome) -> bool:
    """A change may rename a function or move a line, so the same kind of failure on the same case is enough."""
    theirs = other.failure
    return theirs is not None and (theirs.kind is failure.kind or apparent_fault(theirs) == apparent_fault(failure))


def is_spared(failure: Failure, other: Outcome) -> bool:
    """Whether the other torch was seen not to have this failure. It was not if its judging ended earlier."""
    if other.status is Status.INVALID:
        return failure.kind is Kind.ACCEPTS_INVALID
    hiding = {kind for order in _HIDING if failure.kind in order for kind in order[: order.index(failure.kind)]}
    if other.failure and other.failure.kind in hiding:
        return False
    return other.status is not Status.INCONCLUSIVE and not fails_alike(failure, other)


def probed(runner: Runner, case: Case, route: Route, **options: Any) -> Outcome:
    try:
        return runner.probe(case, route, False, **options)
    except InputError as error:  # this torch lacks an operator of the case
        return Outcome(Status.INCONCLUSIVE, detail=str(error))


def repeated_on(other: Runner, failing: Failing, **options: Any) -> Outcome:
    only = None if failing.culprit else failing.only  # the other torch may have other names for the passes
    return probed(other, failing.case, max(failing.route, least_route(failing.case)), only=only, **options)


def compiled_on(other: Runner, case: Case) -> Outcome:
    device = other.catalog.confirming_device(case.device) or case.device
    return probed(other, replace(case, device=device), Route.COMPILE, validates=False)
