"""Builds the FX graph that Dynamo would capture for a case, without paying for Dynamo."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from fuzzer.model.case import Arg, Case, Const, ListOf, Node, Ref, Slice, TupleOf
from fuzzer.model.operators import spelling_of
from fuzzer.model.vocabulary import real_device
from fuzzer.torch_internals.running import operator_table

_CONSTANTS = {"...": ..., "nan": math.nan, "inf": math.inf, "-inf": -math.inf}


def build_module(case: Case, examples: Sequence[torch.Tensor] | None) -> fx.GraphModule:
    """With `examples`, each node is also run to get its `example_value`, which pre-grad passes read."""
    graph = fx.Graph()
    made: dict[Ref, fx.Node] = {}
    pieces = defaultdict(set)
    for ref in (*case.outputs, *(ref for node in case.nodes for ref in node.refs())):
        if ref.index is not None:
            pieces[ref.name].add(ref.index)

    def value(arg: Arg) -> Any:
        match arg:
            case Ref():
                return made[arg]
            case ListOf(items):
                return [value(item) for item in items]
            case TupleOf(items):
                return tuple(value(item) for item in items)
            case Slice(items):
                return slice(*map(value, items))
            case Const("device"):
                return real_device(case.device)
            case Const(name):
                return _CONSTANTS[name] if name in _CONSTANTS else getattr(torch, name)
        return arg

    def define(ref: Ref, node: fx.Node) -> None:
        made[ref] = node
        if examples is not None:
            node.meta["example_value"] = _run(node)

    for i, spec in enumerate(case.inputs):
        made[Ref(spec.name)] = graph.placeholder(f"x{i}")
        if examples is not None:
            made[Ref(spec.name)].meta["example_value"] = examples[i]
    for position, node in enumerate(case.nodes):
        args, kwargs = tuple(map(value, node.args)), {key: value(arg) for key, arg in node.kwargs.items()}
        define(Ref(node.name), _call(graph, node, args, kwargs))
        made[Ref(node.name)].meta["stack_trace"] = f"v{position} = ..."  # as Dynamo quotes the case's source
        for index in sorted(pieces[node.name]):
            define(Ref(node.name, index), graph.call_function(operator.getitem, (made[Ref(node.name)], index)))
    outputs = []
    for ref in case.outputs:  # a graph returns tensors, and no groups of them
        group = made[ref].meta.get("example_value")
        parts = [Ref(ref.name, i) for i in range(len(group))] if isinstance(group, list | tuple) else [ref]
        for part in (part for part in parts if part not in made):
            define(part, graph.call_function(operator.getitem, (made[ref], part.index)))
        outputs += parts
    graph.output(tuple(made[ref] for ref in outputs))
    module: fx.GraphModule = _LazyGraphModule(torch.nn.Module(), graph)
    return module


def _call(graph: fx.Graph, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
    space, name, _ = spelling_of(node.op)
    if space == "Tensor":
        return graph.call_method(name, args, kwargs)
    if space == "attribute":
        return graph.call_function(getattr, (args[0], name))
    return graph.call_function(operator_table.resolve(node.op), args, kwargs)


def _run(node: fx.Node) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["example_value"])
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)
