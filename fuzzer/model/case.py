"""The case and its parts. All are immutable; docs/formats.md describes their JSON form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

FORMAT = 1


class Ref(Struct, frozen=True, array_like=True, tag="ref"):
    """An input or an earlier node; with `index`, one of the several results of that node."""

    name: str
    index: int | None = None


class ListOf(Struct, frozen=True, array_like=True, tag="list"):
    items: tuple[Arg, ...]


class TupleOf(Struct, frozen=True, array_like=True, tag="tuple"):
    items: tuple[Arg, ...]


class Slice(Struct, frozen=True, array_like=True, tag="slice"):
    """Start, stop and step."""

    items: tuple[Arg, Arg, Arg]


class Const(Struct, frozen=True, array_like=True, tag="const"):
    """A value that JSON cannot spell: a dtype, `nan`, `inf`, `...`, a memory format, or the case's `device`."""

    name: str


class Number(Struct, frozen=True, array_like=True, tag="number"):
    """A Python number that the function takes as an argument: one of its case's `numbers`."""

    index: int


class Lambda(Struct, frozen=True, array_like=True, tag="lambda"):
    """A function for a higher-order operator. Its one item is its result, and may refer to earlier values."""

    items: tuple[Arg]
    arity: int


class Parameter(Struct, frozen=True, array_like=True, tag="parameter"):
    """Of the Lambda around it."""

    index: int


class Call(Struct, frozen=True, array_like=True, tag="call"):
    """An operator call inside a Lambda. `keywords` name its last items."""

    items: tuple[Arg, ...]
    op: str
    keywords: tuple[str, ...] = ()

    @property
    def node(self) -> Node:
        first = len(self.items) - len(self.keywords)
        return Node("a call in a lambda", self.op, self.items[:first], dict(zip(self.keywords, self.items[first:])))  # noqa: B905


Arg = None | bool | int | float | str | Ref | ListOf | TupleOf | Slice | Const | Number | Lambda | Parameter | Call
CONTAINERS = (ListOf, TupleOf, Slice, Lambda, Call)


class Stored(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Stored as a JSON object without its default fields."""


class Node(Stored, frozen=True):
    """One operator call, as it was spelled. `scopes` are the `with` blocks around it, outermost first.

    `writes` has the positions and keywords of the arguments that a custom operator changes, which its name cannot tell.
    """

    name: str
    op: str
    args: tuple[Arg, ...] = ()
    kwargs: dict[str, Arg] = {}
    scopes: tuple[str, ...] = ()
    writes: tuple[int | str, ...] = ()

    def refs(self) -> Iterator[Ref]:
        return refs_in((*self.args, *self.kwargs.values()))

    def parts(self) -> Iterator[Arg]:
        """Its arguments at every depth."""
        return parts_of((*self.args, *self.kwargs.values()))

    def map(self, change: Callable[[Arg], Arg]) -> Node:
        """This node with `change` applied to each argument at every depth, innermost first."""
        return replace(
            self,
            args=tuple(map_arg(arg, change) for arg in self.args),
            kwargs={key: map_arg(arg, change) for key, arg in self.kwargs.items()},
        )


class Layout(Stored, frozen=True):
    """Where a tensor's elements lie in its storage. No `strides` means contiguous."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    offset: int = 0

    @property
    def steps(self) -> tuple[int, ...]:
        return dense_strides(self.shape) if self.strides is None else self.strides

    @property
    def extent(self) -> int:
        """The storage elements that this layout needs."""
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.steps, strict=True))


class Fill(StrEnum):
    NORMAL = "normal"  # times `value`
    POSITIVE = "positive"  # uniform in [0.5, 1.5)
    INTEGERS = "integers"  # in [-value, value]
    INDEX = "index"  # in [0, value)
    CONSTANT = "constant"
    EDGES = "edges"  # drawn from a few values at the edges of the dtype, `value` and `poison`; floats with both signs
    CAPTURED = "captured"


class Data(Stored, frozen=True):
    """A recipe for an input's storage. `poison` (`nan`, `inf` or `-inf`) overwrites the input's first element."""

    fill: Fill = Fill.NORMAL
    value: float = 1.0
    poison: str | None = None
    captured: bytes = b""


class Input(Stored, frozen=True):
    """A tensor argument. With `base` it is another view of that earlier input's storage, and has no data of its own.

    One that is `per_rank` has other data on each rank of its case.
    """

    name: str
    layout: Layout
    dtype: str = "float32"
    data: Data = Data()
    base: str | None = None
    parameter: bool = False
    requires_grad: bool = False
    on_cpu: bool = False
    dynamic_dims: tuple[int, ...] = ()
    per_rank: bool = False


class Case(Stored, frozen=True):
    """A program, its inputs, and how to compile and call it.

    Nodes are in execution order and refer only backwards. Each of `later_calls` calls the compiled function again,
    with other layouts for the inputs that it names. `extra_passes` names passes from outside torch. Each of `numbers`
    is one more argument, with its value in each call; the last value stands for all later ones.
    With `ranks`, so many processes of one group each run it.
    """

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...]
    device: str = "cpu"
    config: dict[str, Any] = {}
    extra_passes: tuple[str, ...] = ()
    later_calls: tuple[dict[str, Layout], ...] = ()
    training: bool = False
    autocast: str | None = None
    dynamic: bool = False
    tf32: bool = False
    seed: int = 0
    numbers: tuple[tuple[int | float, ...], ...] = ()
    ranks: int = 0

    @property
    def has_lambdas(self) -> bool:
        return any(isinstance(arg, Lambda) for node in self.nodes for arg in node.args)

    def numbers_of_call(self, call: int) -> list[float]:
        return [values[min(call, len(values) - 1)] for values in self.numbers]

    def definitions(self) -> tuple[Input | Node, ...]:
        return (*self.inputs, *self.nodes)

    def inputs_of_call(self, call: int) -> tuple[Input, ...]:
        """The inputs of call number `call`, where 0 is the first."""
        if call == 0:
            return self.inputs
        layouts = self.later_calls[call - 1]
        return tuple(replace(spec, layout=layouts.get(spec.name, spec.layout)) for spec in self.inputs)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps. `order` lists the dimensions from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def storage_sizes(inputs: Sequence[Input]) -> dict[str, int]:
    """The elements in each storage, by the name of the input that owns it."""
    sizes: dict[str, int] = {}
    for spec in inputs:
        owner = spec.base or spec.name
        sizes[owner] = max(sizes.get(owner, 0), spec.layout.extent)
    return sizes


def parts_of(args: Sequence[Arg]) -> Iterator[Arg]:
    for arg in args:
        yield arg
        if isinstance(arg, CONTAINERS):
            yield from parts_of(arg.items)


def refs_in(args: Sequence[Arg]) -> Iterator[Ref]:
    return (part for part in parts_of(args) if isinstance(part, Ref))


def map_arg(arg: Arg, change: Callable[[Arg], Arg]) -> Arg:
    if isinstance(arg, CONTAINERS):
        arg = replace(arg, items=tuple(map_arg(item, change) for item in arg.items))
    return change(arg)


def to_arg(value: Any, leaf: Callable[[Any], Arg] = lambda value: value) -> Arg:
    """A Python value as an argument. `leaf` converts whatever is not a container or a plain scalar."""
    if isinstance(value, list | tuple):
        items = tuple(to_arg(item, leaf) for item in value)
        return ListOf(items) if isinstance(value, list) else TupleOf(items)
    if isinstance(value, slice):
        return Slice((to_arg(value.start, leaf), to_arg(value.stop, leaf), to_arg(value.step, leaf)))
    if value is ...:
        return Const("...")
    if isinstance(value, float) and not math.isfinite(value):
        return Const(str(value))
    return value if value is None or isinstance(value, bool | int | float | str) else leaf(value)
