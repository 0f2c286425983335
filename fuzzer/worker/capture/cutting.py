"""Makes a graph that a case can hold of one that it cannot: by tracing through it, and cutting around the rest."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from fuzzer.torch_internals.capturing.eager_state import Switches
from fuzzer.worker.capture.graphs import is_holdable, is_plain
from fuzzer.worker.live.conversation import Conversation
from fuzzer.worker.live.eager_run import EagerRun
from fuzzer.worker.live.snapshot import Snapshot
from fuzzer.worker.live.storages import fresh


def needs_cutting(module: fx.GraphModule, args: Sequence[Any]) -> bool:
    tensors = (arg for arg in args if isinstance(arg, Tensor))
    return not (all(map(is_holdable, module.graph.nodes)) and all(map(is_plain, tensors)))


def held_part(module: fx.GraphModule, args: Sequence[Any]) -> tuple[fx.GraphModule, list[Any], list[str]]:
    """A graph, its arguments, and the names of what was cut out. The results of those are among the arguments."""
    # Transforms such as vmap and checkpointing leave only plain operators behind.
    if all(is_plain(arg) for arg in args if isinstance(arg, Tensor)):
        with contextlib.suppress(Exception):
            module = make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(*args)
            for node in module.graph.nodes:
                node.meta["example_value"] = node.meta.get("val")
            if not needs_cutting(module, args):
                return module, list(args), []
    cutter = _Cutter(module)
    names = [f"argument {i}" for i in range(len(args))]
    snapshot = Snapshot(cutter.cut, tuple(args), {}, names, Switches.current())
    if error := EagerRun(snapshot, Conversation("cutting")).error:
        raise error
    return fx.GraphModule(module, cutter.held), cutter.arguments, list(dict.fromkeys(cutter.left_out))


class _Cutter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.held, self.arguments, self.left_out = fx.Graph(), list[Any](), list[str]()
        self._start = self.held.create_node("output", "output", ((),))
        self._copies: dict[fx.Node, Any] = {}
        self._exposed: dict[fx.Node, None] = {}

    def cut(self, *args: Any) -> None:
        """As `run` does, which would also make a progress bar."""
        self.args_iter = iter(args)
        for node in self.graph.nodes:
            self.env[node] = self.run_node(node)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        known = all(source in self._copies for source in node.all_input_nodes)
        if node.op == "output":
            self._expose(node)
            self.held.erase_node(self._start)
            self.held.output(tuple(self._exposed))
        elif node.op.startswith("call") and known and is_holdable(node) and _are_plain(result):
            self._copies[node] = self.held.node_copy(node, self._copies.__getitem__)
            self._copies[node].meta["example_value"] = result
        else:
            if node.op.startswith("call") and node.target is not operator.getitem:
                self.left_out.append(_name_of(node, self.fetch_args_kwargs_from_env(node)))
                self._expose(node)
            # A call without a result, such as a kernel's launch, has written to its operands.
            for source in node.all_input_nodes if result is None else ():
                self._stand_in(source, self.env[source])
            self._stand_in(node, result)
        return result

    def _expose(self, user: fx.Node) -> None:
        for source in (source for source in user.all_input_nodes if isinstance(self.env[source], Tensor)):
            own = self._copies.get(source)
            if own is not None and own.op != "placeholder" and "empty" not in str(own.target):
                self._exposed[own] = None

    def _stand_in(self, node: fx.Node, value: Any) -> None:
        if isinstance(value, Tensor) and is_plain(value):
            with self.held.inserting_before(self._start):
                self._copies[node] = self.held.placeholder(f"cut_{len(self.arguments)}")
            self.arguments += fresh([value], lambda _, tensor: isinstance(tensor, torch.nn.Parameter))
        elif isinstance(value, bool | int | float):
            self._copies[node] = value


def _are_plain(result: Any) -> bool:
    return all(is_plain(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor))


def _name_of(node: fx.Node, operands: Any) -> str:
    kinds = {type(leaf).__name__ for leaf in tree_leaves(operands) if isinstance(leaf, Tensor) and not is_plain(leaf)}
    return getattr(node.target, "__name__", str(node.target)) + "".join(f" of a {kind}" for kind in sorted(kinds))
