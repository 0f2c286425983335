"""Checks the graph that a custom pass leaves behind, which later passes trust."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import Failure
from fuzzer.torch_internals.hooking.snapshots import recorded_value
from oracles import Kind

LINT, METADATA = "lint", "metadata"


def check_graph(graph: Graph, changed: Sequence[Node], rewrite: Rewrite) -> Failure | None:
    """Lint, which includes order, and the recorded dtype and shape of each node in `changed`.

    A node with no recorded value is no fault: Inductor fills those in.
    """
    try:
        graph.lint()
    except (RuntimeError, AssertionError) as error:
        detail = f"the graph fails lint after the pass: {str(error).partition(chr(10))[0][:200]}"
        return Failure(Kind.CRASH, detail, LINT, inside=rewrite, graph_check=True)
    if graph.find_nodes(op="call_function", target=torch.amp.autocast_mode._enter_autocast):
        return None  # a node's dtype then depends on where it stands
    computed: dict[Node, Any] = {}
    for node in changed:
        recorded, actual = recorded_value(node), _computed(node, computed)
        if actual is not None:
            computed[node] = actual
        if isinstance(recorded, torch.Tensor) and isinstance(actual, torch.Tensor):
            kind = Kind.DTYPE if recorded.dtype != actual.dtype else Kind.SHAPE if _differ(recorded, actual) else None
            if kind:
                detail = (
                    f"after the pass, the metadata of {node} says {recorded.dtype}{list(recorded.shape)}, "
                    f"but it computes {actual.dtype}{list(actual.shape)}"
                )
                return Failure(kind, detail, METADATA, inside=rewrite, graph_check=True)
    return None


def _differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dim() != b.dim() or any(statically_known_true(m != n) for m, n in zip(a.shape, b.shape, strict=True))


def _computed(node: Node, computed: dict[Node, Any]) -> Any:
    values = {source: computed.get(source, recorded_value(source)) for source in node.all_input_nodes}
    if not node.op.startswith("call") or any(value is None for value in values.values()):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    mode = detect_fake_mode(list(values.values())) or contextlib.nullcontext()
    # A node that cannot run at all fails the compilation by itself, with a better message.
    with contextlib.suppress(Exception), torch.no_grad(), mode:
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)
    return None
