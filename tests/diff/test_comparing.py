"""Which cases have their code generated on both sides."""

import itertools
from pathlib import Path
from unittest import mock

from fuzzer.diff.blocks import Block, Half
from fuzzer.diff.brief import Brief
from fuzzer.diff.comparing import ALTERED, Comparer
from fuzzer.diff.owners import CodePlace
from fuzzer.diff.tally import Tally
from fuzzer.model.events import Rewrite, jump_name
from fuzzer.model.outcomes import Failure, Outcome
from fuzzer.model.routes import Route
from oracles import Kind, Status
from tests.cases import call, case_of, tensor

FILE = "torch/_inductor/lowering.py"
# In a function from line 10 on, the change removes line 13 from the body of the `if` in line 11.
BLOCK = Block(FILE, 13, Half(Path(), {}, within=(10, 13)), Half(Path(), {13: CodePlace(frozenset(), (10, 14), False)}))
PAST, THROUGH = (case_of([tensor("x", 2)], [call("y", op, "x")]) for op in ("torch.sin", "torch.cos"))


def side(past, through, digest):
    def rehearse(case, *_, **options):
        lines = past if case is PAST else through
        jumps = frozenset(jump_name(FILE, jump) for jump in itertools.pairwise(lines))
        return Outcome(Status.PASSED, branches=jumps, digest=digest * (case is THROUGH))

    runner = mock.Mock(rehearse=mock.Mock(side_effect=rehearse))
    runner.built_together = lambda probes: [Outcome(Status.PASSED)] * len(probes)
    return runner


def test_a_way_past_the_change_is_compared_once_and_one_through_it_each_time():
    head, base = side([10, 11, 13], [10, 11, 12, 13], "new"), side([10, 11, 14], [10, 11, 12, 13, 14], "old")
    brief = Brief(mock.Mock(is_patch=True), base, [BLOCK], {}, frozenset())
    comparer = Comparer(brief, head, mock.Mock(), Tally(), False, None, mock.Mock())
    outcomes = list(comparer.sifted([PAST, PAST, THROUGH, PAST, THROUGH]))
    assert [each.args[0] for each in base.rehearse.call_args_list] == [PAST, THROUGH, THROUGH]
    assert [ALTERED in outcome.branches for outcome in outcomes] == [False, False, True, False, True]
    assert outcomes[0] == outcomes[1]


def test_a_failure_on_which_the_base_has_no_verdict_tests_nothing_and_is_left_for_the_compile_level():
    jumps, waiting, tally = frozenset({jump_name(FILE, (12, 13))}), (Rewrite("a pass"),), Tally()
    head = mock.Mock(probe=lambda *_, **__: Outcome(Status.FAILED, Failure(Kind.CRASH, ""), branches=jumps))
    base = mock.Mock(probe=lambda *_, **__: Outcome(Status.INCONCLUSIVE, deferred=waiting, branches=jumps))
    brief = Brief(mock.Mock(is_patch=True), base, [BLOCK], {}, frozenset())
    outcome = Comparer(brief, head, mock.Mock(), tally, False, None, mock.Mock()).probe(PAST, Route.AOT)
    assert (outcome.failure, outcome.deferred, tally.head_jumps | tally.base_jumps) == (None, waiting, set())
