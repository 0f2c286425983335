"""Edits of the inputs: their dtypes, layouts and data."""

from collections import Counter

from msgspec.structs import replace

from fuzzer.model import edits, traits
from fuzzer.model.case import Arg, Case, Const, Data, Fill, Input, Layout, Ref, dense_strides
from fuzzer.model.operators import name_of
from fuzzer.model.vocabulary import FLOATS, NON_FINITE
from fuzzer.sources.mutations.subject import Subject, edit

_DATA = (
    Data(value=1e-3), Data(value=1e-6), Data(value=30.0), Data(value=1e3), Data(Fill.INTEGERS, 1.0),
    Data(Fill.INTEGERS, 3.0), Data(Fill.INDEX, 2.0), Data(Fill.INDEX, 3.0), Data(Fill.POSITIVE),
    Data(Fill.CONSTANT, 0.0), Data(Fill.CONSTANT, 1.0), Data(Fill.CONSTANT, -1.0), Data(), Data(Fill.EDGES),
)  # fmt: skip


def in_dtype(spec: Input, dtype: str) -> Input:
    if dtype in FLOATS:
        return replace(spec, dtype=dtype, base=None)
    data = Data(Fill.INDEX, 2.0) if dtype == "bool" else Data(Fill.INTEGERS, 3.0)
    return replace(spec, dtype=dtype, data=data, base=None, requires_grad=False, parameter=False)


@edit(5, cues="dtype dtypes promote promoted promotion")
def one_dtype(s: Subject) -> Case:
    spec = s.pick(s.case.inputs)
    return s.with_input(in_dtype(spec, s.dtype(0.3 if spec.dtype in FLOATS else 0.6)))


@edit(3, for_kernels=15, cues="dtype dtypes floating integer boolean")
def all_dtypes(s: Subject) -> Case:
    old = (s.pick(s.case.inputs) if s.bias.for_kernels else s.float_input()).dtype
    new = s.dtype(0.5 if s.bias.for_kernels else 0.08)

    def constant(arg: Arg) -> Arg:
        return Const(new) if arg == Const(old) else arg

    case = edits.with_inputs(s.case, lambda spec: in_dtype(spec, new) if spec.dtype == old else spec)
    return edits.with_nodes(case, lambda node: node.map(constant)) if s.chance(0.5) else case


@edit(6, cues="stride strides contiguous dense layout channels overlapping")
def other_strides(s: Subject) -> Case:
    spec = s.pick([spec for spec in s.case.inputs if spec.layout.shape])
    shape, dim = spec.layout.shape, s.choice.randrange(len(spec.layout.shape))
    dims = list(range(len(shape)))
    expanded = dense_strides((*shape[:dim], 1, *shape[dim + 1 :]))
    layouts = [
        dense_strides(shape, s.choice.sample(dims, len(dims))),
        dense_strides(shape, dims[:-2] + dims[-2:][::-1]),
        dense_strides(shape, dims[:1] + dims[2:] + dims[1:2]),  # channels last
        dense_strides((*shape[:dim], 2 * shape[dim], *shape[dim + 1 :])),  # a half of a larger tensor
        dense_strides((*shape[:-1], shape[-1] + s.pick((1, 3, 8)))),
        tuple(2 * step for step in dense_strides(shape)),
        (*expanded[:dim], 0, *expanded[dim + 1 :]),
    ]
    strides = s.pick([strides for strides in layouts if strides != dense_strides(shape)])
    return s.with_input(replace(spec, layout=replace(spec.layout, strides=strides)))


@edit(2.5, cues="offset aligned alignment unaligned")
def storage_offset(s: Subject) -> Case:
    spec = s.pick(s.case.inputs)
    offset = s.near_threshold(1024) or s.pick((1, 2, 3, 4, 5, 7, 8, 16))
    return s.with_input(replace(spec, layout=replace(spec.layout, offset=offset)))


@edit(1, cues="storage storages alias overlap")
def shared_storage(s: Subject) -> Case:
    inputs, bases = s.case.inputs, {spec.base for spec in s.case.inputs}
    pairs = [(a, b) for i, a in enumerate(inputs[:16]) for b in inputs[i + 1 : 16] if a.dtype == b.dtype]
    owner, view = s.pick([(a, b) for a, b in pairs if not a.base and b.name not in bases])
    return s.with_input(replace(view, base=owner.name, data=Data()))


@edit(2, cues="unique duplicate duplicates")
def same_operand(s: Subject) -> Case:
    inputs = s.case.inputs[:16]
    alike = [(a, b) for a in inputs for b in inputs if a is not b and a.dtype == b.dtype]
    kept, gone = s.pick([(a, b) for a, b in alike if a.layout.shape == b.layout.shape])
    return edits.substituted(s.case, {Ref(gone.name): Ref(kept.name)})


@edit(2, for_kernels=0.5)
def twin_operand(s: Subject) -> Case:
    """One of a value's users gets another tensor like it, as when two pieces come from two tensors."""
    users = [(node, ref) for node in s.case.nodes[:64] for ref in set(node.refs()) if (ref.name, ref.index) in s.values]
    shared = Counter(ref for _, ref in users)
    node, ref = s.pick(sorted((pair for pair in users if shared[pair[1]] > 1), key=repr))
    value = s.value(ref)
    twin = Input(s.new_name(), Layout(value.layout.shape), value.dtype, value.data or Data(), per_rank=value.per_rank)
    case = s.with_node(node.map(lambda arg: Ref(twin.name) if arg == ref else arg))
    return replace(case, inputs=(*case.inputs, twin))


@edit(1, for_kernels=0)
def weight_or_input(s: Subject) -> Case:
    """Freezing takes only a parameter for a constant."""
    spec = s.pick(s.case.inputs if s.case.config.get("freezing") else ())
    return s.with_input(replace(spec, parameter=not spec.parameter))


@edit(1.5, for_kernels=5, cues="scalar scalars constant constants number")
def number_or_tensor(s: Subject) -> Case:
    """A Python number where a small tensor was, or the other way round."""
    arithmetic = [node for node in s.case.nodes if name_of(node) in ("add", "sub", "mul", "div", "truediv", "pow")]
    numbers = [(node, i) for node in arithmetic for i, arg in enumerate(node.args) if type(arg) is float]
    if numbers and s.chance(0.5):
        node, position = s.pick(numbers)
        new = Input(s.new_name(), Layout(s.pick(((), (1,)))), s.float_input().dtype, Data(Fill.POSITIVE))
        case = s.with_node(replace(node, args=(*node.args[:position], Ref(new.name), *node.args[position + 1 :])))
        return replace(case, inputs=(*case.inputs, new))
    spec = s.pick(s.case.inputs)
    numbers_of_kind = (2.0, 0.5, -1.5, 3, 0.0, 1, 0.1, 0.7, -0.3) if spec.dtype in FLOATS else (0, 1, -1, 3, 300, 0.1)
    gone, number = Ref(spec.name), s.pick(numbers_of_kind)
    return edits.with_nodes(s.case, lambda node: node.map(lambda arg: number if arg == gone else arg))


@edit(6)
def other_data(s: Subject) -> Case:
    """Tiny or huge values, ties, and masks that are not just 0 and 1."""
    spec = s.pick([spec for spec in s.case.inputs if not spec.base])
    if spec.dtype not in FLOATS:
        exact = (Data(Fill.INDEX, 3.0), Data(Fill.INTEGERS, 2.0), Data(Fill.INTEGERS, 100.0), *_DATA[9:11])
        return s.with_input(replace(spec, data=s.pick(exact)))
    data = s.pick(_DATA)
    if s.chance(0.25):
        return edits.with_inputs(s.case, lambda old: replace(old, data=data) if old.data == Data() else old)
    return s.with_input(replace(spec, data=data))


@edit(1, cues="nan inf isnan isinf isfinite")
def non_finite_data(s: Subject) -> Case:
    spec = s.float_input()
    return s.with_input(replace(spec, data=replace(spec.data, poison=s.pick(NON_FINITE))))


@edit(1.5)
def fewer_oddities(s: Subject) -> Case:
    """The way back from a case that has stopped firing."""
    return traits.without(s.case, s.pick(traits.traits_of(s.case)))
