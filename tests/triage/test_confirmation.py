"""The runner is scripted, since a real hang takes minutes and a real machine's trouble cannot be timed."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from fuzzer.campaign.judging import judge_given
from fuzzer.model.errors import Stopped
from fuzzer.model.events import Rewrite
from fuzzer.model.evidence import WITHOUT_PASS, Evidence
from fuzzer.model.faults import Fault
from fuzzer.model.outcomes import Failure, Origin, Outcome
from fuzzer.model.routes import Route
from fuzzer.triage.causes import Cause
from fuzzer.triage.confirmation import CUT_SHORT, as_reported, by_original, confirm
from fuzzer.triage.faults import Failing
from oracles import Kind, Status
from tests.cases import relu_of_addmm

CULPRIT = Rewrite("fuse")
CRASH = Outcome(Status.FAILED, Failure(Kind.CRASH, "the graph is broken"), (CULPRIT,))
HANG = Outcome(Status.FAILED, Failure(Kind.TIMEOUT, "it did not end"), detail="it did not end", lost=True)
IN_EAGER = Outcome(Status.FAILED, Failure(Kind.VALUES, "in eager", Origin.EAGER, origin=Origin.EAGER), (CULPRIT,))
WRONG = Outcome(Status.FAILED, Failure(Kind.VALUES, "2 is not 3"), (CULPRIT,))
PASSES, UNCLEAR = Outcome(Status.PASSED), Outcome(Status.INCONCLUSIVE, detail="the machine ran short")


def scripted(compiled, control, fuller=Route.COMPILE):
    def probe(case, route, without=(), **_):
        outcome = CRASH if route is not fuller else control if without else compiled
        if outcome is Stopped:
            raise Stopped
        return outcome

    catalog = SimpleNamespace(targets={}, confirming_device=lambda device: device, runs_kernels=bool)
    return SimpleNamespace(probe=probe, catalog=catalog)


def confirmed(runner, compiles=True):
    evidence = Evidence(CRASH.failure)
    other = confirm(runner, Failing(relu_of_addmm(), CRASH, Route.PRE_GRAD, culprit=CULPRIT), evidence, compiles)
    return evidence, other


@pytest.mark.parametrize(
    ("compiled", "control", "answer", "obstacle"),
    [
        pytest.param(CRASH, PASSES, True, "", id="goes with the pass"),
        pytest.param(HANG, PASSES, True, "", id="hangs only with the pass"),
        pytest.param(PASSES, PASSES, False, "", id="not shown"),
        pytest.param(CRASH, CRASH, False, "", id="stays without the pass"),
        pytest.param(IN_EAGER, PASSES, False, "", id="only eager differs from float64"),
        pytest.param(HANG, HANG, None, "did not end", id="too slow either way"),
        pytest.param(UNCLEAR, PASSES, None, "ran short", id="no answer with the pass"),
        pytest.param(CRASH, UNCLEAR, None, "ran short", id="no answer without it"),
        pytest.param(CRASH, Stopped, None, CUT_SHORT, id="stopped"),
    ],
)
def test_only_both_experiments_give_a_yes_and_one_that_could_not_run_gives_no_no(compiled, control, answer, obstacle):
    evidence, _ = confirmed(scripted(compiled, control))
    assert (evidence.confirmed, bool(evidence.obstacle)) == (answer, bool(obstacle))
    assert obstacle in evidence.obstacle
    assert evidence.failure == (compiled.failure if answer else CRASH.failure)


def test_the_control_is_reported_only_if_it_ran():
    assert confirmed(scripted(CRASH, PASSES))[0].ablation[WITHOUT_PASS] == "agrees with eager"
    assert WITHOUT_PASS not in confirmed(scripted(PASSES, PASSES))[0].ablation


@pytest.mark.parametrize(("compiles", "route"), [(True, Route.COMPILE), (False, Route.TRACE)])
def test_a_failure_that_later_stages_have_without_the_pass_is_handed_back(compiles, route):
    _, other = confirmed(scripted(CRASH, CRASH, route), compiles)
    assert (other.route, other.culprit) == (route, None)
    assert confirmed(scripted(CRASH, PASSES, route), compiles)[1] is None


@pytest.mark.parametrize(
    ("needs", "compiled", "without_alpha", "answer"),
    [
        pytest.param(("alpha",), WRONG, PASSES, True, id="goes with the cause's trait"),
        pytest.param(("alpha",), WRONG, WRONG, False, id="stays without it"),
        pytest.param(("alpha",), WRONG, UNCLEAR, False, id="no answer without it"),
        pytest.param((), CRASH, CRASH, True, id="needs none, and is of the same kind"),
        pytest.param((), WRONG, WRONG, False, id="needs none, and is of another"),
    ],
)
def test_another_fault_in_a_case_that_was_not_shrunk_confirms_nothing(needs, compiled, without_alpha, answer):
    case, runner = relu_of_addmm(alpha=3), scripted(compiled, PASSES)
    usual = runner.probe
    runner.probe = lambda other, *args, **options: usual(other, *args, **options) if other == case else without_alpha
    original = Failing(case, CRASH, Route.TRACE, culprit=CULPRIT)
    assert bool(by_original(runner, original, Cause("id", Fault("fuse", "invalid", needs)))) == answer


def test_a_given_case_that_hangs_is_examined_at_the_passes_level():
    failing = judge_given(scripted(HANG, HANG), relu_of_addmm(), to_shrink=False).result
    assert (failing.outcome, failing.route) == (CRASH, Route.TRACE)


@pytest.mark.parametrize(
    ("device", "kind", "config"),
    [
        ("fake-cuda", Kind.ACCEPTS_INVALID, {"shape_padding": False}),
        ("cuda", Kind.ACCEPTS_INVALID, {"shape_padding": False}),
        ("cuda", Kind.VALUES, {}),
        ("cpu", Kind.ACCEPTS_INVALID, {}),
    ],
)
def test_an_invalid_product_is_kept_from_being_timed_on_a_gpu(device, kind, config):
    failing = Failing(replace(relu_of_addmm(), device=device), Outcome(Status.FAILED, Failure(kind, "")), Route.TRACE)
    assert as_reported(failing).case.config == config
