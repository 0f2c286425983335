"""Runs the reduction passes until none of them helps."""

import contextlib
from collections.abc import Callable, Sequence

from fuzzer.model.case import Case
from fuzzer.model.errors import Stopped
from fuzzer.triage.minimize import details, sizes, structure
from fuzzer.triage.minimize.problem import OutOfTime, Problem

Pass = Callable[[Problem], None]
# The most productive come first. These are enough to tell which fault a case has.
ESSENTIAL: tuple[Pass, ...] = (
    details.plain_data,
    structure.drop_outputs,
    details.drop_traits,
    structure.spell_numbers,
    structure.drop_nodes,
    structure.drop_list_members,
)
ALL: tuple[Pass, ...] = (
    *ESSENTIAL,
    details.drop_config,
    sizes.shrink_sizes,
    details.plain_calls,
    details.plain_inputs,
    sizes.shrink_ranks,
)


def reduce(problem: Problem, passes: Sequence[Pass] = ALL) -> tuple[Case, bool]:
    """The simplest case found, and whether it is 1-minimal: false if time ran out first."""
    with contextlib.suppress(OutOfTime, Stopped):
        before = None
        while before is not problem.case:
            before = problem.case
            for reduction in passes:
                reduction(problem)
        return structure.tidied(problem.case), True
    return structure.tidied(problem.case), False
