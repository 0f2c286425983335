"""Turns each usual form of a pass into what Inductor's hooks take: a function that edits a graph in place."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from torch._guards import detect_fake_mode
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg
from torch.fx.graph_module import _copy_attr


def graph_pass(given: Any) -> Callable[[Graph], None]:
    """For a PatternMatcherPass, or a callable on a graph or a GraphModule, which may return a new one."""

    def run(graph: Graph) -> None:
        run_on(graph, given)

    return run


def callable_of(given: Any) -> Any:
    return given if callable(given) else given.apply


def takes_examples(given: Any) -> bool:
    """Whether it asks for the graph's inputs as well, as a backend of Dynamo does."""
    _, *others = inspect.signature(callable_of(given)).parameters.values() or [None]
    return any(each.default is each.empty and each.name.endswith("inputs") for each in others[:1] if each)


def _value_of(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def run_on(graph: Graph, given: Any, *others: Any) -> bool:
    """Whether Inductor could not have run it as it is."""
    function = callable_of(given)
    examples = [_value_of(node) for node in graph.find_nodes(op="placeholder")] if takes_examples(given) else None
    others = others if examples is None else (examples,)
    annotation = str(next(iter(inspect.signature(function).parameters.values())).annotation)
    takes_module = "Module" in annotation and "Graph" not in annotation.replace("GraphModule", "")
    try:
        result = function(graph.owning_module if takes_module else graph, *others)
    except AttributeError as error:  # nothing but its code says what it takes
        if error.obj is not graph or not hasattr(graph.owning_module, str(error.name)):
            raise
        result, takes_module = function(graph.owning_module, *others), True
    result = getattr(result, "graph_module", result)  # that of a PassResult
    new = result.graph if isinstance(result, GraphModule) else result
    if is_new := isinstance(new, Graph) and new is not graph:
        _adopt(graph, new)
    return takes_module or is_new or function is not given or examples is not None


def _adopt(graph: Graph, new: Graph) -> None:
    """`graph` keeps its inputs, and computes what `new` does."""
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    old = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    copies = dict(zip(new.find_nodes(op="placeholder"), inputs, strict=True))
    for node in (node for node in new.nodes if node.op in ("get_attr", "call_module") and new.owning_module):
        _copy_attr(new.owning_module, graph.owning_module, node.target)  # type: ignore[arg-type]
    with graph.inserting_before(output):
        output.args = (graph.graph_copy(new, copies),)
    for node in reversed(old):
        graph.erase_node(node)
    _fill_in_values(graph, "val" if any("val" in node.meta for node in inputs) else "example_value")


def _fill_in_values(graph: Graph, key: str) -> None:
    """Later passes read each node's fake value, which a transform that traces anew does not keep."""

    def value(node: Node) -> Any:
        return node.meta.get(key)

    assert graph.owning_module is not None
    mode = detect_fake_mode([value(node) for node in graph.find_nodes(op="placeholder")])
    interpreter = Interpreter(graph.owning_module)
    for node in (node for node in graph.nodes if key not in node.meta and node.op not in ("placeholder", "output")):
        with mode or contextlib.nullcontext():
            made = getattr(interpreter, node.op)(node.target, *map_arg((node.args, node.kwargs), value))
        node.meta[key] = mode.from_tensor(made) if mode and node.op == "get_attr" and hasattr(made, "dtype") else made
