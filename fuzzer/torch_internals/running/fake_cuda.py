"""The `fake-cuda` device: a graph traced on the CPU is labelled CUDA for as long as passes look at it.

Tracing on fake CUDA tensors themselves needs a CUDA context for autograd and for indexing, so it cannot train.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor import decomposition
from torch._inductor.fx_passes import pad_mm, pre_grad
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from fuzzer.model.case import Case
from fuzzer.model.operators import name_of

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda", 0)
_ADDMM_ACTIVATION = (
    torch.ops.aten._addmm_activation.default,
    torch.ops.aten._addmm_activation,
    torch._addmm_activation,
)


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
        for method in (__getitem__, __setitem__, copy_, contiguous):
            stack.enter_context(mock.patch.object(FakeTensor, method.__name__, _on_cuda_only(method), create=True))
        yield


def _on_cuda_only(method: Callable[..., Any]) -> Callable[..., Any]:
    """These methods of Tensor select the device before they dispatch, which fails where there is none."""

    def chosen(tensor: FakeTensor, *args: Any, **kwargs: Any) -> Any:
        usual = getattr(torch.Tensor, method.__name__)
        return (method if tensor.fake_device.type == "cuda" else usual)(tensor, *args, **kwargs)

    return chosen


def __getitem__(tensor: Any, index: Any) -> Any:
    parts, dim = index if isinstance(index, tuple) else (index,), 0
    if not all(part is None or part is ... or isinstance(part, int | slice | torch.SymInt) for part in parts):
        return torch.Tensor.__getitem__(tensor, index)
    for position, part in enumerate(parts):
        if part is ...:
            dim = tensor.dim() - sum(later is not None for later in parts[position + 1 :])
        elif part is None:
            tensor, dim = tensor.unsqueeze(dim), dim + 1
        elif isinstance(part, slice):
            if part != slice(None):
                tensor = torch.ops.aten.slice.Tensor(tensor, dim, part.start, part.stop, part.step or 1)
            dim += 1
        else:
            tensor = tensor.select(dim, part)
    return tensor


def __setitem__(tensor: Any, index: Any, value: Any) -> None:
    (torch.ops.aten.copy_.default if isinstance(value, torch.Tensor) else torch.fill_)(tensor[index], value)


def copy_(tensor: Any, source: Any, non_blocking: bool = False) -> Any:
    return torch.ops.aten.copy_.default(tensor, source)


def contiguous(tensor: Any, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    return tensor if tensor.is_contiguous(memory_format=memory_format) else tensor.clone(memory_format=memory_format)


def decompositions() -> dict[Any, Any]:
    """Inductor's table without the forms of small products that it uses on the CPU alone."""
    products = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)
    return {op: rule for op, rule in decomposition.select_decomp_table().items() if op not in products}


def use_cuda_semantics(graph: Graph) -> None:
    """Makes `graph` compute on the CPU what it would on CUDA, where an operator means something else there."""
    for node in graph.nodes:
        if node.target in _ADDMM_ACTIVATION:
            node.target = _addmm_activation


def _addmm_activation(bias: Any, mat1: Any, mat2: Any, *, use_gelu: bool = False, **scales: Any) -> Any:
    """CUDA's GELU is the tanh form."""
    result = torch.addmm(bias, mat1, mat2, **scales)
    if _skips_activation(bias, mat1, mat2, **scales):
        return result
    return torch.nn.functional.gelu(result, approximate="tanh") if use_gelu else result.relu()


def _skips_activation(bias: Any, mat1: Any, mat2: Any, alpha: float = 1, beta: float = 1) -> bool:
    """Where that was seen on an H200 with torch 2.11. With `alpha=0`, some sizes and layouts escape it there."""
    scale = torch.tensor(alpha, dtype=torch.promote_types(mat1.dtype, torch.float32), device=mat1.device)
    one_row_in_cublaslt = len(mat1) == 1 and min(mat2.shape) > 1 and bias.dim() == 2 and beta == 1
    return not mat1.shape[1] or (one_row_in_cublaslt and not scale)


def _relabel(graph: Graph, device: torch.device) -> None:
    for node in graph.nodes:
        for value in tree_leaves([node.meta.get("val"), node.meta.get("example_value")]):
            if isinstance(value, FakeTensor):
                value.fake_device = device
        if isinstance(node.kwargs.get("device"), torch.device):
            node.update_kwarg("device", device)
        for position in [i for i, arg in enumerate(node.args) if isinstance(arg, torch.device)]:
            node.update_arg(position, device)


def on_cpu(case: Case, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """One call from a graph that is still labelled, as the CPU has to make it."""
    if function in _ADDMM_ACTIVATION and not calls_addmm_activation(case):
        function = _addmm_activation
    args, kwargs = map_aggregate((args, kwargs), lambda arg: _CPU if isinstance(arg, torch.device) else arg)
    return function, args, kwargs


def calls_addmm_activation(case: Case) -> bool:
    """Eager then has the CPU's meaning of that operator, and the graph must keep it."""
    return any(name_of(node) == "_addmm_activation" for node in case.nodes)
