"""Runs cases on both sides of a change, and sorts their failures into those of one side and those of both."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fuzzer.diff.brief import BEFORE, Brief
from fuzzer.diff.causes import Causes
from fuzzer.diff.control import hides_others
from fuzzer.diff.hints import callees_of, phrases_of
from fuzzer.diff.patience import Patience
from fuzzer.diff.tally import Tally, is_altered
from fuzzer.model.case import Case
from fuzzer.model.outcomes import GIVEN_UP, Outcome
from fuzzer.model.routes import Route
from fuzzer.runner.runner import Runner
from fuzzer.triage.faults import Failing
from fuzzer.triage.other_torch import fails_alike, is_spared, probed
from oracles import Status

# Features that an outcome gets beside the branches of both sides.
ALTERED, RIGHT_NUMBERS = "the change alters it", "its numbers are right"
# Of the cases that pass on the head, one in so many is built on the base too, to see what the change has fixed.
BOTH_BUILT_EVERY = 5
_SCREENING: dict[str, Any] = {"screening": True, "thorough": True}


class Comparer:
    """Each outcome is the head's. It has its failure only if the base was seen not to have that.

    What either side defers is deferred, since only the compile level can then compare them.
    """

    def __init__(
        self,
        brief: Brief,
        head: Runner,
        causes: Causes,
        tally: Tally,
        coverage: bool,
        patience: Patience | None,
        on_case: Callable[[Case, Route, Outcome], None],
    ) -> None:
        self._brief, self._head, self._base, self._causes, self._tally = brief, head, brief.base, causes, tally
        self._coverage, self._on_case, self._lock = coverage, on_case, threading.Lock()
        self._patience, self._bypasses = patience, frozenset[str]()
        self._leads: dict[str, Any] = {"callees": callees_of(brief.blocks), "phrases": phrases_of(brief.blocks)}

    def probe(self, case: Case, route: Route, is_small: bool = False) -> Outcome:
        tracing, options = self._brief.tracing_for(case, route), _SCREENING | {"keeps_code": bool(self._brief.texts)}
        began = time.monotonic()
        head = self._head.probe(case, route, coverage=self._coverage, tracing=tracing[0], **options)
        head = dataclasses.replace(head, seconds=time.monotonic() - began)
        base = probed(self._base, case, route, tracing=tracing[1], **options)
        return self._settled(case, route, head, base, is_altered(head, base), is_small)

    def sifted(self, cases: Sequence[Case]) -> Iterator[Outcome]:
        """Generating code takes a fraction of the time that building and judging it does, so that comes first.

        The cases that the change can affect are then built together, and on the base only if they fail.
        """
        rehearsed = list(map(self._rehearsed, cases))
        affected = {i: case for i, case in enumerate(cases) if self._brief.may_affect(case, *rehearsed[i])}
        heads = _together(self._head, {i: (case, _SCREENING) for i, case in affected.items()})
        again = {
            i: (heads[i].variant or case, {} if heads[i].failure else _SCREENING)
            for i, case in affected.items()
            if heads[i].failure or self._brief.fixes or case.seed % BOTH_BUILT_EVERY == 0
        }
        bases = _together(self._base, again)
        for i, case in enumerate(cases):
            head, base = _judged(rehearsed[i][0], heads.get(i)), _judged(rehearsed[i][1], bases.get(i))
            if head.failure and is_spared(head.failure, base):  # no verdict rests on a case's neighbours
                alone = self.probe(head.variant or case, Route.COMPILE)
                yield dataclasses.replace(alone, variant=alone.variant or head.variant)
            else:
                base = dataclasses.replace(base, variant=head.variant) if head.failure else base
                yield self._settled(case, Route.COMPILE, head, base, i in affected)

    def _rehearsed(self, case: Case) -> tuple[Outcome, Outcome]:
        """The head's and the base's. One stands for both if it is given up, or shows that the case meets no change.

        It shows that by taking only jumps that have been seen to lead past the change.
        """
        runners, tracing, first = (self._head, self._base), self._brief.tracing_throughout, self._brief.telling_side

        def on(side: int, limit: float | None = None) -> Outcome:
            launches, keeps_code = bool(self._brief.running_blocks), bool(self._brief.texts)
            wide = tracing[side]._replace(**self._leads) if side == (first or 0) else tracing[side]
            return runners[side].rehearse(case, launches, limit, tracing=wide, keeps_code=keeps_code)

        own = on(first or 0, self._patience.limit_for(case) if self._patience else None)
        if self._patience:
            self._patience.note(own.seconds)
        alike = dataclasses.replace(own, branches=frozenset())
        for_both = (alike, own) if first else (own, alike)
        if own.detail == GIVEN_UP or (first is not None and own.branches <= self._bypasses and not own.lost):
            return for_both
        other = on(not first)
        head, base = (dataclasses.replace(other, nearby=own.nearby), own) if first else (own, other)
        is_met = is_altered(head, base) or self._brief.jumps_to_the_change(_jumps_of(head, base))
        if first is None or is_met or own.status is not Status.PASSED:
            return head, base
        self._bypasses |= own.branches
        return for_both

    def _settled(
        self, case: Case, route: Route, head: Outcome, base: Outcome, altered: bool, is_small: bool = False
    ) -> Outcome:
        used = {text.feature for text in self._brief.texts if text.is_used(head, base)}
        head = dataclasses.replace(head, branches=head.branches | used, code=())
        there = _on_same_data(self._base, case, route, head, base)
        is_new = head.failure is not None and is_spared(head.failure, there)
        stays = head.failure is not None and fails_alike(head.failure, there)
        if stays:
            self._causes.staying.add(Failing(head.variant or case, head, route), is_small)
        if base.failure and is_spared(base.failure, _on_same_data(self._head, case, route, base, head)):
            self._causes.gone.add(Failing(base.variant or case, base, route), is_small)
        right = not (is_new or hides_others(head)) if head.failure else head.status is Status.PASSED
        with self._lock:
            self._tally.add(head, base, stays)
            self._on_case(case, route, head)
        features = _jumps_of(head, base)
        features |= {feature for feature, holds in ((ALTERED, altered), (RIGHT_NUMBERS, right)) if holds}
        failure, deferred = head.failure if is_new else None, tuple(dict.fromkeys((*head.deferred, *base.deferred)))
        return dataclasses.replace(head, failure=failure, deferred=deferred, branches=frozenset(features))


def _jumps_of(head: Outcome, base: Outcome) -> set[str]:
    return {*head.branches, *(BEFORE + jump for jump in base.branches)}


def _together(runner: Runner, asked: dict[int, tuple[Case, dict[str, Any]]]) -> dict[int, Outcome]:
    probes = [runner.probe_for(case, Route.COMPILE, **options) for case, options in asked.values()]
    found = zip(asked.items(), runner.built_together(probes), strict=True)
    return {
        i: outcome or probed(runner, case, Route.COMPILE, validates=False, **options)
        for (i, (case, options)), outcome in found
    }


def _judged(rehearsal: Outcome, verdict: Outcome | None) -> Outcome:
    if verdict is None:
        return rehearsal
    judged = ("status", "failure", "detail", "variant", "lost")
    return dataclasses.replace(rehearsal, **{name: getattr(verdict, name) for name in judged})


def _on_same_data(other: Runner, case: Case, route: Route, failed: Outcome, theirs: Outcome) -> Outcome:
    """Each side tries more data only while the case passes."""
    if failed.failure is None or failed.variant == theirs.variant:
        return theirs
    return probed(other, failed.variant or case, route, validates=False)
