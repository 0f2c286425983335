"""The `fake-cuda` device: a graph traced on the CPU is labelled CUDA for as long as passes look at it.

Tracing on fake CUDA tensors themselves needs a CUDA context for autograd and for indexing, so it cannot train.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor import decomposition
from torch._inductor.fx_passes import pad_mm, pre_grad
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda", 0)


@contextlib.contextmanager
def labelled_cuda(graph: Graph) -> Iterator[None]:
    _relabel(graph, _CUDA)
    try:
        yield
    finally:
        _relabel(graph, _CPU)


@contextlib.contextmanager
def gpu_gates_open() -> Iterator[None]:
    """Answers the questions about the machine that stand before GPU-only passes."""
    with contextlib.ExitStack() as stack:
        for owner, name, answer in (
            (pre_grad, "is_cpu_device", False),
            (pad_mm, "has_triton", True),
            (pad_mm, "has_triton_for_device", True),
            (torch.cuda, "get_device_capability", (9, 0)),
        ):
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, lambda *_, answer=answer, **__: answer))
        yield


def decompositions() -> dict[Any, Any]:
    """Inductor's table without the forms of small products that it uses on the CPU alone."""
    products = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)
    return {op: rule for op, rule in decomposition.select_decomp_table().items() if op not in products}


def _relabel(graph: Graph, device: torch.device) -> None:
    for node in graph.nodes:
        for value in tree_leaves([node.meta.get("val"), node.meta.get("example_value")]):
            if isinstance(value, FakeTensor):
                value.fake_device = device
        if isinstance(node.kwargs.get("device"), torch.device):
            node.update_kwarg("device", device)
