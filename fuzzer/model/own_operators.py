"""Custom operators that any case may call, as source. A worker runs this text, and `repro.py` prints it.

They stand for users' kernels that update their operands, which the compiler has to make functional and then undo.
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
}


def spelled(name: str) -> str:
    return f"ops.{LIBRARY}.{name}.default"
