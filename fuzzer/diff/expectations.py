"""Finds out, for a regression test, whether a pass should fire on a case, and how a test can tell."""

from fuzzer.model.case import Case
from fuzzer.model.events import Rewrite
from fuzzer.model.evidence import Evidence, Expected
from fuzzer.model.outcomes import Outcome
from fuzzer.model.routes import Route
from fuzzer.runner.runner import Runner
from fuzzer.triage.faults import Failing
from oracles import Status

# Lowering turns one into the other.
_UNSTEADY = ("aten.view.default", "aten.reshape.default")


def for_test(bad: Runner, good: Runner | None, failing: Failing, evidence: Evidence) -> tuple[Expected, ...]:
    """For the failing case and, if the pass fires there, for the nearest that passes.

    Without a `good` side, nothing says whether a fix will repair the rewrite or keep it from firing.
    """
    if failing.culprit is None:
        return (Expected(),)
    name, route = failing.culprit.name, Route.COMPILE if failing.route is Route.COMPILE else Route.DYNAMO

    def seen(runner: Runner, case: Case, on: bool = True) -> Outcome:
        return runner.probe(case, route, signs=True, validates=False, without=frozenset([Rewrite(name)] * (not on)))

    def fires(outcome: Outcome) -> bool:
        return any(rewrite.name == name for rewrite in outcome.fired)

    others, signs = list[Expected](), list[str]()
    if evidence.nearest and evidence.nearest[0].startswith("without"):
        difference, case = evidence.nearest
        near = seen(good or bad, case)
        if near.status is Status.PASSED and fires(near):
            signs = _telling(name, near, seen(good or bad, case, on=False))
            others = [Expected(True, sign, near.signs.get(sign, 0), difference, case) for sign in signs[:1]]
    if good is None:
        return Expected(), *others
    right = seen(good, failing.case)
    contrast = seen(good, failing.case, on=False) if fires(right) else seen(bad, failing.case)
    if contrast.failure is None or contrast.failure.inside is None:  # else the count was cut short
        signs = _telling(name, right, contrast) or signs
    own = [Expected(fires(right), sign, right.signs.get(sign, 0)) for sign in signs[:1]]
    return *(own or [Expected()]), *others


def _telling(name: str, one: Outcome, other: Outcome) -> list[str]:
    """The signs in which two compilations differ. The pass's own counter is the best, and any other the worst."""
    signs = (sign for sign in {*one.signs, *other.signs} if one.signs.get(sign, 0) != other.signs.get(sign, 0))
    steady = (sign for sign in signs if sign not in _UNSTEADY)
    return sorted(steady, key=lambda sign: ("." in sign or name not in sign, "." not in sign, sign))
