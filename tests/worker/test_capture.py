import textwrap

import pytest
import torch
from msgspec.structs import replace

from fuzzer.campaign import given
from fuzzer.model.events import Rewrite
from fuzzer.model.requests import Script
from fuzzer.model.routes import Route
from fuzzer.torch_internals.running import program
from oracles import Status
from tests.cases import with_planted


@pytest.fixture
def capture(runner, tmp_path):
    def run(text):
        path = tmp_path / "script.py"
        path.write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(text))
        return given.captured(runner, Script(path))

    return run


def test_inputs_keep_their_data_layout_and_sharing(capture):
    (case,) = capture("""
        base = torch.arange(20.0)
        torch.compile(lambda a, b: a.sum() + b)(base[3:15].view(3, 4).t(), base[10:12])
    """).cases
    a, b = program.input_maker(case)()
    assert (a.stride(), a.storage_offset(), b.tolist()) == ((1, 4), 3, [10.0, 11.0])
    assert a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def test_config_is_taken_from_wherever_it_was_set(capture):
    cases = capture("""
        from torch._inductor import config
        config.permute_fusion = True
        config.trace.enabled = False
        @torch.compile(options={"pre_grad_fusion_options": {"batch_linear": {"min_fuse_set_size": 2}}})
        def f(x): return x + 1
        f(torch.ones(2))
        with config.patch(force_shape_pad=True), torch.autocast("cpu", torch.bfloat16):
            torch.compile(lambda x: x @ x)(torch.ones(2, 2, requires_grad=True))
    """).cases
    assert cases[0].config == {
        "permute_fusion": True,
        "pre_grad_fusion_options": {"batch_linear": {"min_fuse_set_size": 2}},
    }
    assert (cases[1].config, cases[1].autocast, cases[1].training) == (
        {"permute_fusion": True, "force_shape_pad": True},
        "bfloat16",
        True,
    )


def test_a_model_with_other_operators_breaks_and_several_calls(capture, runner):
    captured = capture("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.conv, self.norm = nn.Embedding(9, 4), nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)
            def forward(self, ids):
                x = self.norm(self.conv(self.embed(ids).mT))
                print("a graph break")
                with torch.no_grad():
                    scale = x.abs().max(dim=-1, keepdim=True).values + torch.ones(1, device=x.device)
                x = torch.nn.functional.scaled_dot_product_attention(x, x, x) / scale
                return x.view(x.shape[0] * 2, -1)[..., 1:]
        model = Model()
        model.compile()
        for batch in (2, 3, 5):
            model(torch.randint(9, (batch, 6)))
        assert False, "after the calls"
    """)
    assert (captured.refusals, captured.transcript.ending) == ([], "it raised AssertionError: after the calls")
    assert any(case.later_calls for case in captured.cases)
    assert any(node.scopes == ("no_grad",) for case in captured.cases for node in case.nodes)
    for case in captured.cases:
        assert program.describe_values(case)
    assert {runner.probe(case, Route.DYNAMO).status for case in captured.cases[:2]} == {Status.PASSED}


def test_what_a_case_cannot_hold_is_cut_out_and_named(capture):
    captured = capture("""
        def f(x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.exp(),)).tanh()
        torch.compile(f)(torch.ones(2))
    """)
    (case,) = captured.cases
    assert [node.op.split(".")[1] for node in case.nodes] == ["sum", "gt", "exp", "tanh"]
    assert [call.left_out for call in captured.transcript.graph_calls] == [("cond",)]


def test_nan_survives_in_the_data_and_in_the_recipe_that_may_replace_it(capture):
    (case,) = capture("torch.compile(torch.relu)(torch.tensor([1.0, torch.nan]))").cases
    assert (case.inputs[0].data.poison, torch.isnan(program.input_maker(case)()[0]).tolist()) == ("nan", [False, True])


def test_what_a_case_cannot_carry_is_named(capture):
    captured = capture("""
        from torch._inductor import config, pattern_matcher as pm
        from torch._inductor.fx_passes import post_grad
        relu = pm.CallFunction(torch.ops.aten.relu.default, pm.Arg())
        pm.register_graph_pattern(relu, pass_dict=pm.PatternMatcherPass())(lambda match, x: None)
        config.fx_graph_cache, config.compile_threads, config.trace.enabled = False, 3, True
        f = torch.compile(lambda x: x + 1)
        for step in range(20):
            f(torch.full((2,), float(step % 14)))
        f(torch.tensor([torch.nan, 0]))
        pm.register_graph_pattern(relu, pass_dict=post_grad.pass_patterns[1])(lambda match, x: None)
        torch._functorch.config.activation_memory_budget = 0.5
        torch.compile(lambda x: x + 2, options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})(torch.ones(2))
    """)
    assert captured.replays[-1].omissions == (
        "it was replayed without config cpp.inject_relu_bug_TESTING_ONLY",
        "it was replayed without torch._functorch.config.activation_memory_budget",
        "it was replayed without the patterns that it added to torch's own passes",
    )
    assert [case.inputs[0].data.poison for case in captured.cases[:-1]] == [None] * 4 + ["nan"]


def test_an_ordinary_script_loses_nothing_and_one_pass_may_run_at_two_stages(capture):
    captured = capture("""
        def fuse(graph): pass
        options = {"post_grad_custom_pre_pass": fuse, "post_grad_custom_post_pass": fuse, "max_autotune": True}
        model = torch.compile(nn.Linear(2, 2), options=options, fullgraph=True)
        for step in range(4):
            model(torch.randn(3, 2)).sum().backward()
    """)
    assert ([replay.omissions for replay in captured.replays], captured.refusals) == ([()] * 4, [])
    stages = {custom.name: custom.stage for custom in captured.runner.custom}
    assert [stages[name] for name in captured.cases[0].extra_passes] == ["post_grad_pre", "post_grad_post"]


def test_a_pass_from_a_package_is_loaded_after_that_package(capture, tmp_path):
    (package := tmp_path / "loaded_first").mkdir()
    (package / "__init__.py").write_text("import torch\ntorch.set_up_by_the_package = True\n")
    (package / "passes.py").write_text("import torch\ntorch.set_up_by_the_package\ndef fuse(graph): pass\n")
    captured = capture("""
        from loaded_first.passes import fuse
        torch.compile(torch.sin, options={"post_grad_custom_pre_pass": fuse})(torch.randn(3))
    """)
    assert captured.runner.probe(captured.cases[0], Route.TRACE).status is Status.PASSED


def test_item_assignment_and_item_reach_the_passes_in_one_graph(capture, runner):
    captured = capture("""
        @torch.compile(fullgraph=True)
        def f(x, y):
            x[1:, :] = y.relu() * y.argmax().item()
            return x[x > 0].relu()
        f(torch.ones(3, 2), torch.tensor([[-1.0, 2.0], [-3.0, 0.0]]))
    """)
    assert (captured.refusals, captured.transcript.ending) == ([], None)
    (case,) = captured.cases
    planted = with_planted(runner, "relu_as_abs")
    outcome = planted.probe(replace(case, extra_passes=("relu_as_abs",)), Route.DYNAMO)
    assert (outcome.status, Rewrite("relu_as_abs") in outcome.fired) == (Status.FAILED, True)
