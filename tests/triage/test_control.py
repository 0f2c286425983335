from types import SimpleNamespace

import pytest

from fuzzer.execute.protocol import Failure, Outcome, Rewrite, Route
from fuzzer.triage.attribution import Cause
from fuzzer.triage.control import blamed_elsewhere
from fuzzer.triage.finding import Identity
from fuzzer.triage.reduction import Reduced
from oracles import Kind, Status
from tests.cases import relu_of_addmm

STRIDE = Failure(Kind.STRIDE, "other strides")
BLAMED = Reduced(relu_of_addmm(), Cause(STRIDE, Route.PRE_GRAD, Rewrite("fuse")), Identity(Kind.STRIDE, "fuse"), True)


def lab_that_without_the_pass(failure):
    outcome = Outcome(Status.FAILED if failure else Status.PASSED, failure)
    return SimpleNamespace(probe=lambda *_, **__: outcome, catalog=SimpleNamespace(targets={}))


def test_a_failure_that_later_stages_have_without_the_pass_is_not_the_passes():
    failing, cause = blamed_elsewhere(lab_that_without_the_pass(STRIDE), BLAMED, Route.TRACE)
    assert (cause.culprit, failing.route) == (None, Route.TRACE)


@pytest.mark.parametrize("failure", [None, Failure(Kind.VALUES, "another fault")])
def test_otherwise_the_blame_stands(failure):
    assert blamed_elsewhere(lab_that_without_the_pass(failure), BLAMED, Route.TRACE) is None
