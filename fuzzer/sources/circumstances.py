"""Describes each call of a case by what lowering and code generation may treat differently."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fuzzer.model.case import CONTAINERS, Arg, Case, Const, Input, Layout, Node, Ref
from fuzzer.model.operators import READING_DATA, is_view, mutates, name_of
from fuzzer.model.outcomes import TensorInfo, Values
from fuzzer.model.vocabulary import device_kind

OPERANDS_SEEN = 3
# Reductions are unrolled below the first, fill vectors from the second, loop from the third, and are split at the last.
UNROLLED, VECTOR, LOOPED, SPLIT = 8, 16, 1025, 8193
_SHOWING_SIGNS = ("signbit", "reciprocal", "copysign")


class Circumstances(NamedTuple):
    """Any two of a call's `facts` may matter together. Its `neighbours` are too many to be paired."""

    operator: str
    facts: frozenset[str]
    neighbours: frozenset[str]


def circumstances_of(case: Case, values: Values) -> list[Circumstances]:
    """`contiguous` is left out, since it only ends a strand."""
    defined, readers = {item.name: item for item in case.definitions()}, defaultdict[str, list[Node]](list)
    nodes = [node for node in case.nodes if name_of(node) != "contiguous"]
    for node in nodes:
        for name in {ref.name for ref in node.refs()}:
            readers[name].append(node)
    modes: dict[str, object] = {"training": case.training, "dynamic": case.dynamic, "called again": case.later_calls}
    modes |= {name: any(name_of(node) == name for node in nodes) for name in READING_DATA}
    common = {device_kind(case.device), *(mode for mode, is_on in modes.items() if is_on)}
    found = []
    for node in nodes:
        refs = [ref for ref in node.refs() if (ref.name, ref.index) in values][:OPERANDS_SEEN]
        operands = [{*_of_tensor(values[r.name, r.index]), _origin(defined[r.name], defined)} for r in refs]
        # A later operand is described by how it differs from the first.
        facts = {f"{i} {fact}" for i, own in enumerate(operands) for fact in (own - operands[0] if i else own)}
        siblings = [other for ref in refs for other in readers[ref.name] if other is not node]
        makers = [maker for ref in refs if isinstance(maker := defined[ref.name], Node)]
        around = {"beside": siblings, "before": readers[node.name], "after": makers}
        facts |= {f"{where} {_kind(other, values)}" for where, others in around.items() for other in others}
        facts |= {f"{key}={_constant(arg)}" for key, arg in (*enumerate(node.args), *node.kwargs.items())}
        if result := values.get((node.name, None)) or values.get((node.name, 0)):
            facts |= {f"gives {result.dtype}", f"gives {_size(math.prod(result.layout.shape))}"}
        neighbours = {f"{where} {name_of(other)}" for where, others in around.items() for other in others}
        neighbours |= {f"of {spec.data.fill}" for ref in refs if isinstance(spec := defined[ref.name], Input)}
        found.append(Circumstances(name_of(node), frozenset(facts | common), frozenset(neighbours)))
    return found


def _size(size: int) -> str:
    if size < UNROLLED:
        return str(size) if size < 2 else "few"
    if size < LOOPED:
        return "ragged" if size % VECTOR else "whole vectors"
    return "long" if size < SPLIT else "very long"


def _of_tensor(value: TensorInfo) -> Iterator[str]:
    shape = value.layout.shape
    yield from (value.dtype, f"rank {len(shape)}", f"{_size(math.prod(shape))} in all", _laid_out(value.layout))
    if len(shape) > 1:
        yield from (f"{_size(shape[0])} first", f"{_size(shape[-1])} last")
    if value.layout.offset:
        yield "offset"


def _laid_out(layout: Layout) -> str:
    spare = layout.extent - layout.offset - math.prod(layout.shape)
    return "contiguous" if layout.strides is None else "gapped" if spare > 0 else "expanded" if spare else "permuted"


def _origin(item: Input | Node, defined: Mapping[str, Input | Node]) -> str:
    """Lowering knows the strides of an input from the start, and chooses those of a result."""
    viewed = ""
    while isinstance(item, Node) and is_view(item) and (ref := next(item.refs(), None)):
        viewed, item = "view of ", defined[ref.name]
    return viewed + ("input" if isinstance(item, Input) else "result" if any(item.refs()) else "constant")


def _kind(node: Node, values: Values) -> str:
    if mutates(node) or is_view(node):
        return "update" if mutates(node) else "view"
    if name_of(node) in _SHOWING_SIGNS:
        return "sign"
    refs = (Ref(node.name), Ref(node.name, 0), *node.refs())
    sizes = [math.prod(value.layout.shape) for ref in refs if (value := values.get((ref.name, ref.index)))]
    return "reduction" if sizes and sizes[0] < max(sizes) else "pointwise"


def _constant(arg: Arg) -> str:
    match arg:
        case bool() | str() | None:
            return str(arg)
        case int():
            return str(max(min(arg, 3), -2))
        case float():
            return "zero" if not arg else f"{'exact' if (arg * 256).is_integer() else 'inexact'} {arg > 0}"
        case Const(name):
            return name
    return ",".join(sorted(set(map(_constant, arg.items)))) if isinstance(arg, CONTAINERS) else "value"
