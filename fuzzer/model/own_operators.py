"""Custom operators that any case may call, as source. A worker runs this text, and `repro.py` prints it.

They stand for users' kernels that update their operands, which the compiler has to make functional and then undo.
It looks inside those that are written in Triton. Their kernel for the CPU is eager's side where there is no GPU.
"""

from typing import NamedTuple

LIBRARY = "fusefuzz"


class OwnOperator(NamedTuple):
    """`writes` are the positions of the operands that it changes."""

    writes: tuple[int, ...]
    source: str


OWN_OPERATORS = {
    "add_into": OwnOperator(
        (0,),
        """\
@torch.library.custom_op("fusefuzz::add_into", mutates_args=["x"])
def add_into(x: torch.Tensor, y: torch.Tensor) -> None:
    x.add_(y.clone())""",
    ),
    "exchange": OwnOperator(
        (0, 1),
        """\
@torch.library.custom_op("fusefuzz::exchange", mutates_args=["x", "y"])
def exchange(x: torch.Tensor, y: torch.Tensor) -> None:
    old = x.clone()
    x.copy_(y.clone())
    y.copy_(old)""",
    ),
    "doubled": OwnOperator(
        (0,),
        """\
@torch.library.custom_op("fusefuzz::doubled", mutates_args=["x"])
def doubled(x: torch.Tensor) -> torch.Tensor:  # it gives the old values
    old = x.clone(memory_format=torch.contiguous_format)
    x.add_(old)
    return old
doubled.register_fake(lambda x: x.new_empty(x.shape))""",
    ),
    "add_into_each": OwnOperator(
        (0,),
        """\
@torch.library.custom_op("fusefuzz::add_into_each", mutates_args=["xs"])
def add_into_each(xs: list[torch.Tensor], y: torch.Tensor) -> None:
    old = y.clone()
    for x in xs:
        x.add_(old)""",
    ),
    "triton_add_into": OwnOperator(
        (0,),
        """\
import triton, triton.language as tl
@triton.jit
def add_into_kernel(in_out_ptr, in_ptr, step, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(in_out_ptr + at * step, at < count) + tl.load(in_ptr + at, at < count)
    tl.store(in_out_ptr + at * step, total, at < count)
def require_rows(x, y):
    assert x.dim() == 1 and x.numel() and x.stride(0) and x.shape == y.shape and x.dtype == y.dtype != torch.bool
@torch.library.triton_op("fusefuzz::triton_add_into", mutates_args=["x"])
def triton_add_into(x: torch.Tensor, y: torch.Tensor) -> None:
    require_rows(x, y)
    launch = torch.library.wrap_triton(add_into_kernel)[((x.numel() + 255) // 256,)]
    launch(x, y.clone(memory_format=torch.contiguous_format), x.stride(0), x.numel(), BLOCK=256)
@triton_add_into.register_kernel("cpu")
def _(x, y):
    require_rows(x, y)
    x.add_(y.clone())""",
    ),
    "triton_twice": OwnOperator(
        (),
        """\
import triton, triton.language as tl
@triton.jit
def twice_kernel(out_ptr, in_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(in_ptr + at, at < count)
    tl.store(out_ptr + at, x + x, at < count)
def dense(x):
    assert x.numel() and x.dtype != torch.bool
    return x.contiguous()
@torch.library.triton_op("fusefuzz::triton_twice", mutates_args=[])
def triton_twice(x: torch.Tensor) -> torch.Tensor:
    result = x.new_empty(x.shape)
    torch.library.wrap_triton(twice_kernel)[((x.numel() + 1023) // 1024,)](result, dense(x), x.numel(), BLOCK=1024)
    return result
triton_twice.register_kernel("cpu", lambda x: (dense(x) * 2).view(-1).view(x.shape))
triton_twice.register_autograd(lambda _, gradient: triton_twice(gradient))""",
    ),
}
IN_TRITON = frozenset(name for name, own in OWN_OPERATORS.items() if "@triton.jit" in own.source)


def spelled(name: str) -> str:
    return f"ops.{LIBRARY}.{name}.default"
