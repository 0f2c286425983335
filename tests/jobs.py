"""A request that workers can import."""

import contextlib
from dataclasses import dataclass

from fuzzer.worker.dispatch import perform


@dataclass(frozen=True)
class Call:
    function: object
    args: tuple = ()
    seconds: float = 60.0


perform.register(Call, lambda call: call.function(*call.args))


def fail_a_capture():
    import torch

    with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.rand(2, device="cuda").sum().item()
