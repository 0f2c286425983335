import pytest

from fuzzer.model.outcomes import Failure, Outcome
from fuzzer.triage.other_torch import is_spared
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
