import contextlib
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from fuzzer.model.case import Layout
from fuzzer.model.events import Rewrite
from fuzzer.model.findings import Finding
from fuzzer.model.outcomes import Origin
from fuzzer.model.passes import Stage
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route, screening_route
from fuzzer.sources.generator import Generator, Selection
from fuzzer.torch_internals.running import program, routes
from fuzzer.worker import oracle_time
from fuzzer.worker.judge import judge
from oracles import Kind, Status
from tests.cases import call, case_of, relu_of_addmm, tensor, with_planted


def probe(runner, name, case, route=Route.TRACE, stage=Stage.POST_GRAD_PRE, **options):
    return with_planted(runner, name, stage).probe(replace(case, extra_passes=(name,)), route, **options)


@pytest.mark.parametrize("route", [Route.TRACE, Route.AOT, Route.DYNAMO, Route.COMPILE])
def test_every_route_sees_a_fault_and_switches_its_pass_off(runner, route):
    case = relu_of_addmm(alpha=3)
    outcome = probe(runner, "drops_alpha", case, route)
    assert (outcome.failure.kind, Rewrite("drops_alpha") in outcome.fired) == (Kind.VALUES, True)
    assert (
        probe(runner, "drops_alpha", case, route, without=frozenset({Rewrite("drops_alpha")})).status is Status.PASSED
    )


@pytest.mark.parametrize("device", ["fake-cuda", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_is_judged_on_a_gpu_real_or_not(runner, device):
    case = replace(relu_of_addmm(training=True), device=device)
    assert probe(runner, "relu_as_clamp", case, Route.AOT).status is Status.PASSED
    assert probe(runner, "relu_as_abs", case, Route.AOT).failure.kind is Kind.VALUES


@pytest.mark.parametrize(
    "node", [call("y", "torch.nan_to_num", "x"), call("y", "F.dropout", "x", 1.0), call("y", "F.dropout", "x", 0.5)]
)
def test_what_needs_a_real_gpu_is_no_failure_on_a_pretended_one(runner, node):
    assert runner.probe(case_of([tensor("x", 2)], [node], device="fake-cuda"), Route.TRACE).failure is None


def test_a_pass_that_changes_nothing_has_not_fired(runner):
    assert Rewrite("never_fires") not in probe(runner, "never_fires", relu_of_addmm()).fired


def test_a_handler_that_matches_but_changes_nothing_has_not_fired(runner):
    config = {"pre_grad_fusion_options": {"batch_relu": {}, "normalization_pass": {}, "merge_splits_pass": {}}}
    assert not runner.probe(replace(relu_of_addmm(), config=config), Route.PRE_GRAD).fired


@pytest.mark.parametrize(("name", "kind"), [("stale_metadata", Kind.SHAPE), ("out_of_order", Kind.CRASH)])
def test_the_graph_that_a_custom_pass_leaves_is_checked(runner, name, kind):
    assert probe(runner, name, relu_of_addmm()).failure.kind is kind


def test_an_exception_is_placed_in_its_pass(runner):
    failure = probe(runner, "raises", relu_of_addmm()).failure
    assert (failure.kind, failure.inside, failure.signature) == (
        Kind.CRASH,
        Rewrite("raises"),
        'raises: raise KeyError("planted")',
    )


@pytest.mark.parametrize(("name", "kind"), [("segfaults", Kind.CRASH), ("hangs", Kind.TIMEOUT)])
def test_a_dead_or_stuck_worker_costs_one_case_and_names_the_pass(runner, name, kind):
    failure = probe(runner, name, relu_of_addmm(), patience=0.2).failure
    assert (failure.kind, failure.inside) == (kind, Rewrite(name))
    assert runner.probe(relu_of_addmm(), Route.TRACE).status is Status.PASSED


def test_time_that_runs_out_in_the_oracles_is_no_timeout_of_the_pass(runner):
    case = case_of([tensor("x", 3, offset=1)], [call("y", "torch.relu", "x")])
    outcome = probe(runner, "stalls_the_oracles", case, patience=0.2)
    assert (outcome.status, outcome.failure) == (Status.INCONCLUSIVE, None)


def test_no_later_call_is_compiled_once_the_oracles_have_had_their_share(monkeypatch):
    case = case_of([tensor("x", 3)], [call("y", "torch.relu", "x")], later_calls=({"x": Layout((5,))},))
    assert judge(Probe(case, Route.DYNAMO)).status is Status.PASSED
    monkeypatch.setattr(oracle_time, "SHARE", 0.0)
    assert judge(Probe(case, Route.DYNAMO)).status is Status.INCONCLUSIVE


@pytest.mark.parametrize("route", [Route.AOT, Route.DYNAMO])
def test_a_detached_view_of_a_trained_output_raises_no_alarm(runner, route):
    nodes = [call("y", "torch.sin", "x"), call("d", "torch.detach", "y"), call("v", "Tensor.unsqueeze", "d", 0)]
    case = replace(case_of([tensor("x", 2, requires_grad=True)], nodes, ["y", "v"]), training=True)
    assert runner.probe(case, route).status is Status.PASSED


def test_a_correct_pre_grad_pass_raises_no_alarm_under_autocast_on_fake_cuda(runner):
    nodes = [call("y", "torch.mm", "x", "x"), call("z", "operator.add", "y", 2)]
    case = case_of([tensor("x", 3, 3)], nodes, device="fake-cuda", autocast="bfloat16")
    outcome = probe(runner, "mm_as_matmul", case, Route.PRE_GRAD, Stage.PRE_GRAD)
    assert (outcome.status, Rewrite("mm_as_matmul") in outcome.fired) == (Status.PASSED, True)


def test_metadata_inside_an_autocast_scope_raises_no_alarm(runner):
    product = replace(call("y", "torch.mm", "x", "x"), scopes=("autocast:bfloat16",))
    outcome = probe(runner, "mm_renamed", case_of([tensor("x", 3, 3)], [product]), Route.DYNAMO, Stage.PRE_GRAD)
    assert (outcome.status, Rewrite("mm_renamed") in outcome.fired) == (Status.PASSED, True)


def test_a_later_call_is_judged(runner):
    case = case_of([tensor("x", 0, 3)], [call("y", "torch.relu", "x")])
    assert probe(runner, "relu_as_abs", case, Route.DYNAMO).status is Status.PASSED
    later = replace(case, later_calls=({"x": Layout((5, 3), offset=1)},))
    assert probe(runner, "relu_as_abs", later, Route.DYNAMO).failure.detail.startswith("in call 2")


def judged_with_eager(monkeypatch, misaligned, case):
    """`misaligned` stands for what eager's kernel of relu does with such an operand."""
    monkeypatch.setattr(program, "function_of", lambda _: lambda x: misaligned(x) if x.storage_offset() else x.relu())
    monkeypatch.setattr(routes, "compiler", lambda *_, **__: contextlib.nullcontext(torch.relu))
    return judge(Probe(case, Route.TRACE))


def raising(message):
    return mock.Mock(side_effect=RuntimeError(message))


@pytest.mark.parametrize(
    ("misaligned", "first_offset", "status", "in_eager"),
    [
        pytest.param(raising("not supported"), 1, Status.INCONCLUSIVE, False, id="refuses"),
        pytest.param(raising("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED"), 0, Status.PASSED, False, id="in call 2"),
        pytest.param(raising("CUDA error: misaligned address"), 1, Status.FAILED, True, id="bad access"),
    ],
)
def test_what_eager_cannot_run_is_not_the_compilers_fault(monkeypatch, misaligned, first_offset, status, in_eager):
    later = ({"x": Layout((3,), offset=3)},)
    case = case_of([tensor("x", 3, offset=first_offset)], [call("y", "torch.relu", "x")], later_calls=later)
    outcome = judged_with_eager(monkeypatch, misaligned, case)
    assert (outcome.status, bool(outcome.failure and outcome.failure.origin is Origin.EAGER)) == (status, in_eager)


@torch.library.custom_op("planted::sixth", mutates_args=())
def sixth(x: torch.Tensor, error: float) -> torch.Tensor:
    return x / 6 * (1 + error if x.storage_offset() else 1)


@pytest.mark.parametrize(("error", "origin"), [(3e-8, None), (1e-3, Origin.EAGER)])
def test_an_error_of_eager_counts_beyond_the_default_tolerances_and_fails_no_run(monkeypatch, error, origin):
    monkeypatch.setattr(program, "function_of", lambda _: lambda x: sixth(x, error))
    monkeypatch.setattr(routes, "compiler", lambda *_, **__: contextlib.nullcontext(lambda x: x / 6))
    case = case_of([tensor("x", 8, offset=1, dtype="float64")], [call("y", "torch.relu", "x")])
    failure = judge(Probe(case, Route.TRACE)).failure
    assert (failure and failure.origin) is origin
    finding = Finding(id="a", kind=Kind.VALUES, pass_name=None, device="cpu", nodes=1, dir="", origin=origin)
    assert finding.fails_run is (origin is None)


def test_with_every_pass_off_rounding_raises_no_alarm(runner):
    generator = Generator(runner.catalog, Selection(families=("addmm", "pointwise", "linear3d")))
    cases = [generator.case(0, index)[0] for index in range(40)]
    outcomes = [runner.probe(case, screening_route(case, runner.catalog), only=frozenset()) for case in cases]
    assert not [o.failure for o in outcomes if o.failure and o.failure.kind in (Kind.VALUES, Kind.GRADIENT)]
    assert not any(outcome.fired for outcome in outcomes)


def test_a_group_of_tensors_can_be_an_output_of_the_graph_that_the_passes_get(runner):
    assert runner.probe(case_of([tensor("x", 4)], [call("y", "torch.split", "x", 2)]), Route.AOT).failure is None
