"""The `fake-cuda` device: a graph traced on the CPU is labelled CUDA for as long as passes look at it.

Tracing on fake CUDA tensors themselves needs a CUDA context for autograd and for indexing, so it cannot train.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._guards import TracingContext
from torch._inductor import compile_fx, pattern_matcher
from torch._inductor.fx_passes import joint_graph, pad_mm, pre_grad
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorConverter
from torch.fx import Graph, GraphModule
from torch.fx.experimental import proxy_tensor
from torch.fx.node import map_aggregate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from fuzzer.model.case import Case
from fuzzer.model.operators import name_of

_CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
_INDICES = (int, slice, torch.SymInt, torch.Tensor)
_ADDMM_ACTIVATION = (
    torch.ops.aten._addmm_activation.default,
    torch.ops.aten._addmm_activation,
    torch._addmm_activation,
)


@contextlib.contextmanager
def labelled_cuda(graph: Graph, examples: Iterable[Any] = ()) -> Iterator[None]:
    _relabel(graph, CUDA)
    try:
        with _on_cuda(examples):
            yield
    finally:
        _relabel(graph, _CPU)


@contextlib.contextmanager
def _on_cuda(fakes: Iterable[Any]) -> Iterator[None]:
    """Constants stay on the CPU, but the fakes that are made of them meanwhile do not."""
    made = list(fakes)

    def constant(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made.append(fake := original(*args, **kwargs))
        _label([fake], CUDA)
        return fake

    _label(made, CUDA)
    try:
        with wrapping(FakeTensorConverter, "from_real_tensor", constant):
            yield
    finally:
        _label(made, _CPU)


def wrapping(owner: Any, name: str, around: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """`around` is called with the original before its arguments."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, functools.wraps(original)(lambda *a, **k: around(original, *a, **k)))


def answering(owner: Any, name: str, answer: Any) -> contextlib.AbstractContextManager[Any]:
    """A function of a module or a class gives `answer`, whatever it is asked."""

    def function(*_: Any, **__: Any) -> Any:
        return answer

    return mock.patch.object(owner, name, staticmethod(function) if isinstance(owner, type) else function)


@contextlib.contextmanager
def pretending() -> Iterator[None]:
    """Gives CUDA's decompositions and joint passes, and answers the questions that stand before GPU-only passes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapping(proxy_tensor, "maybe_handle_decomp", _decomposed_for_cuda))
        stack.enter_context(wrapping(compile_fx, "_recursive_joint_graph_passes", _joint_passes))
        stack.enter_context(wrapping(pattern_matcher, "aot_function", _differentiated))
        for step in ("__init__", "run"):
            stack.enter_context(wrapping(joint_graph.UniformValueConstantFolder, step, _folded_on_cpu))
        for owner, name, answer in (
            (pre_grad, "is_cpu_device", False),
            (pad_mm, "has_triton", True),
            (pad_mm, "has_triton_for_device", True),
            (torch.cuda, "get_device_capability", (9, 0)),
        ):
            if hasattr(owner, name):
                stack.enter_context(answering(owner, name, answer))
        for method in (__getitem__, __setitem__, __invert__, copy_, contiguous):
            stack.enter_context(mock.patch.object(FakeTensor, method.__name__, _on_cuda_only(method), create=True))
        yield


def _decomposed_for_cuda(original: Callable[..., Any], mode: Any, operator: Any, args: Any, kwargs: Any) -> Any:
    """Patterns are traced outside any compilation, once for all devices."""
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, FakeTensor) and x.fake_device == _CPU]
    if not operands or TracingContext.try_get() is None:
        return original(mode, operator, args, kwargs)
    args, kwargs = map_aggregate((args, kwargs), lambda arg: CUDA if isinstance(arg, torch.device) else arg)
    with _on_cuda(operands):
        result = original(mode, operator, args, kwargs)
    _label(tree_leaves(result), _CPU)
    return result


def _joint_passes(original: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    with labelled_cuda(module.graph):
        return original(module, *args, **kwargs)


class _Traced(Exception):
    pass


def _differentiated(original: Callable[..., Any], *args: Any, partition_fn: Any, **kwargs: Any) -> Any:
    """A pattern for training is traced through autograd, and so on the CPU. Attention must not get the CPU's kernel."""

    def labelling(joint: GraphModule, *rest: Any, **options: Any) -> Any:
        _relabel(joint.graph, CUDA)
        partition_fn(joint, *rest, **options)  # the matcher keeps the graph here, and has no use for a run of it
        raise _Traced

    def traced(*operands: Any) -> Any:
        if not (labelled := [x for x in operands if isinstance(x, FakeTensor) and x.fake_device == CUDA]):
            return original(*args, partition_fn=partition_fn, **kwargs)(*operands)
        _label(labelled, _CPU)
        try:
            with sdpa_kernel(SDPBackend.MATH), contextlib.suppress(_Traced):
                return original(*args, partition_fn=labelling, **kwargs)(*operands)
        finally:
            _label(labelled, CUDA)

    return traced


def _folded_on_cpu(original: Callable[..., Any], folder: Any, *args: Any, **kwargs: Any) -> Any:
    """It computes with real tensors."""
    module = args[0] if args else folder.module
    _relabel(module.graph, _CPU)
    try:
        return original(folder, *args, **kwargs)
    finally:
        _relabel(module.graph, CUDA)


def _on_cuda_only(method: Callable[..., Any]) -> Callable[..., Any]:
    """These methods of Tensor select the device before they dispatch, which fails where there is none."""

    def chosen(tensor: FakeTensor, *args: Any, **kwargs: Any) -> Any:
        usual = getattr(torch.Tensor, method.__name__)
        return (method if tensor.fake_device.type == "cuda" else usual)(tensor, *args, **kwargs)

    return chosen


def __getitem__(tensor: Any, index: Any) -> Any:
    view, indices = _split_index(tensor, index)
    return torch.ops.aten.index.Tensor(view, indices) if indices else view


def __setitem__(tensor: Any, index: Any, value: Any) -> None:
    view, indices = _split_index(tensor, index)
    if not isinstance(value, torch.Tensor):
        value = view.new_full((), value)
    torch.ops.aten.index_put_.default(view, indices, value) if indices else copy_(view, value)


def _split_index(tensor: Any, index: Any) -> tuple[Any, list[Any]]:
    """The view that numbers and slices select, and what `aten.index` is to take from it."""
    parts, dim, indices = index if isinstance(index, tuple) else (index,), 0, list[Any]()
    if not all(part is None or part is ... or isinstance(part, _INDICES) for part in parts):
        return torch.Tensor.__getitem__(tensor, index), []
    for position, part in enumerate(parts):
        if part is ...:
            dim = tensor.dim() - sum(map(_dims_taken, parts[position + 1 :]))
        elif part is None:
            tensor, dim = tensor.unsqueeze(dim), dim + 1
        elif isinstance(part, slice):
            if part != slice(None):
                tensor = torch.ops.aten.slice.Tensor(tensor, dim, part.start, part.stop, part.step or 1)
            dim += 1
        elif isinstance(part, torch.Tensor):
            taken = sum(1 if each is None else _dims_taken(each) for each in indices)
            indices, dim = [*indices, *[None] * (dim - taken), part], dim + _dims_taken(part)
        else:
            tensor = tensor.select(dim, part)
    return tensor, indices


def _dims_taken(part: Any) -> int:
    return part.dim() if isinstance(part, torch.Tensor) and part.dtype is torch.bool else part is not None


def __invert__(tensor: Any) -> Any:
    return tensor.bitwise_not()


def copy_(tensor: Any, source: Any, non_blocking: bool = False) -> Any:
    return torch.ops.aten.copy_.default(tensor, source)


def contiguous(tensor: Any, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    return tensor if tensor.is_contiguous(memory_format=memory_format) else tensor.clone(memory_format=memory_format)


def use_cuda_semantics(graph: Graph) -> None:
    """Makes `graph` compute on the CPU what it would on CUDA, where an operator means something else there."""
    for node in graph.nodes:
        if node.target in _ADDMM_ACTIVATION:
            node.target = addmm_activation


def addmm_activation(bias: Any, mat1: Any, mat2: Any, *, use_gelu: bool = False, **scales: Any) -> Any:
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


def _label(values: Iterable[Any], device: torch.device) -> None:
    for value in values:
        if isinstance(value, FakeTensor):
            value.fake_device = device


def _relabel(graph: Graph, device: torch.device) -> None:
    for child in graph.owning_module.children() if graph.owning_module else ():
        if isinstance(child, GraphModule):
            _relabel(child.graph, device)
    for node in graph.nodes:
        _label(tree_leaves([node.meta.get("val"), node.meta.get("example_value")]), device)
        if isinstance(node.kwargs.get("device"), torch.device):
            node.update_kwarg("device", device)
        for position in [i for i, arg in enumerate(node.args) if isinstance(arg, torch.device)]:
            node.update_arg(position, device)


def on_cpu(case: Case, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """One call from a graph that is still labelled, as the CPU has to make it."""
    if function in _ADDMM_ACTIVATION and not calls_addmm_activation(case):
        function = addmm_activation
    args, kwargs = map_aggregate((args, kwargs), lambda arg: _CPU if isinstance(arg, torch.device) else arg)
    return function, args, kwargs


def calls_addmm_activation(case: Case) -> bool:
    """Eager then has the CPU's meaning of that operator, and the graph must keep it."""
    return any(name_of(node) == "_addmm_activation" for node in case.nodes)
