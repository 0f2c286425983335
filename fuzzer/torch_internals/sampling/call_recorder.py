"""Writes the calls of torch that a function makes into a graph, as they are spelled."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops import auto_functionalize
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves, tree_map_only


class CallRecorder(TorchFunctionMode):
    """A tensor that no recorded call made becomes an input. A call that raises leaves no trace."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []
        self.functionalizes_by_first_version = False
        self._graph = fx.Graph()
        self._start = self._graph.create_node("output", "output", ((),))
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}

    def module(self, results: Any) -> fx.GraphModule:
        self._graph.erase_node(self._start)
        self._graph.output(tuple(self._nodes[id(t)][1] for t in tree_leaves(results) if id(t) in self._nodes))
        return fx.GraphModule(torch.nn.Module(), self._graph)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (auto_functionalize.auto_functionalized, auto_functionalize.auto_functionalized_v2):
            with self:
                return self._on_copies(func, args[0], kwargs)
        result = func(*args, **kwargs)
        owner, _, name = (resolve_name(func) or "").removesuffix(".__get__").rpartition(".")
        makes = any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        if not (makes or name == "__setitem__" or getattr(_schema_of(func), "is_mutable", False)):
            return result
        operands, keywords = fx.node.map_aggregate((args, kwargs), self._operand)
        if getattr(func, "__name__", "") == "__get__":
            node = self._graph.call_function(getattr, (*operands, name))
        elif owner == "torch.Tensor":
            node = self._graph.call_method(func.__name__, operands, keywords)
        else:
            node = self._graph.call_function(func, operands, keywords)
        node.meta["example_value"] = result
        if isinstance(result, Tensor):
            # `x.float()` may be `x` itself, and the two have to stay apart for another dtype.
            result = result.detach() if id(result) in self._nodes and not name.endswith("_") else result
            self._nodes[id(result)] = result, node
        for index, piece in enumerate(result if isinstance(result, list | tuple) else ()):
            self._nodes[id(piece)] = piece, self._graph.call_function(operator.getitem, (node, index))
        return result

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            with self._graph.inserting_before(self._start):
                self._nodes[id(value)] = value, self._graph.placeholder(f"x{len(self.inputs)}")
            self.inputs.append(value)
        return self._nodes[id(value)][1]

    def _on_copies(self, func: Any, mutating: Any, kwargs: dict[str, Any]) -> Any:
        """A pattern spells a mutating operator as functionalization leaves it, and a model calls it on a tensor."""
        dense: Any
        if func is auto_functionalize.auto_functionalized:
            self.functionalizes_by_first_version = True
            names, dense = (
                auto_functionalize.get_mutable_args(mutating)[0],
                auto_functionalize.auto_functionalized_dense,
            )
        else:
            names, dense = ["_all_bases"], auto_functionalize.auto_functionalized_v2_dense
        return dense(mutating, (), **kwargs | tree_map_only(Tensor, Tensor.clone, {n: kwargs[n] for n in names}))


def _schema_of(function: Any) -> Any:
    return getattr(getattr(function, "default", function), "_schema", None)
