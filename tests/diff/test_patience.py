"""Giving up the cases whose code takes far longer than that of the others."""

from msgspec.structs import replace

from fuzzer.diff.patience import REMEMBERED, UNLIMITED_EVERY, Patience
from fuzzer.diff.tally import Tally
from fuzzer.model.outcomes import GIVEN_UP
from oracles import Status
from tests.cases import call, case_of, tensor

CASE = case_of([tensor("x", 4, 6)], [call("y", "torch.cummin", "x", 1), call("z", "torch.sin", "x")], seed=1)


def test_a_case_that_is_given_up_leaves_its_worker_as_it_was(runner):
    before, cut, after = (runner.rehearse(CASE, launches=False, limit=limit) for limit in (None, 0.0, 100.0))
    assert (cut.status, cut.detail, cut.lost) == (Status.INCONCLUSIVE, GIVEN_UP, False)
    assert (after.status, after.digest) == (Status.PASSED, before.digest)
    tally = Tally()
    tally.add(cut, cut, fails_alike=False)
    tally.add(after, before, fails_alike=False)
    assert tally.compared == 1


def test_only_an_outlier_is_given_up():
    patience = Patience()
    for seconds in [0.5] * REMEMBERED + [30.0]:
        patience.note(seconds)
    assert 0.5 < patience.limit_for(CASE) < 2
    assert patience.limit_for(replace(CASE, seed=UNLIMITED_EVERY)) is None
    for _ in range(2 * REMEMBERED):
        patience.note(min(patience.limit_for(CASE), 30.0))
    assert patience.limit_for(CASE) > 30
