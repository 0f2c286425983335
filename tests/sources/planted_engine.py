"""Passes and operators in the manner of a serving engine, each with a fault beside its registered example."""

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor import pattern_matcher as pm

aten = torch.ops.aten


@torch.library.custom_op("engine::scale_into", mutates_args=("out",))
def scale_into(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> None:
    out.copy_(x * scale)


@torch.library.custom_op("engine::sin_scale_into", mutates_args=("out",))
def sin_scale_into(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> None:
    out.copy_(x.sin() * scale.flatten()[0])  # wrong for more than one scale


class SinScale:
    def register(self, patterns):
        def pattern(out, x, scale):
            return auto_functionalized(torch.ops.engine.scale_into.default, out=out, x=x.sin(), scale=scale)[1]

        def replacement(out, x, scale):
            return auto_functionalized(torch.ops.engine.sin_scale_into.default, out=out, x=x, scale=scale)[1]

        examples = [torch.empty(3, 8), torch.empty(3, 8), torch.empty(1)]
        pm.register_replacement(pattern, replacement, examples, pm.fwd_only, patterns)


class Cosines:
    def register(self, patterns):
        tree = pm.CallFunction(aten.cos.default, pm.CallFunction(aten.neg.default, pm.KeywordArg("x")))

        @pm.register_graph_pattern(tree, pass_dict=patterns)
        def even(match, x):
            match.replace_by_example(torch.cos, [x])


class Manager:
    def __init__(self, fusions=(Cosines, SinScale)):
        self.matchers = [pm.PatternMatcherPass() for _ in fusions]
        for fusion, patterns in zip(fusions, self.matchers, strict=True):
            fusion().register(patterns)

    def __call__(self, graph):
        for patterns in self.matchers:
            patterns.apply(graph)


def long_cumprod(graph):
    """No recipe makes this operator."""
    for node in graph.find_nodes(op="call_function", target=aten.cumprod.default):
        if node.meta["val"].numel() > 700:
            node.target = aten.cumsum.default
