"""Makes the Python that Inductor writes around its kernels allocate, and call libraries, on the CPU."""

import contextlib
import functools
import linecache
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch._inductor.select_algorithm import extern_kernels

from fuzzer.model.outcomes import KernelLine
from fuzzer.torch_internals.capturing.eager_state import unobserved
from fuzzer.torch_internals.interpreting import conditions
from fuzzer.torch_internals.interpreting.conditions import Gap
from fuzzer.torch_internals.running.fake_cuda import addmm_activation as addmm_activation

# Each keeps the number of lines, by which torch maps the code to the program.
_EDITS = {
    r"^import torch$": f"import torch; import {__name__} as stand_in",
    r"from torch\._C import _cuda_getCurrentRawStream as (\w+)": r"\1 = int",
    r"torch\.cuda\.(_DeviceGuard|set_device|synchronize)\(": "stand_in.nothing(",
    r"\bdevice\(type='cuda'(, index=\d+)?\)": "device(type='cpu')",
    r"\bdevice='cuda(:\d+)?'": "device='cpu'",
    r"torch\.ops\.aten\._addmm_activation\.default\(": "stand_in.addmm_activation(",
    r"extern_kernels\.(b?mm)_dtype\(": r"stand_in.wide_product('\1', ",
    r"extern_kernels\._weight_int8pack_mm\(": "stand_in.int8_product(",
    r"async_compile\.(size_hint_)?multi_kernel\(": "stand_in.multi_kernel(",
}
_ALLOCATED = re.compile(r"\s*(\w+) = ")
_fresh: list[tuple[Tensor, KernelLine]] = []


def for_cpu(code: str, keeps_activation: bool) -> str:
    """If the program itself calls `_addmm_activation`, eager has the CPU's meaning of it, which the code must keep."""
    for pattern, replacement in _EDITS.items():
        if not (keeps_activation and "addmm_activation" in pattern):
            code = re.sub(pattern, replacement, code, flags=re.MULTILINE)
    return code


def adopt(module: ModuleType) -> None:
    """Once it is loaded. torch may hand out one module again."""
    if vars(module).get("empty_strided_cuda") is not _allocate:
        vars(module).update(empty_strided_cuda=_allocate, call=_noting_unwritten(module.call))
        for name in {"assert_size_stride", "assert_tensor_metadata"} & vars(module).keys():
            setattr(module, name, _restriding(getattr(module, name)))


def nothing(*_: Any) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def multi_kernel(*_: Any, **__: Any) -> None:
    raise Gap("kernels that are chosen by timing them")


def wide_product(name: str, first: Tensor, second: Tensor, out_dtype: torch.dtype, out: Tensor) -> None:
    getattr(extern_kernels, name)(first.to(out_dtype), second.to(out_dtype), out=out)


def int8_product(first: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """The CPU's kernel needs aligned sizes, and CUDA's does not."""
    if scales.shape != weight.shape[:1]:
        raise RuntimeError("_weight_int8pack_mm takes one scale for each row of the weight, in one dimension")
    return (first.float() @ weight.float().T * scales.float()).to(first.dtype)


def _allocate(*args: Any) -> Any:
    tensor = guards._empty_strided_cpu(*args)  # type: ignore[attr-defined]
    run = conditions.current()
    with unobserved():
        tensor.untyped_storage().fill_(run.conditions.fill)
    if run.seeks_unwritten:
        caller = sys._getframe(1)
        text = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        name = match[1] if (match := _ALLOCATED.match(text)) else "a buffer"
        _fresh.append((tensor, KernelLine("the wrapper", caller.f_lineno, text.strip(), name)))
    return tensor


def _noting_unwritten(call: Callable[..., Any]) -> Callable[..., Any]:
    def noting(*args: Any) -> Any:
        try:
            return call(*args)
        finally:
            run = conditions.current()
            for tensor, allocation in _fresh:
                with unobserved():
                    elements = tensor.flatten().contiguous().view(torch.uint8).view(-1, tensor.element_size())
                    if (elements == run.conditions.fill).all(1).any():
                        run.unwritten[run.writers.get(tensor.untyped_storage().data_ptr(), allocation)] = None
            _fresh.clear()

    return noting


def _restriding(check: Callable[..., None]) -> Callable[..., None]:
    """A library call names its operator. The kernels after it expect the layout that CUDA's form of it gives."""

    @functools.wraps(check)
    def restrided(tensor: Tensor, size: Any, stride: Any, *rest: Any) -> None:
        if any(isinstance(item, str) and item.startswith("torch.ops.") for item in rest):
            if tensor.shape != size and (tensor.numel() or 0 not in size):
                raise Gap("a library call whose result has another shape on the CPU")
            if tensor.stride() != stride:
                with unobserved():
                    tensor.data = torch.empty_strided(size, stride, dtype=tensor.dtype).copy_(tensor)
        check(tensor, size, stride, *rest)

    return restrided
