import pytest

from fuzzer.diff.control import is_spared
from fuzzer.diff.tally import Tally
from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import Failure, Outcome
from oracles import Kind, Status


@pytest.mark.parametrize(
    ("before", "after", "is_new"),
    [
        (Kind.VALUES, Kind.STRIDE, False),
        (Kind.SHAPE, Kind.VALUES, False),
        (Kind.CRASH, Kind.STRIDE, False),
        (Kind.VALUES, Kind.VALUES, False),
        (Kind.STRIDE, Kind.VALUES, True),
        (Kind.VALUES, Kind.CRASH, True),
        (Kind.CRASH, Kind.VALUES, True),
    ],
)
def test_a_fault_that_another_one_hid_is_not_new(before, after, is_new):
    assert is_spared(Failure(after, ""), Outcome(Status.FAILED, Failure(before, ""))) is is_new


@pytest.mark.parametrize(("before", "started"), [(Kind.CRASH, {"fuse": 1}), (Kind.VALUES, {})])
def test_a_case_that_crashed_before_is_newly_taken(before, started):
    tally, fired = Tally(), (Rewrite("fuse"),)
    tally.add(Outcome(Status.PASSED, fired=fired), Outcome(Status.FAILED, Failure(before, ""), fired), False)
    assert tally.started_well == started
