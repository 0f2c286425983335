"""A graph as it was at one moment. It can be printed and run after the passes have gone on changing the graph."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from fuzzer.model.events import MAX_RECORDED_NODES

# Dynamo, AOTAutograd and make_fx number a graph's inputs. AOTAutograd's `primals` start from 1.
_NUMBERED = re.compile(r"(?:l_x|x|args?_?|(primals_))(\d+)", re.IGNORECASE)


class Call(NamedTuple):
    op: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def operands(self) -> list[Node]:
        found: list[Node] = []
        map_arg((self.args, self.kwargs), found.append)
        return found

    @property
    def name(self) -> str:
        return str(getattr(self.target, "overloadpacket", None) or getattr(self.target, "__name__", self.target))


def calls_of(graph: Graph) -> dict[Node, Call]:
    """A node's arguments are replaced, never changed, so they need no copy."""
    return {node: Call(node.op, node.target, node.args, node.kwargs) for node in graph.nodes}


def whole_state(graph: Graph) -> object:
    return [(node, node.target, node.args, node.kwargs) for node in graph.nodes]


def recorded_value(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def position_of(placeholder: Node) -> int | None:
    """Which of a case's inputs it stands for."""
    numbered = _NUMBERED.match(placeholder.name)
    return int(numbered[2]) - bool(numbered[1]) if numbered else None


def as_lowered(function: Any) -> Any:
    """Lowering takes an update of a list of tensors to return that list, and passes rely on it."""
    name = getattr(getattr(function, "overloadpacket", None), "__name__", "")
    if not (name.startswith("_foreach_") and name.endswith("_")):
        return function
    return lambda tensors, *args, **kwargs: (function(tensors, *args, **kwargs), tensors)[1]


class NodeRaised(Exception):
    """Its cause is what the node raised."""

    def __init__(self, node: Node) -> None:
        self.node = node


@dataclass(frozen=True)
class Snapshot:
    """`attributes` are the constants and submodules that the nodes name."""

    calls: dict[Node, Call]
    attributes: dict[Node, Any]

    @classmethod
    def of(cls, graph: Graph) -> "Snapshot | None":
        """None for a large graph, where a copy for each rewrite would take quadratic time."""
        if len(graph.nodes) > MAX_RECORDED_NODES:
            return None
        calls = calls_of(graph)
        named = (node for node, call in calls.items() if call.op in ("get_attr", "call_module"))
        return cls(calls, {node: _attribute(graph, node) for node in named})

    def text(self, nodes: list[Node] | None = None) -> str:
        lines = []
        for node in (node for node in self.calls if nodes is None or node in nodes):
            call, value = self.calls[node], recorded_value(node)
            kind = f": {str(value.dtype)[6:]}{list(value.shape)}" if isinstance(value, torch.Tensor) else ""
            arguments = [*map(str, call.args), *(f"{key}={arg}" for key, arg in call.kwargs.items())]
            if call.op == "output":
                lines.append(f"return {call.args[0]}")
            else:
                lines.append(f"{node}{kind}" + f" = {call.name}({', '.join(arguments)})" * call.op.startswith("call"))
        return "\n".join(lines)

    def module(self) -> GraphModule:
        """A graph of its own. Raises KeyError if a node uses one that is erased or comes later."""
        graph, copies = Graph(), dict[Node, Node]()
        for node, call in self.calls.items():
            args, kwargs = map_arg((call.args, call.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(call.op, call.target, args, kwargs, node.name)
            copies[node].meta = dict(node.meta)
        return GraphModule({str(node.target): value for node, value in self.attributes.items()}, graph)

    def with_arguments(self, change: Callable[[Any], Any]) -> "Snapshot":
        calls = {node: Call(*call[:2], *map_aggregate(call[2:], change)) for node, call in self.calls.items()}
        return Snapshot(calls, self.attributes)

    def sources_of(self, node: Node) -> set[Node]:
        """The node, and all that it is computed from."""
        found, waiting = set(), [node]
        while waiting:
            if (node := waiting.pop()) in self.calls and node not in found:
                found.add(node)
                waiting += self.calls[node].operands
        return found

    def run(self, inputs: Mapping[str, Any], perform: Callable[[Node, Any, Any, Any], Any]) -> Any:
        """`perform` is given each node with its function and arguments. `inputs` go by the placeholders' names.

        A node is run early if another needs it, since a pass may leave the sorting to a later one.
        """
        values: dict[Node, Any] = {}

        def value_of(node: Node, user: Node) -> Any:
            if node not in values:
                if node not in self.calls or node in started:
                    raise NodeRaised(user) from RuntimeError(f"{user} uses {node}, which is erased or needs {user}")
                started.add(node)
                call = self.calls[node]
                args, kwargs = map_arg((call.args, call.kwargs), lambda operand: value_of(operand, node))
                try:
                    values[node] = perform(node, self._function(node, inputs), args, kwargs)
                except Exception as error:
                    raise NodeRaised(node) from error
            return values[node]

        started: set[Node] = set()
        return [value_of(node, node) for node in self.calls][-1]

    def _function(self, node: Node, inputs: Mapping[str, Any]) -> Any:
        call = self.calls[node]
        match call.op:
            case "placeholder":
                return lambda *_: inputs[node.name]
            case "get_attr":
                return lambda: self.attributes[node]
            case "call_module":
                return self.attributes[node]
            case "call_method":
                return lambda owner, *args, **kwargs: getattr(owner, call.target)(*args, **kwargs)
            case "output":
                return lambda results: results
        return as_lowered(call.target)


def _attribute(graph: Graph, node: Node) -> Any:
    try:
        return operator.attrgetter(str(node.target))(graph.owning_module)
    except AttributeError:
        return None  # the pass's mistake, which shows when the graph runs
