"""More data for a case that is already compiled. Running it again costs a small part of what compiling did."""

import random
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from fuzzer.model import edits
from fuzzer.model.case import Case, Data, Fill, Input
from fuzzer.model.operators import name_of
from fuzzer.model.vocabulary import FLOATS, NON_FINITE

MAX_NODES, MAX_NODES_FOR_EXTREMES = 64, 12
CONSTANTS_TRIED, SIZES_TRIED = 2, 2
_LARGEST_EXPONENT = {"float16": 4, "bfloat16": 37, "float32": 37, "float64": 307}


def variants(case: Case, with_edges: bool) -> Iterator[Case]:
    """The case with NaN or infinity in some inputs, with data of another magnitude, and with edge values in all."""
    free = [spec for spec in case.inputs if spec.dtype in FLOATS and spec.data.fill is Fill.NORMAL and not spec.base]
    if len(case.nodes) > MAX_NODES or not _takes_other_data(case):
        return
    choice = random.Random(case.seed)
    poison = choice.choice((NON_FINITE[0], *NON_FINITE))
    if free:
        some = choice.sample(free, 1 + len(free) // 4)
        yield _with(case, some, Data(poison=poison))
        yield _with(case, some, Data(value=choice.choice((0.001, 0.05, 10.0, 30.0))))
    signed = [spec for spec in case.inputs if spec.data.fill in (Fill.NORMAL, Fill.INTEGERS) and not spec.base]
    if signed and with_edges:
        yield _with(case, signed, Data(Fill.EDGES, poison=choice.choice((None, "inf")) if free == signed else None))


def extremes(case: Case) -> list[Case]:
    """The case with data at its own constants, near the ends of a dtype, with ties, and with odd indices.

    Eager may refuse any of them. An old fault hides those that come after it, so the order varies.
    """
    if len(case.nodes) > MAX_NODES_FOR_EXTREMES or not _takes_other_data(case):
        return []
    choice = random.Random(case.seed)
    sizing = {ref.name for node in case.nodes if name_of(node) == "item" for ref in node.refs()}  # it may be a size
    drawn = [s for s in case.inputs if not (s.base or s.data.fill is Fill.CAPTURED or s.name in sizing)]
    floats, exact = ([spec for spec in drawn if (spec.dtype in FLOATS) is wanted] for wanted in (True, False))
    found = []
    if floats:
        one = [choice.choice(floats)]
        numbers = sorted({abs(n) for n in edits.literal_numbers(case) if 0 < abs(n) < 6e4} - {1})
        for number in choice.sample(numbers, min(len(numbers), CONSTANTS_TRIED)):
            found.append(_with(case, floats, Data(Fill.EDGES, float(number))))
        exponent = min(_LARGEST_EXPONENT[spec.dtype] for spec in floats)
        for share in (choice.choice((0.3, 0.6, 0.6, 1.0)), -choice.choice((0.3, 0.6, 1.05))):
            found.append(_with(case, choice.choice((one, floats)), Data(value=10.0 ** round(share * exponent))))
        found.append(_with(case, choice.choice((one, floats)), Data(Fill.EDGES, poison=choice.choice(NON_FINITE[:2]))))
        found.append(_with(case, choice.choice((one, floats)), choice.choice((Data(value=0.0), Data(Fill.INTEGERS)))))
    if exact:
        one = [choice.choice(exact)]
        found.append(_with(case, exact, Data(Fill.EDGES, choice.choice((-1.0, 0.0)))))
        found.append(_with(case, one, Data(Fill.INTEGERS, max(one[0].data.value - 1, 1.0))))
        found.append(_with(case, one, Data(Fill.CONSTANT, choice.choice((0.0, 1.0)))))
    return choice.sample(found, len(found))


def resized(case: Case, suspects: Sequence[Mapping[int, int]]) -> list[Case]:
    """The case with a second call at each of the first few sizes for which an index was simplified wrongly."""
    calls = (edits.resized_call(case, sizes) for sizes in suspects[:SIZES_TRIED])
    return [replace(case, later_calls=(call,)) for call in calls if call]


def _takes_other_data(case: Case) -> bool:
    return not (case.config.get("freezing") or case.later_calls)


def _with(case: Case, chosen: list[Input], data: Data) -> Case:
    names = {spec.name for spec in chosen}
    return replace(case, inputs=tuple(replace(spec, data=data) if spec.name in names else spec for spec in case.inputs))
