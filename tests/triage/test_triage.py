import dataclasses
import struct
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.model import traits
from fuzzer.model.case import Const, Data, Fill, Ref
from fuzzer.model.events import Rewrite
from fuzzer.model.evidence import Evidence
from fuzzer.model.findings import Finding, Identity, Novelty
from fuzzer.model.outcomes import Failure, Origin, Outcome
from fuzzer.model.passes import Stage, Target
from fuzzer.model.routes import Route
from fuzzer.triage import reduction
from fuzzer.triage.attribution import attribute
from fuzzer.triage.confirmation import add_context
from fuzzer.triage.faults import Failing
from fuzzer.triage.reduction import Effort, identify
from oracles import Kind, Status
from tests.cases import call, case_of, relu_of_addmm, tensor, with_planted


def failing(runner, case, *passes):
    case = replace(case, extra_passes=passes)
    return Failing(case, runner.probe(case, Route.TRACE), Route.TRACE)


@pytest.fixture
def investigator(runner, tmp_path):
    for name in ("two_faults", "widens_relu", "drops_alpha", "relu_as_clamp"):
        runner = with_planted(runner, name)
    return Investigator(runner, tmp_path, Policy(confirms=False))


def test_the_faulty_pass_is_named_among_those_that_fired(investigator):
    found = failing(investigator.runner, relu_of_addmm(alpha=3), "relu_as_clamp", "drops_alpha")
    cause = attribute(investigator.runner, found)
    assert {"relu_as_clamp", "drops_alpha"} <= {rewrite.name for rewrite in found.outcome.fired}
    assert cause.culprit == Rewrite("drops_alpha")


def test_a_wrong_view_is_confirmed_although_torch_compile_rebuilds_such_an_output(runner, tmp_path):
    runner = with_planted(runner, "drops_permute")
    investigator = Investigator(runner, tmp_path, Policy())
    case = case_of([tensor("x", 2, 2)], [call("y", "Tensor.permute", "x", 1, 0)])
    name = investigator.investigate(failing(runner, case, "drops_permute"), Effort(1, 60))
    assert (investigator.findings[name].pass_name, investigator.findings[name].confirmed) == ("drops_permute", True)


def test_a_late_pass_is_named_although_what_feeds_it_fires_only_in_backward(runner):
    name = "flips_addmm_with_a_computed_bias"
    runner = with_planted(runner, name, Stage.POST_GRAD_POST)
    inputs = [tensor("b", 4), tensor("x", 4, 4), tensor("w", 4, 4, requires_grad=True)]
    # The gradient of w is a sum of two products, which torch's `addmm` pattern fuses.
    nodes = [call("y", "torch.addmm", "b", "x", "w"), call("z", "torch.mm", "y", "w")]
    found = failing(runner, case_of(inputs, nodes, training=True), name)
    cause = attribute(runner, found)
    assert (cause.failure.kind, cause.culprit) == (Kind.GRADIENT, Rewrite(name))
    bisected = attribute(runner, dataclasses.replace(found, outcome=found.probe(runner, validates=False)))
    assert (bisected.culprit, bisected.failure.event) == (Rewrite(name), None)


def test_one_fault_has_one_id_and_two_faults_in_a_pass_have_two(investigator):
    def investigated(case):
        return investigator.investigate(failing(investigator.runner, case, "two_faults"), Effort())

    alpha = investigated(relu_of_addmm(alpha=3))
    assert investigated(relu_of_addmm("float64", training=True, alpha=-1, beta=2)) == alpha
    half = investigated(relu_of_addmm("float16"))
    assert investigated(relu_of_addmm("bfloat16", beta=2)) == half != alpha
    assert investigator.findings[alpha].identity.traits == ("alpha",)
    assert investigator.findings[alpha].nodes == 1


def test_huge_captured_data_is_given_up_before_anything_else_is_tried(investigator, monkeypatch):
    monkeypatch.setattr(reduction, "HUGE_ELEMENTS", 1000)
    case = relu_of_addmm(alpha=3)
    tall = tensor("x", 500, 8, data=Data(Fill.CAPTURED, captured=struct.pack("f", 1.0) * 4000))
    found = failing(investigator.runner, replace(case, inputs=(case.inputs[0], tall, case.inputs[2])), "drops_alpha")
    assert reduction.lightened(investigator.runner, found).case.inputs[1] == tensor("x", 64, 8)


def test_a_crash_that_only_follows_from_a_wrong_dtype_is_filed_under_that(investigator):
    case = relu_of_addmm()
    product = call("p", "torch.mm", "z", "v")
    case = replace(
        case,
        inputs=(*case.inputs, tensor("v", 6, 3)),
        nodes=(*case.nodes, product),
        outputs=(replace(case.outputs[0], name="p"),),
    )
    found = failing(investigator.runner, case, "widens_relu")
    assert found.outcome.failure.kind is Kind.CRASH
    assert investigator.findings[investigator.investigate(found, Effort())].kind is Kind.DTYPE


def test_a_view_that_raises_on_a_new_alias_is_filed_under_the_alias(runner, tmp_path):
    runner = with_planted(runner, "drops_clone", Stage.PRE_GRAD)
    copy = replace(call("y", "Tensor.clone", "x"), kwargs={"memory_format": Const("contiguous_format")})
    case = case_of([tensor("x", 4, 6, strides=(1, 4))], [copy, call("z", "Tensor.view", "y", -1)])
    investigator, found = Investigator(runner, tmp_path, Policy(confirms=False)), failing(runner, case, "drops_clone")
    assert found.outcome.failure.kind is Kind.CRASH
    assert investigator.findings[investigator.investigate(found, Effort())].kind is Kind.ALIAS


def test_an_alias_that_only_follows_from_a_wrong_stride_is_filed_under_that(runner, tmp_path):
    runner = with_planted(runner, "transposes_relu", Stage.PRE_GRAD)
    nodes = [call("y", "torch.relu", "x"), call("t", "Tensor.t", "y"), call("z", "Tensor.contiguous", "t")]
    found = failing(runner, case_of([tensor("x", 4, 6)], nodes, ["y", "z"]), "transposes_relu")
    investigator = Investigator(runner, tmp_path, Policy(confirms=False))
    assert found.outcome.failure.kind is Kind.ALIAS
    assert investigator.findings[investigator.investigate(found, Effort())].kind is Kind.STRIDE


def test_a_fault_without_a_pass_has_one_id_whichever_update_shows_it():
    def identity(*consumers):
        case = case_of([tensor("x", 2)], [call("y", "F.dropout", "x", 0.0), *consumers])
        return identify(Failing(case, Outcome(Status.FAILED, Failure(Kind.MUTATION, "")), Route.AOT))

    direct = identity(call("z", "Tensor.add_", "y", 1))
    assert direct == identity(call("v", "Tensor.unsqueeze", "y", 0), call("z", "Tensor.relu_", "v"))
    assert direct.operators == ("dropout",)


class Scripted:
    """A runner whose failures are a function of which of three rewrites run."""

    FIRST, SECOND, FUSION = Rewrite("normalize", "first"), Rewrite("normalize", "second"), Rewrite("fusion")
    catalog = SimpleNamespace(
        targets={"normalize": Target("normalize", True, helper=True), "fusion": Target("fusion", True)}
    )

    def __init__(self, failure_with):
        self._failure_with = failure_with

    def probe(self, case, route, only=None, **_):
        only = {self.FIRST, self.SECOND, self.FUSION} if only is None else only
        fired = tuple(r for r in (self.FIRST, self.SECOND, self.FUSION) if only & {r, Rewrite(r.name)})
        failure = self._failure_with(fired) if self.FUSION in fired else None
        return Outcome(Status.FAILED if failure else Status.PASSED, failure, fired)

    def cause(self):
        return attribute(self, Failing(relu_of_addmm(), self.probe(None, Route.TRACE), Route.TRACE))


def test_a_helper_is_never_run_in_part():
    runner = Scripted(lambda fired: Failure(Kind.VALUES, "wrong") if Scripted.FIRST in fired else None)
    assert runner.cause().only == {Rewrite("normalize"), Scripted.FUSION}


def test_a_difference_in_eager_alone_is_never_a_passes():
    runner = Scripted(lambda fired: Failure(Kind.VALUES, "in eager", Origin.EAGER, origin=Origin.EAGER))
    assert (runner.cause().culprit, runner.cause().only) == (None, frozenset())


def test_a_failure_that_does_not_repeat_is_flaky_and_fails_no_run(investigator):
    once = Outcome(Status.FAILED, Failure(Kind.VALUES, "once"), (Rewrite("relu_as_clamp"),))
    case = replace(relu_of_addmm(), extra_passes=("relu_as_clamp",))
    finding = investigator.findings[investigator.investigate(Failing(case, once, Route.TRACE), Effort())]
    assert (finding.status, finding.fails_run) == (Novelty.FLAKY, False)


def test_ids_never_change():
    assert Identity(Kind.VALUES, "addmm", traits=("alpha",)).id == "addmm-values-f91958"


def test_silent_wrong_results_under_the_default_config_rank_first():
    def finding(name, kind, **fields):
        return Finding(id=name, kind=kind, pass_name="p", device="cpu", nodes=1, dir="", **fields)

    ranked = [
        finding("c", Kind.CRASH, default_config=True, count=500),
        finding("b", Kind.VALUES),
        finding("a", Kind.VALUES, default_config=True, confirmed=False),
        finding("d", Kind.VALUES, default_config=True),
    ]
    assert [item.id for item in sorted(ranked, key=lambda item: item.rank)] == ["d", "c", "b", "a"]


def test_an_update_that_has_no_twin_without_the_underscore_is_triaged(investigator):
    case = relu_of_addmm(alpha=3)
    case = replace(
        case, nodes=(call("u", "Tensor.fill_diagonal_", "x", 2.0), *case.nodes), outputs=(Ref("z"), Ref("u"))
    )
    found = failing(investigator.runner, case, "drops_alpha")
    assert found.probe(investigator.runner, traits.without(found.case, traits.IN_PLACE)).status is Status.INVALID
    assert investigator.findings[investigator.investigate(found, Effort(1, 60))].pass_name == "drops_alpha"


def test_near_the_end_of_a_run_a_failure_is_confirmed_rather_than_shrunk(runner, tmp_path):
    runner = with_planted(runner, "drops_alpha")
    investigator, case = Investigator(runner, tmp_path, Policy()), relu_of_addmm(alpha=3)
    name = investigator.investigate(failing(runner, case, "drops_alpha"), Effort(1, 60, until=time.monotonic()))
    assert (investigator.findings[name].minimal, investigator.findings[name].confirmed) == (False, True)


def test_the_nearest_case_that_passes_lacks_one_trait(runner):
    runner = with_planted(runner, "drops_alpha")
    found = failing(runner, relu_of_addmm(alpha=3), "drops_alpha")
    add_context(runner, found, evidence := Evidence(found.failure))
    assert (evidence.nearest[0], evidence.nearest[1].nodes) == ("without alpha", relu_of_addmm().nodes)
