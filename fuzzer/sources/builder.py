"""Collects a case while a family writes it, tracking what each value is so that every call is valid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fuzzer.model.case import Arg, Input, Node, Ref, to_arg
from fuzzer.model.collectives import USUAL_RANKS
from fuzzer.model.operators import has_effect
from fuzzer.model.vocabulary import FLOATS, is_narrowed
from fuzzer.sources.draw import Draw
from fuzzer.sources.stress import Feature, Stress

Shape = tuple[int, ...]
MAX_ELEMENTS = 1 << 14
_SIZES = {4: 5, 2: 4, 3: 5, 8: 5, 5: 3, 6: 3, 7: 2, 16: 3, 9: 1, 12: 1, 17: 1, 32: 1, 24: 0.4, 33: 0.4, 64: 0.3}
_TILE_SIZES = {8: 5.0, 16: 3.0, 24: 1.0, 32: 1.0, 64: 0.3}
_RARE_SIZES = {1: 12, 0: 3, 10: 1, 11: 1, 13: 1, 15: 1, 31: 1, 48: 1, 65: 1, 96: 0.5, 128: 1, 129: 0.5, 256: 0.5}


@dataclass(frozen=True)
class Value:
    """`contiguous` may be false when unknown. `writable` is false if elements share memory, or autograd forbids it."""

    ref: Ref
    shape: Shape
    dtype: str
    contiguous: bool = True
    writable: bool = True

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Setting:
    """What holds for a whole case. `oddity` scales the chance of everything unusual, so some cases stay plain."""

    device: str
    dtype: str
    dtypes: tuple[str, ...]
    training: bool
    autocast: str | None
    frozen: bool
    modules: bool
    oddity: float
    ranks: tuple[int, ...] = USUAL_RANKS  # how many a case with collectives may have
    named: frozenset[str] = frozenset()  # the operators in the code of the custom passes


class Builder:
    """`form` decides the graph's structure and `detail` all else, so that one can be kept while the other varies."""

    def __init__(self, form: Draw, detail: Draw, setting: Setting, thresholds: Sequence[int] | None = None) -> None:
        self.form, self.detail, self.setting = form, detail, setting
        self.stress = Stress(detail, thresholds)
        self.dtype = setting.dtype
        self.aim = ""
        self.ranks = 0
        self.misaligning = False
        self.dynamic_share = 0.018  # of the cases like this one
        self.tiling = False  # sizes are multiples of 8, which a GPU's fastest kernels need
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.returned: list[Ref] = []
        self.numbers: list[tuple[float, ...]] = []
        self.options: dict[str, Any] = {}
        self.also: list[str] = []  # passes that must run first for the aim to find anything
        self.earlier: list[Value] = []  # what previous recipes made, for later ones to build on
        self._used: set[str] = set()
        self._computed = 0

    @property
    def elements(self) -> int:
        """Of all inputs and results."""
        return self._computed + sum(math.prod(spec.layout.shape) for spec in self.inputs)

    def odd(self, probability: float, aspect: Feature | None = None) -> bool:
        """Whether to do something unusual, which is usual in a case that stresses its `aspect`."""
        if aspect and self.stress.strikes(aspect):
            return True
        return self.detail.chance(min(probability * self.setting.oddity, 0.7))

    def size(self) -> int:
        """Large sizes multiply, so one that meets a large input is cut down."""
        if (corner := self.stress.corner_size()) is not None:
            return corner
        repeats = self.inputs and self.inputs[-1].layout.shape and not self.stress.at_corner
        if repeats and self.stress.strikes(Feature.BROADCASTS):
            size = self.detail.pick(self.inputs[-1].layout.shape)
        elif self.stress.strikes(Feature.SIZES):
            size = self.stress.size()
        else:
            size = self.detail.weighted(_RARE_SIZES if self.odd(0.08) else _TILE_SIZES if self.tiling else _SIZES)
        latest = max((_rows(spec.layout.shape) for spec in self.inputs[-4:]), default=1)
        return min(size, max(MAX_ELEMENTS // latest, 2))

    def sizes(self, count: int) -> Shape:
        """Equal sizes hide transposed indices from shape checks, so they get more than their share."""
        sizes: list[int] = []
        for _ in range(count):
            size = self.detail.pick(sizes) if sizes and self.odd(0.15) else self.size()
            sizes.append(size if _extent((*sizes, size)) <= MAX_ELEMENTS else 2)
        return tuple(sizes)

    def other_dtype(self, integers: bool = False) -> str:
        choices = [dtype for dtype in self.setting.dtypes if dtype != self.dtype]
        if integers and not is_narrowed(self.setting.dtypes):
            choices.append("int64")
        return self.detail.pick(choices or [self.dtype])

    def op(
        self,
        op: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        like: Value,
        shape: Sequence[int] | None = None,
        dtype: str | None = None,
        contiguous: bool | None = None,
        view: bool = False,
    ) -> Value:
        """Add a call. Its result is `like` that value, but for what is given."""
        node = self.call(op, args, kwargs or {})
        self._computed += like.numel if shape is None else math.prod(shape)
        # Backward may need the result of anything but these, and then it must not change.
        spare = any(name in op for name in ("mm", "linear", "matmul", ".add", ".sub", ".mul", ".cat", ".stack"))
        return Value(
            Ref(node.name),
            like.shape if shape is None else tuple(shape),
            dtype or like.dtype,
            like.contiguous if contiguous is None else contiguous,
            like.writable if view else spare or not self.setting.training,
        )

    def call(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any], writes: tuple[int, ...] = ()) -> Node:
        keywords = {key: to_arg(value, self._use) for key, value in kwargs.items()}
        positional = tuple(to_arg(arg, self._use) for arg in args)
        self.nodes.append(Node(f"v{len(self.nodes)}", op, positional, keywords, writes=writes))
        return self.nodes[-1]

    def take_back(self, first: int) -> None:
        """Remove the nodes from that position on."""
        self._used -= {node.name for node in self.nodes[first:]}
        del self.nodes[first:]

    def pieces(self, whole: Value, source: Value, shapes: Sequence[Shape]) -> list[Value]:
        """The several results of the call that made `whole`, which are views of `source`."""
        self._used.add(whole.ref.name)
        writable = source.writable and not self.setting.training
        return [Value(Ref(whole.ref.name, i), shape, source.dtype, False, writable) for i, shape in enumerate(shapes)]

    def can_write(self, value: Value) -> bool:
        saved_for_backward = self.setting.training and value.ref.name in self._used
        return value.writable and value.dtype in FLOATS and not saved_for_backward

    def give(self, *values: Value) -> None:
        """Return these from the function, even if they are used as well."""
        self.returned.extend(value.ref for value in values)

    def outputs(self) -> tuple[Ref, ...]:
        """What was given, and every result that nothing uses."""
        loose = [Ref(node.name) for node in self.nodes if node.name not in self._used and not has_effect(node)]
        given = {ref.name for ref in self.returned}
        return tuple(dict.fromkeys([*self.returned, *(ref for ref in loose if ref.name not in given)]))

    def _use(self, value: Any) -> Arg:
        if isinstance(ref := getattr(value, "ref", None), Ref):
            self._used.add(ref.name)
            return ref
        return value  # type: ignore[no-any-return]


def _extent(shape: Shape) -> int:
    """A size of 0 counts as 1, since a product over that dimension has all the others in its result."""
    return math.prod(size or 1 for size in shape)


def _rows(shape: Shape) -> int:
    """How many rows a product with this operand has. An empty operand may be contracted over any of its zeros."""
    return _extent(shape if 0 in shape else shape[:-1])


def promoted(*dtypes: str) -> str:
    """torch's type promotion, for tensors that have dimensions."""
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    if len(floats) <= 1:
        return next(iter(floats), dtypes[0])
    return "float64" if "float64" in floats else "float32"


def broadcast(a: Shape, b: Shape) -> Shape:
    rank = max(len(a), len(b))
    a, b = (1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b
    return tuple(m if n == 1 else n for m, n in zip(a, b, strict=True))
