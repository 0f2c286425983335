"""A chain of calls that knows the shape and dtype of its end, and the registry of the steps that extend it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fuzzer.model.case import Const, Data, Fill
from fuzzer.model.vocabulary import FLOATS, is_narrowed
from fuzzer.sources import sketch
from fuzzer.sources.builder import MAX_ELEMENTS, Builder, Shape

INTEGERS = ("int64", "int32", "uint8", "int8", "int16")
NUMBERS, ANY = (*FLOATS, *INTEGERS), (*FLOATS, *INTEGERS, "bool")
MAX_RANK = 5


class End(NamedTuple):
    x: Any
    shape: Shape
    dtype: str


class Strand:
    """`known` is shared by the strands of a case, which read each other's values. `x` is never empty."""

    def __init__(self, b: Builder, known: list[End], shape: Shape, dtype: str) -> None:
        self.b, self.known, self.pick, self.chance = b, known, b.detail.pick, b.detail.chance
        self.torch, self.F = sketch.modules(b)
        self.shape, self.dtype = shape, dtype
        self.x = self.mate()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def summed_dtype(self) -> str:
        return self.dtype if self.dtype in FLOATS else "int64"

    def to(self, x: Any, shape: Sequence[int] | None = None, dtype: str | None = None) -> None:
        self.x, self.shape, self.dtype = x, self.shape if shape is None else tuple(shape), dtype or self.dtype
        self.known.append(End(x, self.shape, self.dtype))

    def mate(self, shape: Sequence[int] | None = None, dtype: str | None = None) -> Any:
        """An operand, by default like the end: a value that the case has, or a new input."""
        wanted = self.shape if shape is None else tuple(shape), dtype or self.dtype
        alike = [end.x for end in self.known if end[1:] == wanted]
        if alike and self.chance(0.6):
            return self.pick(alike)
        self.known.append(End(self.new(*wanted), *wanted))
        return self.known[-1].x

    def new(self, shape: Sequence[int], dtype: str | None = None, positive: bool = False) -> Any:
        dtype = dtype or self.dtype
        if dtype in INTEGERS and is_narrowed(self.b.setting.dtypes):
            return sketch.plain(self.b, shape, dtype, Data(Fill.INDEX, 5.0)) + int(positive)
        if dtype in INTEGERS and not positive and self.chance(0.5):  # large enough for narrow types to wrap
            return sketch.plain(self.b, shape, dtype, Data(Fill.INTEGERS, 100.0))
        return sketch.tensor(self.b, *shape, dtype=dtype, positive=positive)

    def indices(self, shape: Sequence[int], below: int, negative: bool = False) -> Any:
        found = sketch.indices(self.b, shape, below)
        return found - below if negative and self.chance(0.25) else found

    def dim(self) -> int:
        return self.b.detail.integer(-self.rank, self.rank - 1)

    def upto(self, high: int, low: int = 1) -> int:
        return self.b.detail.integer(low, max(high, low))

    def sized(self, dim: int, size: int) -> Shape:
        """The shape with another size at `dim`."""
        dim %= self.rank
        return (*self.shape[:dim], size, *self.shape[dim + 1 :])

    def reduced(self, dims: Sequence[int], keep: bool = False) -> Shape:
        gone = {dim % self.rank for dim in dims}
        return tuple(1 if i in gone else size for i, size in enumerate(self.shape) if keep or i not in gone)

    def at(self, dim: int, index: Any) -> tuple[Any, ...]:
        """The subscript with `index` at `dim`."""
        return (*[slice(None)] * (dim % self.rank), index)

    def span(self, dim: int) -> tuple[slice, int]:
        """A slice of `dim` that is not empty, and its length. Its bounds may be negative or beyond the end."""
        size = self.shape[dim]
        start = self.upto(size - 1, 0)
        stop, step = self.upto(size, start + 1), self.pick((None, None, 2, 3))
        last = self.pick((None, size + 3)) if stop == size else self.pick((stop, stop - size))
        return slice(self.pick((start, start - size)), last, step), len(range(start, stop, step or 1))

    def number(self) -> float:
        if self.dtype in FLOATS:
            return self.pick((2, 0.5, -1, 3, 0, 1, -0.5, 1.5, 0.1, -2.5))
        return self.pick((2, 3, 1, 7, 0, 100) if self.dtype == "uint8" else (2, 3, -1, -3, 1, 7, 0, 100))

    def cast(self, dtype: str) -> None:
        self.to(self.x.to(Const(dtype)), dtype=dtype)


Write = Callable[[Strand], None]


@dataclass(frozen=True)
class StepKind:
    """It makes the end at most `growth` times as large. One that `ties` has gradients that are open among equals.

    `aim` is a pass that nothing else reaches. `ways` says how many cases it takes to try it, against a plain step.
    """

    write: Write
    weight: float
    dtypes: Sequence[str]
    ranks: range
    growth: int
    ties: bool
    aim: str
    ways: float

    def suits(self, s: Strand) -> bool:
        fits = s.dtype in self.dtypes and s.rank in self.ranks
        has_room = self.growth == 1 or s.numel * self.growth <= MAX_ELEMENTS
        return fits and has_room and not (self.ties and s.b.setting.training)


STEPS: list[StepKind] = []


def step(
    weight: float,
    dtypes: Sequence[str] = ANY,
    low: int = 1,
    high: int = MAX_RANK,
    growth: int = 1,
    ties: bool = False,
    aim: str = "",
    ways: float = 1.0,
) -> Callable[[Write], Write]:
    """Registers a step for ends of these dtypes, and of ranks from `low` to `high`."""

    def register(write: Write) -> Write:
        STEPS.append(StepKind(write, weight, dtypes, range(low, high + 1), growth, ties, aim, ways))
        return write

    return register
