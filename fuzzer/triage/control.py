"""Checks an attribution by a fuller route than the one that made it."""

from fuzzer.case.vocabulary import FAKE_CUDA
from fuzzer.execute.lab import Lab
from fuzzer.execute.protocol import Route
from fuzzer.triage.attribution import Cause, attribute
from fuzzer.triage.duplicates import Failing
from fuzzer.triage.reduction import Reduced


def blamed_elsewhere(lab: Lab, reduced: Reduced, route: Route) -> tuple[Failing, Cause] | None:
    """The failure and its cause by `route`, if the case fails there alike with only its helpers on.

    A short route leaves out stages that may go wrong in the same way. The case's repro would then go on failing after
    the pass was fixed. A pass that raises, and a custom pass, are at fault whatever later stages do.
    """
    case, cause = reduced.case, reduced.cause
    if cause.culprit is None or cause.failure.inside or cause.culprit.name in case.extra_passes:
        return None
    route = min(route, Route.DYNAMO) if case.device == FAKE_CUDA else route
    if route <= cause.route:
        return None
    outcome = lab.probe(case, route, only=cause.helpers)
    if not cause.failure.resembles(outcome.failure):
        return None
    other = attribute(lab, case, outcome, route)
    return (Failing(case, outcome, route), other) if other and other.culprit != cause.culprit else None
