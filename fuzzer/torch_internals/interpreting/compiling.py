"""Has Inductor lower and generate code as for an H100, for a graph whose tensors are on the CPU."""

import contextlib
import functools
import importlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch._dynamo import device_interface
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config, ir, select_algorithm
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._subclasses import fake_tensor
from torch.fx import GraphModule

from fuzzer.torch_internals.interpreting import wrapper
from fuzzer.torch_internals.interpreting.conditions import Gap
from fuzzer.torch_internals.interpreting.kernel import TARGET, Kernel
from fuzzer.torch_internals.running import fake_cuda

H100 = SimpleNamespace(
    name="NVIDIA H100", gcnArchName="NVIDIA H100", major=9, minor=0, multi_processor_count=132, warp_size=32,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    shared_memory_per_block=49152, shared_memory_per_block_optin=232448, shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 << 20, total_memory=80 << 30, is_integrated=0,
)  # fmt: skip
# Nothing can be timed, and no cache may hand this code to a real GPU, or its code to us.
_SETTINGS = {
    "fx_graph_cache": False, "fx_graph_remote_cache": False, "autotune_remote_cache": False, "compile_threads": 1,
    "triton.cudagraphs": False, "benchmark_epilogue_fusion": False, "benchmark_fusion": False,
    "benchmark_combo_kernel": False, "triton.autotune_at_compile_time": False,
}  # fmt: skip
_LATE_MODULES = ("scheduler", "codegen.triton", "codegen.cuda_combined_scheduling", "kernel.mm", "kernel.bmm")


@contextlib.contextmanager
def interpreted(keeps_activation: bool = False, seconds: float = math.inf) -> Iterator[None]:
    """Inside `fake_cuda.pretending`. See `wrapper.for_cpu` for `keeps_activation`. No block starts after `seconds`."""
    loading = functools.partial(_loaded_for_cpu, keeps_activation, time.process_time() + seconds)
    with contextlib.ExitStack() as stack:
        stack.enter_context(functorch_config.patch(enable_autograd_cache=False))
        if not torch.cuda.is_available():  # torch compiles a user's kernel half way, to see what it writes
            driver = SimpleNamespace(get_current_target=lambda: TARGET)
            stack.enter_context(mock.patch.object(triton.runtime, "driver", SimpleNamespace(active=driver)))
        for owner, name, around in (
            (compile_fx, "_compile_fx_inner", _as_cuda),
            (compile_fx, "fw_compiler_freezing", _frozen),
            (GraphLowering, "get_attr", _constant_on_cuda),
            (GraphLowering, "constant_name", lambda original, graph, name, device: name),
            (GraphLowering, "_compile_to_module_lines", loading),
            (select_algorithm.AlgorithmSelectorCache, "__call__", _untimed_choice),
        ):
            stack.enter_context(fake_cuda.wrapping(owner, name, around))
        yield


def _as_cuda(original: Callable[..., Any], module: GraphModule, examples: Sequence[Any], **options: Any) -> Any:
    if options.get("cpp_wrapper") or options.get("fx_wrapper") or options.get("aot_mode"):
        raise Gap("a wrapper that is not Python")
    if options.get("cudagraphs"):
        options["cudagraphs"].value = False
    settings = {key: value for key, value in _SETTINGS.items() if key in config._config}
    with config.patch(settings), _machine(), fake_cuda.labelled_cuda(module.graph, examples):
        compiled = original(module, examples, **options)
    if isinstance(compiled, CompiledFxGraph):
        compiled.device_types, compiled.device_idxs = type(compiled.device_types)(["cpu"]), type(compiled.device_idxs)()
    return compiled


def _frozen(*_: Any, **__: Any) -> None:
    """It works on the real weights, and would pack them for the CPU."""
    raise Gap("freezing")


@contextlib.contextmanager
def _machine() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, answer in _answers():
            stack.enter_context(fake_cuda.answering(owner, name, answer))
        yield


@functools.cache
def _answers() -> list[tuple[Any, str, Any]]:
    """Where there is a GPU, it is the one pretended: torch keeps what it has once learnt about a device."""
    if torch.cuda.is_available():
        return []
    for name in _LATE_MODULES:
        importlib.import_module(f"torch._inductor.{name}")
    about_cuda = {
        "get_device_properties": H100, "get_device_capability": (9, 0), "get_compute_capability": 90,
        "get_device_name": H100.name, "current_device": 0, "is_bf16_supported": True, "is_tf32_supported": True,
        "get_rng_state": torch.get_rng_state(), "set_rng_state": None,
    }  # fmt: skip
    about_triton = {
        "has_triton": True, "has_triton_for_device": True, "triton_hash_with_backend": "interpreter",
        "get_cuda_device_context": contextlib.nullcontext(), "get_gpu_shared_memory": 232448,
        "get_gpu_dram_gbps": 3350, "get_device_tflops": 500,
    }  # fmt: skip
    cuda = (torch.cuda, device_interface.CudaInterface, device_interface.CudaInterface.Worker)
    users = [
        module for name, module in sys.modules.items() if name.startswith(("torch._inductor", "torch.utils._triton"))
    ]
    owners = [*((owner, about_cuda) for owner in cuda), *((module, about_triton) for module in users)]
    found = [(owner, name, answers[name]) for owner, answers in owners for name in answers.keys() & vars(owner).keys()]
    starting = [(fake_tensor, name, None) for name in {"init_gpu_context"} & vars(fake_tensor).keys()]
    return [*found, *starting, (torch.cuda, "is_available", True)]


def _constant_on_cuda(original: Callable[..., Any], *args: Any) -> Any:
    node = result = original(*args)
    while isinstance(node, ir.MutableBox):
        node = node.data
    if isinstance(node, ir.ConstantBuffer | ir.Constant | ir.Loops):
        object.__setattr__(node.layout if isinstance(node, ir.ConstantBuffer) else node, "device", fake_cuda.CUDA)
    return result


def _loaded_for_cpu(
    keeps_activation: bool, deadline: float, original: Callable[..., Any], graph: Any, code: Any
) -> Any:
    takes_views = any("as_strided" in str(node.target) for node in graph.module.graph.nodes)
    kernel = functools.partial(Kernel, whole_storage=takes_views, deadline=deadline)
    code.value = wrapper.for_cpu(code.value, keeps_activation)
    with (
        mock.patch.object(AsyncCompile, "triton", lambda _, name, source, **__: kernel(name, source)),
        fake_cuda.answering(triton_helpers, "set_driver_to_gpu", None),
        mock.patch.object(triton_heuristics, "check_autotune_cache", lambda configs, *_, **__: (configs, None, {})),
    ):
        wrapper.adopt(module := original(graph, code))
    return module


def _untimed_choice(
    original: Callable[..., Any], cache: Any, name: str, choices: Any, *args: Any, **kwargs: Any
) -> Any:
    """A template if there is one, since a library call would test nothing."""
    templates = [choice for choice in choices if isinstance(choice, select_algorithm.TritonTemplateCaller)]
    return original(cache, name, (templates or choices)[:1], *args, **kwargs)
