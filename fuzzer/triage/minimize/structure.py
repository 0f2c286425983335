"""Reduction passes that remove outputs, nodes and members of lists."""

import functools
import operator
from collections.abc import Iterator

from msgspec.structs import replace

from fuzzer.model import edits
from fuzzer.model.case import Arg, Case, Data, Fill, Input, Layout, ListOf, Node, Ref, TupleOf
from fuzzer.model.operators import is_stand_in, mutates, stand_in
from fuzzer.model.outcomes import Values
from fuzzer.model.vocabulary import FLOATS
from fuzzer.triage.minimize.problem import Problem

_ARITHMETIC = {f"operator.{n}": getattr(operator, n) for n in ("add", "sub", "mul", "truediv", "floordiv", "mod")}


def keep_region(problem: Problem, names: set[str]) -> None:
    """Try the nodes that a rewrite matched: alone, with their users and the updates, and with all that those need."""
    case = problem.case
    nearby = {node.name for node in case.nodes if mutates(node) or any(ref.name in names for ref in node.refs())}
    whole = tuple(Ref(node.name) for node in case.nodes if node.name in names | nearby)
    needed = {node.name for node in edits.pruned(replace(case, outputs=whole)).nodes}
    if names & {node.name for node in case.nodes}:
        everything = {node.name for node in case.nodes}
        problem.first(edits.cut(case, problem.values, everything - kept) for kept in (names, names | nearby, needed))


def drop_outputs(problem: Problem) -> None:
    def without(chunk: set[Ref]) -> Case:
        return replace(problem.case, outputs=tuple(ref for ref in problem.case.outputs if ref not in chunk))

    problem.in_chunks(lambda: problem.case.outputs, without)


def drop_nodes(problem: Problem) -> None:
    problem.in_chunks(
        lambda: [node.name for node in problem.case.nodes],
        lambda chunk: edits.cut(problem.case, problem.values, chunk),
        lambda chunk: bypassed(problem.case, problem.values, chunk),
        lambda chunk: _cut_keeping_poison(problem.case, problem.values, chunk),
    )


def _cut_keeping_poison(case: Case, values: Values, names: set[str]) -> Case | None:
    """A node may be needed only to hand on a NaN or an infinity, which a new input can hold itself."""
    poison = next((spec.data.poison for spec in case.inputs if spec.data.poison), None)
    return edits.cut(case, values, names, Data(poison=poison)) if poison else None


def bypassed(case: Case, values: Values, names: set[str]) -> Case:
    """With each named node that has an operand of its own shape and dtype replaced by that operand."""

    def kind(ref: Ref) -> object:
        value = values.get((ref.name, ref.index))
        return value and (value.layout.shape, value.dtype)

    replacements: dict[Ref, Ref] = {}
    for node in case.nodes:
        if node.name in names and (own := kind(Ref(node.name))):
            twin = next((ref for ref in node.refs() if kind(ref) == own), None)
            if twin:
                replacements[Ref(node.name)] = replacements.get(twin, twin)
    nodes = tuple(node for node in case.nodes if Ref(node.name) not in replacements)
    case = edits.substituted(replace(case, nodes=nodes), replacements)
    return replace(case, outputs=tuple(dict.fromkeys(case.outputs)))


def spell_numbers(problem: Problem) -> None:
    """Writes a number that the program computes from sizes, or reads from a constant input, as a literal."""

    def spelled(chunk: set[Ref]) -> Case:
        numbers = _numbers(problem.case, problem.values)
        return edits.with_nodes(
            problem.case,
            lambda node: node.map(lambda arg: numbers[arg] if isinstance(arg, Ref) and arg in chunk else arg),
        )

    problem.in_chunks(lambda: list(_numbers(problem.case, problem.values)), spelled)


def _numbers(case: Case, values: Values) -> dict[Ref, float]:
    """As they are in the first call."""
    numbers: dict[Ref, float] = {}
    constants = {Ref(spec.name): spec for spec in case.inputs if spec.data.fill is Fill.CONSTANT}
    for node in case.nodes:
        match node.op, [numbers.get(arg, arg) if isinstance(arg, Ref) else arg for arg in node.args]:
            case "Tensor.size", [Ref(name, index), int(dim)] if (name, index) in values:
                numbers[Ref(node.name)] = values[name, index].layout.shape[dim]
            case "Tensor.item", [Ref() as ref] if ref in constants:
                numbers[Ref(node.name)] = (float if constants[ref].dtype in FLOATS else int)(constants[ref].data.value)
            case op, [int(first) | float(first), int(second) | float(second)] if op in _ARITHMETIC and values:
                numbers[Ref(node.name)] = _ARITHMETIC[op](first, second)
    return numbers


def use_stand_ins(problem: Problem) -> None:
    """Leaves only the operators that matter. Others just keep a tensor from being an input or an output."""

    def candidates() -> Iterator[Case]:
        case = problem.case
        for node in case.nodes if len(case.nodes) > 1 else ():
            value = problem.values.get((node.name, None))
            if value is None or is_stand_in(node) or mutates(node):
                continue
            data = Data() if value.dtype in FLOATS else Data(Fill.INDEX, 2.0)
            layout = Layout(value.layout.shape)
            fresh = Input(f"{node.name}:own", layout, value.dtype, data, None, False, value.requires_grad, value.on_cpu)
            for operand in (Ref(fresh.name), *dict.fromkeys(node.refs())):
                nodes = tuple(stand_in(node.name, operand) if other is node else other for other in case.nodes)
                yield replace(case, inputs=(*case.inputs, fresh), nodes=nodes)

    problem.exhaust(candidates)


def drop_list_members(problem: Problem) -> None:
    """Shorten the tensor lists of cat and stack."""

    def members() -> list[tuple[str, int]]:
        lists = ((node, _tensor_list(node)) for node in problem.case.nodes)
        return [(node.name, i) for node, found in lists if found for i in range(len(found.items))]

    def shortened(chunk: set[tuple[str, int]], node: Node) -> Node:
        found = _tensor_list(node)
        if found is None:
            return node
        items = tuple(item for i, item in enumerate(found.items) if (node.name, i) not in chunk)
        return node.map(lambda arg: replace(found, items=items) if items and arg == found else arg)

    problem.in_chunks(members, lambda chunk: edits.with_nodes(problem.case, functools.partial(shortened, chunk)))


def _tensor_list(node: Node) -> ListOf | TupleOf | None:
    first: Arg = node.args[0] if node.args else node.kwargs.get("tensors")
    if isinstance(first, ListOf | TupleOf) and all(isinstance(item, Ref) for item in first.items):
        return first
    return None


def tidied(case: Case) -> Case:
    """The same program with short names."""
    names = {spec.name: f"x{i}" for i, spec in enumerate(case.inputs)}
    names |= {node.name: f"v{i}" for i, node in enumerate(case.nodes)}

    def renamed(arg: Arg) -> Arg:
        return Ref(names[arg.name], arg.index) if isinstance(arg, Ref) else arg

    return replace(
        case,
        inputs=tuple(replace(spec, name=names[spec.name], base=spec.base and names[spec.base]) for spec in case.inputs),
        nodes=tuple(replace(node.map(renamed), name=names[node.name]) for node in case.nodes),
        outputs=tuple(Ref(names[ref.name], ref.index) for ref in case.outputs),
        later_calls=tuple({names[name]: layout for name, layout in call.items()} for call in case.later_calls),
    )
