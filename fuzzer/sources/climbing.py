"""Tries many edits of a case without compiling any, and takes the one whose prospects are best."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from fuzzer.sources.mutator import Draft, seed_of_edit
from fuzzer.sources.prospects import Prospect, Prospects

STEPS = 10
BUILDING_ON_BEST = 0.5  # the other edits start from the case itself
IN_THE_PLACE_OF_ONE, ADDED = 0.45, 0.05  # how much a new operator counts
LUCK = 0.25  # the deviation of a factor's logarithm, by which a case that is rated lower sometimes wins


class Attempt(NamedTuple):
    draft: Draft
    prospect: Prospect
    edits: tuple[int, ...] = ()

    @classmethod
    def of(cls, draft: Draft, edits: tuple[int, ...] = ()) -> "Attempt":
        return cls(draft, Prospect.of(*draft), edits)


def climbed(draft: Draft, step: Callable[[Draft, int], Draft], prospects: Prospects, choice: Random) -> Attempt:
    """Nearly all is new about an operator that an edit brings in, so that counts for little or it would always win."""
    first = best = Attempt.of(draft)
    operators, highest = {call.operator for call in first.prospect.calls}, -1.0
    for _ in range(STEPS):
        source, seed = best if choice.random() < BUILDING_ON_BEST else first, seed_of_edit(choice)
        if (edited := step(source.draft, seed)) is source.draft:
            continue
        attempt = Attempt.of(edited, (*source.edits, seed))
        calls = attempt.prospect.calls
        share = IN_THE_PLACE_OF_ONE if len(calls) == len(first.prospect.calls) else ADDED
        novelty = prospects.novelty(call for call in calls if call.operator in operators)
        novelty += share * prospects.novelty(call for call in calls if call.operator not in operators)
        if (score := novelty * prospects.promise(attempt.prospect) * choice.lognormvariate(0, LUCK)) > highest:
            best, highest = attempt, score
    return best
