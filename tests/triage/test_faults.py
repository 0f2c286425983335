from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from fuzzer.model.events import Aspect, Event, Rewrite, Source
from fuzzer.model.outcomes import Failure, Origin, Outcome
from fuzzer.model.routes import Route
from fuzzer.triage.attribution import by_cheapest_route
from fuzzer.triage.faults import Failing, apparent_fault, is_due_to, lies_elsewhere
from oracles import Kind, Status
from tests.cases import relu_of_addmm


def seen_by(name, function="rewrite", line=1, kind=Kind.STRIDE):
    event = Event(Rewrite(name), Source("p.py", function, line), aspect=Aspect.ALIAS, site=function)
    return Failure(kind, "wrong", event=event)


STRIDE = Failure(Kind.STRIDE, "other strides")
PASSES, UNCLEAR = Outcome(Status.PASSED), Outcome(Status.INCONCLUSIVE)


def fails(failure):
    return Outcome(Status.FAILED, failure)


def asked(rule, failure, fired, control):
    case = replace(relu_of_addmm(), extra_passes=("fuse",))
    failing = Failing(case, Outcome(Status.FAILED, failure, (Rewrite(fired),)), Route.TRACE)
    return rule(SimpleNamespace(probe=lambda *_, **__: control), failing, {"fuse"})


@pytest.mark.parametrize(
    ("failure", "fired", "control", "due"),
    [
        pytest.param(STRIDE, "fuse", PASSES, True, id="goes"),
        pytest.param(STRIDE, "fuse", fails(Failure(Kind.VALUES, "another")), True, id="another takes its place"),
        pytest.param(STRIDE, "fuse", fails(STRIDE), False, id="stays"),
        pytest.param(STRIDE, "fuse", UNCLEAR, None, id="the control does not tell"),
        pytest.param(STRIDE, "other", PASSES, False, id="did not fire"),
        pytest.param(Failure(Kind.VALUES, "", origin=Origin.EAGER), "fuse", PASSES, False, id="eager's own"),
        pytest.param(Failure(Kind.CRASH, "", inside=Rewrite("fuse")), "fuse", fails(STRIDE), True, id="raised inside"),
        pytest.param(seen_by("fuse"), "fuse", fails(seen_by("twin")), True, id="a twin takes over"),
        pytest.param(STRIDE, "fuse", fails(seen_by("twin")), True, id="a twin takes over from a lowering pattern"),
        pytest.param(seen_by("fuse"), "fuse", fails(STRIDE), False, id="stays without any rewrite"),
    ],
)
def test_what_is_due_to_a_pass(failure, fired, control, due):
    assert asked(is_due_to, failure, fired, control) is due
    assert asked(lies_elsewhere, failure, fired, control) is (due is False)


def test_a_custom_pass_may_trust_a_graph_that_tracing_let_through():
    assert asked(lies_elsewhere, Failure(Kind.ACCEPTS_INVALID, "it runs"), "fuse", Outcome(Status.INVALID))


def test_a_fault_is_its_site_whatever_the_line_or_the_symptom():
    assert apparent_fault(seen_by("fuse")) == apparent_fault(seen_by("fuse", line=9, kind=Kind.VALUES))
    assert apparent_fault(seen_by("fuse")) != apparent_fault(seen_by("fuse", function="other"))
    assert apparent_fault(seen_by("fuse")) != apparent_fault(STRIDE)


@pytest.mark.parametrize(("blamed", "route"), [("fuse", Route.TRACE), ("takes_over", Route.COMPILE)])
def test_a_cheaper_route_is_not_taken_if_a_pass_that_had_not_fired_goes_wrong_there(blamed, route):
    """Where a pattern that needs lowering is skipped, another may take its nodes and have a fault of its own."""
    cheaper = Outcome(Status.FAILED, seen_by(blamed), (Rewrite(blamed),))
    runner = SimpleNamespace(probe=lambda *_, **__: cheaper, catalog=SimpleNamespace(targets={}))
    compiled = Failing(relu_of_addmm(), Outcome(Status.FAILED, STRIDE, (Rewrite("fuse"),)), Route.COMPILE)
    assert by_cheapest_route(runner, compiled).route is route
