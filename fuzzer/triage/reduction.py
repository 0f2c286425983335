"""Shrinks an attributed failure while staying on its fault, and reads the finding's id off the result."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fuzzer.model import edits, operators, traits
from fuzzer.model.case import Case, storage_sizes
from fuzzer.model.errors import Stopped
from fuzzer.model.events import Rewrite
from fuzzer.model.faults import touched
from fuzzer.model.findings import Identity
from fuzzer.model.resizing import capped
from fuzzer.model.routes import Route
from fuzzer.runner.runner import Runner
from fuzzer.triage.attribution import by_cheapest_route
from fuzzer.triage.faults import Failing
from fuzzer.triage.minimize import reducer, structure
from fuzzer.triage.minimize.problem import OutOfTime, Problem

HUGE_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Effort:
    """With how many workers to shrink, and for how long.

    Unless it `keeps_kind`, a crash that only follows from a wrong dtype, say, shrinks to that wrong dtype.
    At the monotonic time `until`, the workers are stopped.
    """

    width: int = 1
    seconds: float = math.inf
    keeps_kind: bool = False
    on_progress: Callable[[Case], None] = lambda case: None
    until: float = math.inf


def lightened(runner: Runner, failing: Failing) -> Failing:
    """With drawn data in place of the user's, which is private, if it fails alike.

    Huge inputs get smaller sizes too, since each try of them takes seconds.
    """
    drawn = edits.with_inputs(failing.case, traits.with_recipe)
    if sum(storage_sizes(failing.case.inputs).values()) <= HUGE_ELEMENTS:
        again = failing.retried(runner, drawn) if drawn != failing.case else None
        return again if again and failing.failure.shows_like(again.failure) else failing
    for case in (capped(drawn, {}, 64), capped(drawn, {}, 16384), drawn):
        if case != failing.case and (smaller := failing.elsewhere(runner, case, failing.route)):
            return smaller
    return failing


def isolated(runner: Runner, failing: Failing) -> Failing:
    """If other fusions built the graph on which a pre-grad pass goes wrong, that graph as a case of its own.

    What the pass overlooks then shows in the case, as it does when a user writes such a graph.
    """
    event, targets = failing.failure.event, runner.catalog.targets
    if event is None or not event.pre_grad:
        return failing
    earlier = itertools.takewhile(lambda name: name != event.rewrite.name, (r.name for r in failing.outcome.fired))
    if not any(name in targets and targets[name].counts for name in earlier):
        return failing
    met = failing.probe(runner, watch=Rewrite(event.rewrite.name), validates=False).met
    return (met and failing.retried(runner, met)) or failing


def shrink(
    runner: Runner,
    failing: Failing,
    effort: Effort,
    passes: Sequence[reducer.Pass],
    is_wanted: Callable[[Failing], bool] = lambda _: True,
) -> tuple[Failing, bool]:
    """The simplest case with the same fault, and whether shrinking ran to its end rather than being stopped."""
    with contextlib.suppress(Stopped):
        failing = alone if (alone := isolated(runner, failing)) is failing or is_wanted(alone) else failing
    best, found, passing = failing, dict[int, Failing](), list(failing.neighbours)

    def shows_fault(candidate: Case) -> bool:
        other = best.retried(runner, candidate, passing.append)
        if other and (other.failure.kind is failing.failure.kind or not effort.keeps_kind) and is_wanted(other):
            found[id(candidate)] = other
        return id(candidate) in found

    def adopted(candidate: Case) -> None:
        nonlocal best
        best = found[id(candidate)]
        found.clear()
        effort.on_progress(candidate)

    describe = functools.partial(runner.describe, or_as_traced=True)
    problem = Problem(failing.case, shows_fault, describe, effort.width, effort.seconds, adopted)
    if event := failing.failure.event or failing.failure.diverged:
        with contextlib.suppress(OutOfTime, Stopped):
            structure.keep_region(problem, set(event.region))
    if best.route is Route.DYNAMO:
        # Without what needed Dynamo, every later step costs a fraction.
        reducer.reduce(problem, reducer.ESSENTIAL[:3])
        with contextlib.suppress(Stopped):
            best = by_cheapest_route(runner, best)
    if failing.graph_pass is None:  # its operators are all that tells such a fault from another
        passes = (*passes, structure.use_stand_ins)
    case, ended = reducer.reduce(problem, passes)
    names = zip(problem.case.nodes, case.nodes, strict=True)
    places = {new.name: best.places[old.name] for old, new in names if old.name in best.places}
    return replace(best, case=case, places=places, neighbours=tuple(passing)), ended


def identify(failing: Failing) -> Identity:
    case, failure, culprit = failing.case, failing.failure, failing.culprit
    if culprit and (failure.signature or failure.inside):
        # The place where a pass raises, or the process dies, says more than the case that got it there.
        return Identity(failure.kind, culprit.name, culprit.pattern, failure.signature)
    if culprit and failure.event and failure.event.lapse:
        return Identity(failure.kind, culprit.name, "", failure.event.lapse.name.lower())
    found = traits.traits_of(case)
    if culprit is None or failing.graph_pass is None:
        return Identity(failure.kind, culprit and culprit.name, "", failure.signature, found, telling_operators(case))
    return Identity(
        failure.kind, culprit.name, culprit.pattern, "", found, () if found else touched(failing.outcome, culprit.name)
    )


def telling_operators(case: Case) -> tuple[str, ...]:
    """Those of a case that fails without any pass. Which update shows a fault, and through which view, is chance."""
    updates = any(map(operators.mutates, case.nodes))
    if updates and any(spec.base for spec in case.inputs):
        return ()  # so is which operator reads an input that was changed through another
    own = [node for node in case.nodes if not operators.is_stand_in(node)] or case.nodes
    telling = [node for node in own if not (updates and (operators.mutates(node) or operators.is_view(node)))]
    return tuple(sorted(set(map(operators.name_of, telling or own))))[:6]
