"""What an edit works on, and the registry of edits."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from fuzzer.model import edits
from fuzzer.model.case import Case, Input, Node, Ref, to_arg
from fuzzer.model.operators import name_of
from fuzzer.model.outcomes import TensorInfo, Values
from fuzzer.model.vocabulary import FLOATS, is_narrowed

T = TypeVar("T")


class NothingToEdit(Exception):
    """The case lacks what this edit changes."""


class Bias(NamedTuple):
    """Edits favour the `thresholds`, `dtypes` and `words` that the code under test has.

    Only if a case `is_compared` with another torch may it be one that the compiler has a right to refuse.
    """

    thresholds: tuple[int, ...] = ()
    for_kernels: bool = False
    dtypes: tuple[str, ...] = ()
    words: frozenset[str] = frozenset()
    is_compared: bool = False


UNBIASED = Bias()


@dataclass(frozen=True)
class Subject:
    """`dtypes` are those of the run. `parameters` gives an operator's optional ones."""

    case: Case
    values: Values
    choice: Random
    dtypes: tuple[str, ...]
    parameters: Callable[[str], Sequence[tuple[str, str]]]
    bias: Bias = UNBIASED

    def pick(self, choices: Sequence[T]) -> T:
        if not choices:
            raise NothingToEdit
        return self.choice.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.choice.random() < probability

    def near_threshold(self, largest: int) -> int | None:
        """Half of the time, a number at or beside one that the passes name, or twice that."""
        known = [threshold for threshold in self.bias.thresholds if threshold <= largest]
        if not known or self.chance(0.5):
            return None
        return self.pick(known) * self.pick((1, 1, 1, 1, 2)) + self.pick((0, 0, 1, 1, -1))

    def value(self, ref: Ref) -> TensorInfo:
        return self.values[ref.name, ref.index]

    def tensors(self, floating: bool = False) -> list[Ref]:
        """All but those whose contents are undefined."""
        undefined = {node.name for node in self.case.nodes if "empty" in name_of(node)}
        usable = (key for key, value in self.values.items() if value.dtype in FLOATS or not floating)
        return [Ref(*key) for key in usable if key[0] not in undefined]

    @property
    def exact_dtypes(self) -> tuple[str, ...]:
        """None in a run that is narrowed to some dtypes."""
        return () if is_narrowed(self.dtypes) else ("int64", "int32", "bool", "int8", "uint8", "int16")

    def dtype(self, exact_share: float) -> str:
        named = [name for name in self.bias.dtypes if name in (*self.dtypes, *self.exact_dtypes)]
        if named and self.chance(0.5):
            return self.pick(named)
        return self.pick(self.exact_dtypes if self.exact_dtypes and self.chance(exact_share) else self.dtypes)

    def float_input(self) -> Input:
        return self.pick([spec for spec in self.case.inputs if spec.dtype in FLOATS])

    def with_input(self, new: Input) -> Case:
        return edits.with_inputs(self.case, lambda spec: new if spec.name == new.name else spec)

    def with_node(self, new: Node) -> Case:
        return edits.with_nodes(self.case, lambda node: new if node.name == new.name else node)

    def new_name(self) -> str:
        return f"m{self.choice.getrandbits(32):x}"

    def call(self, op: str, *args: Any, **kwargs: Any) -> Node:
        return Node(self.new_name(), op, tuple(map(to_arg, args)), {key: to_arg(arg) for key, arg in kwargs.items()})

    def inserted(self, after: Ref, *nodes: Node, anywhere: bool = False) -> Case:
        """With `nodes` right behind the definition of `after`, or `anywhere` behind it."""
        old = self.case.nodes
        first = next((position + 1 for position, node in enumerate(old) if node.name == after.name), 0)
        place = self.pick((first, len(old), self.choice.randint(first, len(old)))) if anywhere else first
        return replace(self.case, nodes=(*old[:place], *nodes, *old[place:]))


Edit = Callable[[Subject], Case]

WEIGHTS: dict[Edit, float] = {}
WEIGHTS_FOR_KERNELS: dict[Edit, float] = {}
_CUES: dict[Edit, frozenset[str]] = {}
CUED_WEIGHT = 0.5  # against that of all edits


def edit(weight: float, for_kernels: float | None = None, cues: str = "") -> Callable[[Edit], Edit]:
    """`for_kernels` is its weight in a case that is aimed below the graph passes, if that is another.

    `cues` are the words with which torch's code asks about what the edit changes.
    """

    def register(function: Edit) -> Edit:
        WEIGHTS[function], WEIGHTS_FOR_KERNELS[function] = weight, weight if for_kernels is None else for_kernels
        _CUES[function] = frozenset(cues.split())
        return function

    return register


@functools.cache
def weights_for(for_kernels: bool, words: frozenset[str]) -> dict[Edit, float]:
    """The edits that have one of the `words` for a cue share a further weight. The others stay possible."""
    weights = WEIGHTS_FOR_KERNELS if for_kernels else WEIGHTS
    cued = {each: math.sqrt(weight) for each, weight in weights.items() if weight and _CUES[each] & words}
    further = CUED_WEIGHT * sum(weights.values()) / (sum(cued.values()) or 1)
    return {each: weights[each] + further * cued.get(each, 0) for each in sorted(weights, key=lambda e: e.__name__)}
