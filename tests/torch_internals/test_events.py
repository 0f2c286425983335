"""The hooks, the journal and the validation of single rewrites."""

import importlib.util
import inspect

import pytest
import torch
from msgspec.structs import replace
from torch._inductor.fx_passes import post_grad

from fuzzer.model.case import Data, Fill, Layout
from fuzzer.model.events import Aspect, Rewrite
from fuzzer.model.passes import Stage
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route, screening_route
from fuzzer.sources.generator import Generator, Selection
from fuzzer.torch_internals.finding import registry
from fuzzer.worker.judge import judge
from oracles import Kind, Status
from tests.cases import PLANTED, call, case_of, relu_of_addmm, tensor, with_planted

NEXT_RELEASE = """
from torch._inductor import pattern_matcher

patterns = [pattern_matcher.PatternMatcherPass()]


def brand_new_pass(graph):
    pass


def counting_pass(gm):
    return 0


def inner_passes(gm):
    with GraphTransformObserver(gm, "inner"):
        count = 0
        count += counting_pass(gm)


def is_ready(device):
    return True


def stage(gm):
    from torch._inductor.fx_passes.post_grad import remove_noop_ops

    if is_ready("cpu"):
        run(lambda graph: brand_new_pass(graph), remove_noop_ops, patterns, inner_passes)
"""


def event_of(runner, names, case, route, stage=Stage.POST_GRAD_PRE):
    for name in names:
        runner = with_planted(runner, name, stage)
    return runner.probe(replace(case, extra_passes=names), route).failure.event


@pytest.mark.parametrize("route", [Route.TRACE, Route.AOT, Route.DYNAMO, Route.COMPILE])
def test_the_event_at_fault_is_the_first_whose_sides_disagree(runner, route):
    event = event_of(runner, ("relu_as_clamp", "drops_alpha"), relu_of_addmm(alpha=3), route)
    assert (event.rewrite, event.aspect, event.region) == (Rewrite("drops_alpha"), Aspect.VALUES, ("y",))
    assert (event.source.file, event.function) == (str(PLANTED), "drops_alpha")
    assert "_replace(" in PLANTED.read_text().split("\n")[event.source.line - 1]
    assert f"> {event.source.line:4}" in event.excerpt
    assert ("alpha=3" in event.matched, "alpha=3" in event.before, "alpha=3" in event.after) == (True, True, False)


def test_an_event_is_validated_on_the_values_that_reach_it(runner):
    """Only a negative input tells abs from relu, and only the second call has any input."""
    case = case_of([tensor("x", 0, 3)], [call("y", "torch.relu", "x")], later_calls=({"x": Layout((5, 3))},))
    assert event_of(runner, ("relu_as_abs",), case, Route.DYNAMO).rewrite == Rewrite("relu_as_abs")
    positive = replace(
        relu_of_addmm(alpha=3), inputs=tuple(replace(s, data=Data(Fill.POSITIVE)) for s in relu_of_addmm().inputs)
    )
    assert event_of(runner, ("relu_as_abs", "drops_alpha"), positive, Route.AOT).rewrite == Rewrite("drops_alpha")


def test_a_call_that_takes_the_place_of_another_may_change_its_dtype(runner):
    name, nodes = "lifts_cast_and_adds", [call("y", "Tensor.t", "x"), call("z", "Tensor.double", "y")]
    case = case_of([tensor("x", 3, 3)], nodes, extra_passes=(name,))
    assert with_planted(runner, name, Stage.PRE_GRAD).probe(case, Route.AOT).failure.event.aspect is Aspect.VALUES


def test_a_crash_further_on_is_traced_to_the_node_that_changed(runner):
    case = case_of([tensor("x", 3, 3)], [call("y", "torch.relu", "x"), call("z", "torch.mm", "y", "x")])
    assert event_of(runner, ("widens_relu",), case, Route.TRACE).aspect is Aspect.DTYPE


def test_a_crash_has_its_line_and_its_traceback(runner):
    failure = (
        with_planted(runner, "raises").probe(replace(relu_of_addmm(), extra_passes=("raises",)), Route.TRACE).failure
    )
    assert (failure.event.aspect, failure.event.raised) == (Aspect.RAISES, "KeyError (planted)")
    assert f'{PLANTED}", line {failure.event.source.line}, in raises' in failure.traceback
    assert "/fuzzer/" not in failure.traceback


def test_a_pattern_is_shown_as_it_was_registered(runner):
    case = case_of(
        [tensor("x", 32, 32), tensor("b", 32)], [call("p", "torch.mm", "x", "x"), call("y", "torch.add", "p", "b")]
    )
    event = runner.probe(case, Route.TRACE, watch=Rewrite("addmm")).watched
    assert (event.source.file, event.function) == ("torch/_inductor/fx_passes/post_grad.py", "addmm")
    assert "aten.mm" in event.pattern
    assert event.region == ("p", "y")


def test_the_passes_of_a_later_release_are_found(tmp_path):
    (tmp_path / "later.py").write_text(NEXT_RELEASE)
    spec = importlib.util.spec_from_file_location("torch._inductor.fx_passes.later", tmp_path / "later.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    registry.read_stage(module.stage, False, found := registry.Registry({}))
    counts = {name: known.counts for name, known in found.functions.items()}
    assert counts == {"brand_new_pass": False, "remove_noop_ops": False, "counting_pass": True}
    assert list(found.matchers) == module.patterns


def test_a_change_that_no_hook_sees_is_still_an_event_with_its_line(monkeypatch):
    updater = post_grad.FakeTensorUpdater

    def meddles(module):
        graph = getattr(module, "graph", module)  # 2.11 passes the graph itself
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = torch.ops.aten.abs.default
        return updater(module)

    monkeypatch.setattr(post_grad, "FakeTensorUpdater", meddles)
    outcome = judge(Probe(relu_of_addmm(), Route.TRACE, only=frozenset()))
    assert outcome.fired == (Rewrite("post_grad_passes"),)
    assert outcome.failure.event.source.line == inspect.getsourcelines(meddles)[1] + 3


def test_every_pass_that_fires_is_hooked_and_can_be_named(runner):
    generator, targets = Generator(runner.catalog, Selection()), runner.catalog.targets
    cases = [generator.case(5, index)[0] for index in range(40)]
    fired = {r.name for case in cases for r in runner.probe(case, screening_route(case, runner.catalog)).fired}
    assert {name for name in fired if name not in targets or targets[name].stage} == set()
    general = sorted(name for name in fired if targets[name].general)
    assert Generator(runner.catalog, Selection(passes=tuple(general))).under_test == set(general) != set()


@pytest.mark.parametrize("route", [Route.DYNAMO, Route.COMPILE])
def test_a_case_that_dynamo_leaves_to_eager_has_not_passed(monkeypatch, route):
    case = case_of([tensor("x", 3)], [call("y", "torch.relu", "x")])
    monkeypatch.setattr(torch, "relu", torch.compiler.disable(lambda x: x.clamp_min(0)))
    outcome = judge(Probe(case, route))
    assert (outcome.status, "in eager" in outcome.detail) == (Status.INCONCLUSIVE, True)


def test_a_switched_off_dynamo_is_no_pass():
    with torch.compiler.set_stance("force_eager"):
        assert judge(Probe(relu_of_addmm(), Route.DYNAMO)).status is Status.INCONCLUSIVE


@pytest.mark.parametrize("reason", ["aot_autograd() does not yet handle this", "NYI: heads of that width"])
def test_what_torch_declines_on_purpose_is_no_fault(monkeypatch, reason):
    def declines(*_):
        raise AssertionError(reason)

    monkeypatch.setattr(post_grad, "FakeTensorUpdater", declines)
    outcome = judge(Probe(relu_of_addmm(), Route.TRACE))
    assert (outcome.status, "torch declines" in outcome.detail) == (Status.INCONCLUSIVE, True)
    monkeypatch.setattr(post_grad, "FakeTensorUpdater", lambda _: {}["a real mistake"])
    assert judge(Probe(relu_of_addmm(), Route.TRACE)).failure.kind is Kind.CRASH
