"""Edits that hide from the compiler a number or a size which it knew. The program computes what it did before."""

import re

from msgspec.structs import replace

from fuzzer.model import edits
from fuzzer.model.case import Arg, Case, Data, Fill, Input, Lambda, Layout, Node, Number, Ref
from fuzzer.model.operators import is_custom, name_of
from fuzzer.sources.mutations.context import MAX_DYNAMIC_NODES
from fuzzer.sources.mutations.subject import NothingToEdit, Subject, edit

_SYMBOLS = "sym symint symfloat symbol symbols symbolic sympy expr basic number statically hint guard dynamic"
_UNBACKED = "unbacked oblivious guard hint statically"
_BOUNDED = re.compile("etitem|narrow|select|slice|pad|expand|repeat")
MAX_READ = 1 << 12
LIKELY_A_DIMENSION = 0.15  # the weight of a small integer. Dynamo makes a dimension a constant again


def _require_open(case: Case) -> None:
    if len(case.nodes) > MAX_DYNAMIC_NODES or case.later_calls or case.ranks or case.config.get("freezing"):
        raise NothingToEdit


def _literal(s: Subject) -> tuple[Node, float]:
    """A number that a call of tensors spells out."""
    _require_open(s.case)
    places: list[tuple[Node, float]] = []
    for node in s.case.nodes:
        gives_tensors = (node.name, None) in s.values or (node.name, 0) in s.values or name_of(node) == "setitem"
        if gives_tensors and not (is_custom(node) or any(isinstance(arg, Lambda) for arg in node.args)):
            places += [(node, n) for n in node.parts() if isinstance(n, int | float) and not isinstance(n, bool)]
    if not places:
        raise NothingToEdit
    weights = [LIKELY_A_DIMENSION if isinstance(number, int) and -2 <= number < 2 else 1.0 for _, number in places]
    return s.choice.choices(places, weights)[0]


def _hidden(s: Subject, node: Node, number: float, symbol: Arg, *nodes: Node) -> Case:
    """With `symbol` in one or all of the call's places for that number. The `nodes` compute it."""

    def is_it(arg: Arg) -> bool:
        return type(arg) is type(number) and arg == number

    turns = [True, *[s.chance(0.3)] * (sum(map(is_it, node.parts())) - 1)]
    s.choice.shuffle(turns)
    edited = node.map(lambda arg: symbol if is_it(arg) and turns.pop() else arg)
    return replace(s.case, nodes=(*nodes, *s.with_node(edited).nodes))


@edit(0.5, for_kernels=9, cues=_SYMBOLS)
def number_from_size(s: Subject) -> Case:
    """A bound, a count or an operand is computed from the size of an input, which is dynamic."""
    node, number = _literal(s)
    free = [spec for spec in s.case.inputs if not spec.parameter]
    sizes = [(spec, dim, size) for spec in free for dim, size in enumerate(spec.layout.shape) if size > 1]
    spec, dim, size = s.pick([each for each in sizes if each[2] == number or s.chance(0.3)] or sizes)
    nodes = [s.call("Tensor.size", Ref(spec.name), dim)]
    if isinstance(number, float):
        ways = [("truediv", size / number), ("mul", number / size)] if number else [("sub", float(size))]
    else:
        ways = [("sub", size - number)]
        ways += [("mul", number // size)] * (number != 0 and number % size == 0)
        ways += [("floordiv", by) for by in (2, 3) if size // by == number]
        ways += [("mod", size - number)] * (0 <= 2 * number < size)
    if isinstance(number, float) or number != size:
        op, operand = s.pick(ways)
        nodes.append(s.call(f"operator.{op}", Ref(nodes[0].name), operand))
    return replace(_hidden(s, node, number, Ref(nodes[-1].name), *nodes), dynamic=True)


@edit(0.3, for_kernels=3, cues=_SYMBOLS)
def number_as_argument(s: Subject) -> Case:
    """The caller gives it. With dynamic shapes it is a symbol from the first call on."""
    node, number = _literal(s)
    case = _hidden(s, node, number, Number(len(s.case.numbers)))
    return replace(case, numbers=(*case.numbers, (number,)), dynamic=True)


@edit(0, for_kernels=1.5, cues=f"{_UNBACKED} item")
def number_from_data(s: Subject) -> Case:
    """It is read from a tensor, so the compiler has not even an example of it."""
    node, number = _literal(s)
    dtype = "int64" if isinstance(number, int) else s.pick(s.dtypes)
    shapes = [value.layout.shape for ref in (Ref(node.name), *node.refs()) if (value := s.values.get((ref.name, None)))]
    # An integer that decides the form of a loop, such as the size of a window, has to be known.
    may_be_unknown = dtype != "int64" or (s.exact_dtypes and (len(set(shapes[:2])) < 2 or _BOUNDED.search(node.op)))
    if not (s.bias.is_compared and may_be_unknown and abs(number) <= MAX_READ):
        raise NothingToEdit
    # Some releases do take an example from a tensor without dimensions.
    holder = Input(s.new_name(), Layout((1,)), dtype, Data(Fill.CONSTANT, float(number)))
    read = s.call("Tensor.item", Ref(holder.name))
    case = _hidden(s, node, number, Ref(read.name), read)
    return replace(case, inputs=(*case.inputs, holder))


@edit(0, for_kernels=1.5, cues=_UNBACKED)
def size_from_data(s: Subject) -> Case:
    """The inputs that have some size at one place from their end are cut to a length that only the data tells."""
    _require_open(s.case)
    if not (s.bias.is_compared and s.exact_dtypes):
        raise NothingToEdit
    shape = s.pick([spec.layout.shape for spec in s.case.inputs if spec.layout.shape])
    dim = -s.choice.randint(1, len(shape))
    holder = Input(s.new_name(), Layout((shape[dim],)), "bool", Data(Fill.CONSTANT, 1.0))
    places = s.call("Tensor.nonzero", Ref(holder.name))
    chosen = s.call("Tensor.squeeze", Ref(places.name), 1)
    parts = {
        Ref(spec.name): s.call("Tensor.index_select", Ref(spec.name), dim, Ref(chosen.name))
        for spec in s.case.inputs
        if len(spec.layout.shape) >= -dim and spec.layout.shape[dim] == shape[dim] and not spec.on_cpu
    }
    case = edits.substituted(s.case, {ref: Ref(part.name) for ref, part in parts.items()})
    return replace(case, inputs=(*case.inputs, holder), nodes=(places, chosen, *parts.values(), *case.nodes))
