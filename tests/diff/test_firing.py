"""Which changes in firing are red, and what a review then exits with."""

import pytest

from fuzzer.cli.run_options import RunOptions
from fuzzer.diff.tally import FEWEST_LOST_CASES, Tally
from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import Outcome
from fuzzer.model.review import Review
from fuzzer.model.summary import Summary
from oracles import Status

FUSE = Rewrite("fuse", "relu")
FIRES, LEAVES = Outcome(Status.PASSED, fired=(FUSE,)), Outcome(Status.PASSED)
STOPS = [(LEAVES, FIRES)] * FEWEST_LOST_CASES


@pytest.mark.parametrize(
    ("cases", "kept", "status", "is_doubtful"),
    [
        (STOPS, [FUSE], 1, False),
        ([(LEAVES, Outcome(Status.PASSED, deferred=(FUSE,)))] * FEWEST_LOST_CASES, [FUSE], 1, False),
        (STOPS, [Rewrite("fuse")], 1, False),
        (STOPS, [Rewrite("fuse", "tanh")], 0, False),
        ([*STOPS, (FIRES, FIRES)], [FUSE], 0, False),
        ([*STOPS, (FIRES, LEAVES)], [FUSE], 0, False),
        (STOPS[1:], [FUSE], 0, True),
        (STOPS[1:], [Rewrite("fuse", "tanh")], 0, False),
    ],
    ids=["lost", "lowering pattern", "whole pass", "removed", "narrower", "other cases", "few cases", "few, removed"],
)
def test_only_a_rewrite_that_is_still_there_and_never_fires_is_red(cases, kept, status, is_doubtful):
    tally = Tally()
    for head, base in cases:
        tally.add(head, base, fails_alike=False)
    summary = Summary(torch="", diff=Review(base="", firing=tally.judged_firing(kept)))
    assert (RunOptions().exit(summary).exit_code, tally.maybe_lost("fuse", kept)) == (status, is_doubtful)
    assert list(summary.diff.changed_firing) == ["fuse relu"]
