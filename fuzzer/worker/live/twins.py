"""Judges a graph that draws other random numbers than eager does, by a twin that the same backend compiles.

The twin has no dropout, and takes any other random numbers from eager's generator.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fuzzer.torch_internals.capturing.interception import copied
from fuzzer.worker.capture.collector import Sighting
from fuzzer.worker.live.storages import fresh
from oracles import Verdict
from oracles.differential import compare_metered

# The position and the name of each operator's probability.
_DROPOUT = {"scaled_dot_product_attention": (4, "dropout_p"), "multi_head_attention_forward": (10, "dropout_p")}


def judge_twin(sighting: Sighting, written: set[int]) -> Verdict:
    """`written` has the positions of the arguments that the graph updates."""
    compiled, switches, args = sighting.compiled, sighting.switches, sighting.args
    assert compiled.setup and compiled.backend
    twin = _without_dropout(copied(compiled.reference))
    is_dynamic = any(isinstance(node.meta.get("example_value"), torch.SymInt) for node in twin.graph.nodes)
    backend = compiled.backend
    candidate = torch.compile(_entry(twin), backend=lambda *given: backend(*given), dynamic=is_dynamic)

    def make_inputs() -> Sequence[Any]:
        torch.manual_seed(0)
        return fresh(args, lambda i, tensor: i not in written and isinstance(tensor, torch.nn.Parameter))

    def as_called(function: Any) -> Any:
        def call(*inputs: Any) -> Any:
            with dataclasses.replace(switches, generators=[]).applied():
                return function(*inputs)

        return call

    trains = switches.grad and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    sides = (as_called(twin.forward), as_called(candidate), make_inputs, trains, contextlib.nullcontext())
    with torch._inductor.config.patch(compiled.setup.settings | {"fallback_random": True}):
        verdict = compare_metered(*sides, draws_alike=True)
        # The draws of some operators depend on a layout that the compiler chooses.
        return compare_metered(*sides) if verdict.failed else verdict


def _entry(module: fx.GraphModule) -> Any:
    """With code of its own, so that Dynamo does not take one twin for a new version of the last."""

    def twin(*args: Any) -> Any:
        return module(*args)

    twin.__code__ = copy.copy(twin.__code__).replace(co_name=f"twin_{id(module)}")
    return twin


def _without_dropout(module: fx.GraphModule) -> fx.GraphModule:
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for node in (node for node in part.graph.nodes if node.op == "call_function"):
            name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")
            position, key = _DROPOUT.get(name, (1, "p") if "dropout" in name and "backward" not in name else (-1, ""))
            if 0 <= position < len(node.args):
                node.update_arg(position, 0.0)
            elif key in node.kwargs or key == "p":
                node.update_kwarg(key, 0.0)
        part.recompile()
    return module
