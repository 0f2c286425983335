"""Times the addmm+activation pass on a GPU, and measures which consumers make the fusion pointless.

    python benchmarks/addmm_activation.py [--part sizes|consumers|operands]... [--size N]... [--dtype T]...

Each figure is GPU time: the calls are captured in a CUDA graph, which leaves out Python and launch overhead.
The variants of a row take turns, so that they share any change of clock speed, and the median round is printed.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fuzzer.torch_internals.addmm_activation import AddmmActivation

Function = Callable[..., Any]
SIZES = (1024, 2048, 4096, 8192)
DTYPES = ("float16", "bfloat16")
ROUNDS, CALLS_PER_ROUND = 21, 10


class AlwaysFused(AddmmActivation):
    """The pass without its rule about consumers."""

    def _pays(self, result: Node) -> bool:
        return True


DEFAULT: dict[str, Any] = {}
FUSED = {"post_grad_custom_pre_pass": AlwaysFused()}
TRITON = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}

ACTIVATIONS: dict[str, Function] = {"relu": F.relu, "gelu": lambda x: F.gelu(x, approximate="tanh")}
CONSUMERS: dict[str, Function] = {
    "all pointwise": lambda h, y: h * y,
    "pointwise, and returned": lambda h, y: (h, h * y),
    "backward's mask, and a product": lambda h, y: (h <= 0, h @ y),
    "a reduction": lambda h, y: h.sum(-1),
}
OPERANDS: dict[str, Function] = {
    "alpha=0.5": lambda x, w, b, y: torch.addmm(b, x, w, alpha=0.5).relu(),
    "beta=0.5": lambda x, w, b, y: torch.addmm(b, x, w, beta=0.5).relu(),
    "a full matrix as bias": lambda x, w, b, y: torch.addmm(y, x, w).relu(),
}


def layer(activation: Function, consumer: Function = lambda h, y: h) -> Function:
    return lambda x, w, b, y: consumer(activation(F.linear(x, w, b)), y)


def captured(function: Function, options: dict[str, Any], inputs: Sequence[Tensor]) -> Any:
    torch.compiler.reset()
    compiled = torch.compile(function, options=options, dynamic=False)
    for _ in range(3):
        compiled(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_ROUND):
            compiled(*inputs)
    return graph


def milliseconds(graph: Any) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the timed replay is launched
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS_PER_ROUND


def print_row(label: str, function: Function, size: int, dtype: torch.dtype, *baselines: dict[str, Any]) -> None:
    torch.manual_seed(0)
    x, w, y = (torch.randn(size, size, device="cuda", dtype=dtype) for _ in range(3))
    inputs = (x, w / size**0.5, torch.randn(size, device="cuda", dtype=dtype), y)
    graphs = [captured(function, options, inputs) for options in (FUSED, *baselines)]
    rounds = [[milliseconds(graph) for graph in graphs] for _ in range(ROUNDS)]
    fused, *others = map(statistics.median, zip(*rounds, strict=True))
    cells = [label, str(dtype).removeprefix("torch."), str(size), f"{fused:.4f}"]
    print("|", " | ".join(cells + [f"{other:.4f} ({other / fused:.2f}x)" for other in others]), "|", flush=True)


def main() -> None:
    parts = ("sizes", "consumers", "operands")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", action="append", choices=parts)
    parser.add_argument("--size", action="append", type=int, metavar="N", help="M, N and K; repeatable")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="for the part `sizes`; repeatable")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}; milliseconds, and the fusion's speed-up")
    for part in options.part or parts:
        print(f"\n| {part} | dtype | M=N=K | fused | default |{' max-autotune Triton |' * (part == 'sizes')}")
        if part == "sizes":
            for name, dtype, size in itertools.product(ACTIVATIONS, options.dtype or DTYPES, options.size or SIZES):
                print_row(name, layer(ACTIVATIONS[name]), size, getattr(torch, dtype), DEFAULT, TRITON)
            continue
        functions = {name: layer(F.relu, consumer) for name, consumer in CONSUMERS.items()}
        for name, function in (functions if part == "consumers" else OPERANDS).items():
            for size in options.size or SIZES[:3]:
                print_row(name, function, size, torch.bfloat16, DEFAULT)


if __name__ == "__main__":
    main()
