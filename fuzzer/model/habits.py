"""How a user's examples call their own operators. A kernel may rely on that without checking it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from fuzzer.model.case import Arg, Case, Ref
from fuzzer.model.operators import is_custom
from fuzzer.model.outcomes import TensorInfo, Values
from fuzzer.model.vocabulary import FLOATS

LARGEST_MULTIPLE = 16


class Habit(NamedTuple):
    """What one operand has been in every call. Its last size was a `multiple`. Ordinary floats all count as float32."""

    is_contiguous: bool
    multiple: int
    dtypes: frozenset[str]

    @classmethod
    def of(cls, value: TensorInfo) -> "Habit":
        multiple = math.gcd(LARGEST_MULTIPLE, *value.layout.shape[-1:] or (1,))
        dtype = FLOATS[0] if value.dtype in FLOATS else value.dtype
        return cls(value.layout.strides is None, multiple, frozenset({dtype}))

    def joined(self, other: "Habit") -> "Habit":
        multiple = math.gcd(self.multiple, other.multiple)
        return Habit(self.is_contiguous and other.is_contiguous, multiple, self.dtypes | other.dtypes)


# By operator, and by the position or keyword of its operand.
Habits = Mapping[tuple[str, int | str], Habit]


def learnt(examples: Iterable[tuple[Case, Values]]) -> Habits:
    habits: dict[tuple[str, int | str], Habit] = {}
    for case, values in examples:
        for operand, habit in _operands(case, values):
            habits[operand] = habit.joined(habits.get(operand, habit))
    return habits


def are_kept(habits: Habits, case: Case, values: Values) -> bool:
    return all(habits[key].joined(habit) == habits[key] for key, habit in _operands(case, values) if key in habits)


def _operands(case: Case, values: Values) -> Iterator[tuple[tuple[str, int | str], Habit]]:
    for node in filter(is_custom, case.nodes):
        arguments: list[tuple[int | str, Arg]] = [*enumerate(node.args), *node.kwargs.items()]
        for key, arg in arguments:
            if isinstance(arg, Ref) and (value := values.get((arg.name, arg.index))):
                yield (node.op, key), Habit.of(value)
