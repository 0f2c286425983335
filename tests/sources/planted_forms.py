"""Passes in the forms that their authors have them, and an operator with a contract."""

import os
import signal

import torch
import torch.ao.quantization.fx._decomposed
from torch._inductor import pattern_matcher as pm
from torch._inductor.fx_passes import post_grad

import fuzzer

aten = torch.ops.aten


def _registered(search, replacement, count, patterns):
    pm.register_replacement(search, replacement, [torch.empty(4, 8) for _ in range(count)], pm.fwd_only, patterns)
    return patterns


def sine_of_sum(x, y):
    return (x + y).sin()


def from_the_cosine(x, y):
    return (y + x - torch.pi / 2).cos()


right_matcher = _registered(sine_of_sum, from_the_cosine, 2, pm.PatternMatcherPass())
wrong_matcher = _registered(lambda x: x.relu().neg(), lambda x: x.abs().neg(), 1, pm.PatternMatcherPass())


def takes_a_module(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.relu.default):
        node.target = aten.abs.default


class _Abs(torch.fx.Transformer):
    def call_function(self, target, args, kwargs):
        return super().call_function(aten.abs.default if target is aten.relu.default else target, args, kwargs)


def returns_a_module(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    return _Abs(module).transform()


def calls_its_graph_gm(gm):
    for node in gm.find_nodes(op="call_function", target=aten.relu.default):
        node.target = aten.abs.default


class Library:
    """It adds a pattern to one of torch's own matchers, as torchao does when it is imported."""

    def __init__(self):
        tree = pm.CallFunction(aten.erf.default, pm.CallFunction(aten.neg.default, pm.KeywordArg("x")))

        @pm.register_graph_pattern(tree, pass_dict=post_grad.pass_patterns[0])
        def as_if_even(match, x):
            match.replace_by_example(torch.erf, [x])

    def __call__(self, graph):
        pass


@torch.library.custom_op("forms::pairs", mutates_args=())
def pairs(x: torch.Tensor, by: int = 2) -> torch.Tensor:
    return x.clone()


pairs.register_fake(lambda x, by=2: torch.empty_like(x))
fuzzer.contract(pairs, lambda x, by: x.is_contiguous() and x.shape[-1] % by == 0)


@torch.library.custom_op("forms::dies_on_nan", mutates_args=())
def _dies_on_nan(x: torch.Tensor) -> torch.Tensor:
    if not x.isfinite().all():
        os.kill(os.getpid(), signal.SIGSEGV)
    return x.relu()


_dies_on_nan.register_fake(lambda x: torch.empty_like(x))


def dies_on_other_data(graph):
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        node.target = torch.ops.forms.dies_on_nan.default


def shifts_zero_points(graph):
    """It has no pattern that could be sampled."""
    for node in graph.nodes:
        if node.target is torch.ops.quantized_decomposed.quantize_per_tensor.default:
            node.update_arg(2, node.args[2] + 1)


def leaves_stale_metadata(graph):
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        node.target, node.args = aten.clamp_min.default, (*node.args, 0)
        node.meta["val"] = node.meta["val"].double()


def takes_inputs(module, example_inputs):
    assert all(isinstance(example, torch.Tensor) for example in example_inputs)
    return takes_a_module(module)
