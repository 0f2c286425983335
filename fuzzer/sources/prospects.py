"""Rates a case before it is compiled. An edit costs a fiftieth of a compilation, so it pays to choose among many."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuzzer.model.case import Case
from fuzzer.model.outcomes import Values
from fuzzer.sources.circumstances import Circumstances, circumstances_of
from fuzzer.sources.costs import SECONDS_PER_COST, cost_of

# Pairs of facts are counted by their hashes, so that a long run needs no more memory than a short one.
SLOTS, MOST_COUNTED = 1 << 23, 255
LEARNING_RATE, AVERAGING_RATE = 0.6, 0.05
WORTH_OF_ANY_CASE = 0.03


class Prospect(NamedTuple):
    calls: Sequence[Circumstances] = ()
    cost: float = 1.0

    @classmethod
    def of(cls, case: Case, values: Values) -> "Prospect":
        return cls(circumstances_of(case, values), cost_of(case, values))


@dataclass
class _Average:
    """Of the latest values."""

    value: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.count += 1
        self.value += max(AVERAGING_RATE, 1 / self.count) * (value - self.value)


class Prospects:
    """What it knows depends on the order in which cases end, so it serves only runs without a count of cases."""

    def __init__(self) -> None:
        self._tried = bytearray(SLOTS)
        self._weights: defaultdict[str, float] = defaultdict(float)
        self._usual_surprise, self._usual_promise = _Average(), _Average()

    def novelty(self, calls: Iterable[Circumstances]) -> float:
        """How much of what these calls meet has seldom or never been tried with their operators."""
        return math.sqrt(sum(1 / (1 + self._tried[slot]) ** 2 for slot in set(_slots(calls))))

    def promise(self, prospect: Prospect) -> float:
        """The worth for its time that earlier cases lead one to expect, as a multiple of a usual case's."""
        return math.exp(self._log_promise(prospect) - self._usual_promise.value)

    def note_tried(self, prospect: Prospect) -> None:
        for slot in set(_slots(prospect.calls)):
            self._tried[slot] = min(self._tried[slot] + 1, MOST_COUNTED)
        self._usual_promise.add(self._log_promise(prospect))

    def learn(self, prospect: Prospect, worth: float, seconds: float) -> None:
        """One step of a linear model. It predicts the logarithm of a case's worth, less that of its unforeseen cost."""
        surprise = math.log((worth + WORTH_OF_ANY_CASE) * prospect.cost * SECONDS_PER_COST / seconds)
        self._usual_surprise.add(surprise)
        names = _predictors(prospect.calls)
        error = surprise - self._usual_surprise.value - sum(self._weights[name] for name in names)
        for name in names:
            self._weights[name] += LEARNING_RATE * error / len(names)

    def _log_promise(self, prospect: Prospect) -> float:
        return sum(self._weights.get(name, 0.0) for name in _predictors(prospect.calls)) - math.log(prospect.cost)


def _slots(calls: Iterable[Circumstances]) -> Iterator[int]:
    for operator, facts, neighbours in calls:
        keys = sorted(hash((operator, fact)) for fact in facts)
        yield from ((3 * first + second) % SLOTS for first, second in itertools.combinations(keys, 2))
        yield from (hash((operator, neighbour)) % SLOTS for neighbour in neighbours)


def _predictors(calls: Iterable[Circumstances]) -> set[str]:
    return {f"{owner} {fact}" for call in calls for fact in call.facts for owner in (call.operator, "")}
