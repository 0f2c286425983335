"""Edits of what surrounds the calls: other users, updates in place, repeats, and the mode in which all of it runs."""

import dataclasses

from msgspec.structs import replace

from fuzzer.model import edits, resizing
from fuzzer.model.case import Arg, Case, Input, Node, Ref
from fuzzer.model.operators import QUANTIZED, spelling_of
from fuzzer.model.vocabulary import FLOATS, HALVES
from fuzzer.sources.mutations.subject import NothingToEdit, Subject, edit

MAX_DYNAMIC_NODES = 30
USUAL_LARGE_NODES, MAX_LARGE_NODES, MAX_LARGE_ELEMENTS = 500, 2600, 1 << 21


def _inner(s: Subject) -> list[Ref]:
    inputs = {spec.name for spec in s.case.inputs}
    return [ref for ref in s.tensors() if ref.name not in inputs and ref not in s.case.outputs]


@edit(3, cues="users user uses")
def extra_user(s: Subject) -> Case:
    """An intermediate result is returned as well, or has one more consumer."""
    ref = s.pick(_inner(s) or s.tensors())
    if s.chance(0.5):
        return replace(s.case, outputs=tuple(dict.fromkeys((*s.case.outputs, ref))))
    node = s.pick((s.call("operator.mul", ref, 2), s.call("Tensor.sum", ref), s.call("Tensor.clone", ref)))
    return replace(s.inserted(ref, node, anywhere=True), outputs=(*s.case.outputs, Ref(node.name)))


@edit(3)
def call_in_between(s: Subject) -> Case:
    """The users of an intermediate result get it from another call, which a pattern may take for the one behind it."""
    ref = s.pick([ref for ref in _inner(s) if s.value(ref).dtype in FLOATS])
    node = s.pick((s.call("torch.sin", ref), s.call("torch.abs", ref), s.call("operator.mul", ref, 2)))
    return dataclasses.replace(s, case=edits.substituted(s.case, {ref: Ref(node.name)})).inserted(ref, node)


@edit(2.5, for_kernels=6)
def consumed_result(s: Subject) -> Case:
    """What takes an output for granted: its strides, its dtype, the sign of its zeros, or that it is one."""
    ref = s.pick([ref for ref in s.case.outputs if ref in s.tensors(floating=True)])
    ways = [("Tensor.view", -1), ("operator.add", 1), ("Tensor.transpose", 0, -1), ("Tensor.sum", -1), ("torch.relu",)]
    op, *args = s.pick([("torch.signbit",), ("torch.reciprocal",)] if s.bias.for_kernels and s.chance(0.6) else ways)
    node = s.call(str(op), ref, *args)
    return replace(s.inserted(ref, node), outputs=tuple(Ref(node.name) if o == ref else o for o in s.case.outputs))


@edit(4, cues="mutation mutations mutated mutating inplace alias aliases storage storages")
def update_in_place(s: Subject) -> Case:
    """Of an input, an intermediate result or an output; directly or through a view; at any later point."""
    ref, nodes = s.pick(s.tensors(floating=True)), []
    target, layout = ref, s.value(ref).layout
    if 0 in layout.steps:
        raise NothingToEdit  # eager lets some such writes through, and their result is undefined
    if layout.shape and s.chance(0.3):
        nodes.append(s.call("operator.getitem", ref, s.pick((0, slice(1, None), (..., slice(None, None, 2))))))
        target = Ref(nodes[0].name)
    op, *args = s.pick([("Tensor.add_", 1), ("Tensor.mul_", 2), ("Tensor.relu_",), ("operator.iadd", 3)])
    return s.inserted(ref, *nodes, s.call(str(op), target, *args), anywhere=True)


@edit(0.5, for_kernels=5, cues="mutation mutations mutated mutating inplace weak")
def written_back(s: Subject) -> Case:
    """A result goes into a tensor of its shape that came before it, and that its kernel may still be reading."""
    order = {item.name: place for place, item in enumerate(s.case.definitions())}
    results = [ref for ref in s.tensors() if order[ref.name] >= len(s.case.inputs)]
    result = s.pick(results)
    shape = s.value(result).layout.shape
    earlier = (ref for ref in s.tensors() if order[ref.name] < order[result.name])
    target = s.pick([ref for ref in earlier if (own := s.value(ref).layout).shape == shape and 0 not in own.steps])
    if s.value(target).dtype != s.value(result).dtype:
        raise NothingToEdit
    copy = s.call("Tensor.clone", result)  # eager leaves open what comes of operands that overlap
    update = s.call(s.pick(("Tensor.copy_", "Tensor.copy_", "Tensor.add_")), target, Ref(copy.name))
    case = s.inserted(result, copy, update, anywhere=True)
    outputs = [ref for ref in case.outputs if ref != result or s.chance(0.3)]
    return replace(case, outputs=tuple(dict.fromkeys((*outputs, target))))


@edit(3, for_kernels=2, cues="grad backward training")
def training(s: Subject) -> Case:
    is_quantized = any(spelling_of(node.op).namespace == QUANTIZED for node in s.case.nodes)  # it has no gradient
    if s.case.training or s.case.config.get("freezing") or is_quantized:
        raise NothingToEdit
    some = s.chance(0.3)

    def trained(spec: Input) -> Input:
        return replace(spec, requires_grad=spec.dtype in FLOATS and not (some and s.chance(0.5)))

    return replace(edits.with_inputs(s.case, trained), training=True)


@edit(0.8, cues="autocast")
def autocast(s: Subject) -> Case:
    halves = [dtype for dtype in HALVES if dtype in s.dtypes and s.float_input().dtype == "float32"]
    return replace(s.case, autocast=s.pick(halves))


@edit(0.7, for_kernels=3, cues="sym symint symbol symbols symbolic statically hint guard dynamic unbacked")
def dynamic_shapes(s: Subject) -> Case:
    """Mostly with a second call, in which a size that no call spells out is another."""
    case = s.case
    if len(case.nodes) > MAX_DYNAMIC_NODES or case.later_calls or case.config.get("freezing"):
        raise NothingToEdit
    fixed = edits.literal_integers(case) | {n for spec in case.inputs if spec.parameter for n in spec.layout.shape}
    free = sorted({size for spec in case.inputs for size in spec.layout.shape if size > 1} - fixed)
    if not free or s.chance(0.15):
        return replace(case, dynamic=True)
    old = s.pick(free)
    later = resizing.resized(case, s.values, {old: s.pick((old + 1, 2 * old, old + 3))}).inputs
    call = {new.name: new.layout for spec, new in zip(case.inputs, later, strict=True) if spec.layout != new.layout}
    return replace(case, dynamic=True, later_calls=(call,))


@edit(1.5, for_kernels=0.7)
def few_repeats(s: Subject) -> Case:
    return _repeated(s, s.near_threshold(4 if s.bias.for_kernels else 40) or s.pick((2, 2, 2, 3, 5)))


def many_repeats(s: Subject) -> Case:
    """A wide or deep graph. It is slow to judge, so it is made only when it is asked for."""
    most = max(USUAL_LARGE_NODES // (len(s.case.nodes) + 1), 70)
    near = [count for _ in range(3) if (count := s.near_threshold(1100)) and count > 32]
    return _repeated(s, near[0] if near else s.choice.randint(65, most if s.chance(0.85) else 3 * most))


def _repeated(s: Subject, count: int) -> Case:
    """Copies side by side, each with its own inputs or with some in common, or each fed by the one before it."""
    case, elements = s.case, sum(value.layout.extent for value in s.values.values())
    if count * len(case.nodes) > MAX_LARGE_NODES or count * elements > MAX_LARGE_ELEMENTS or case.later_calls:
        raise NothingToEdit
    links = [
        (ref, spec.name)
        for ref in case.outputs
        for spec in case.inputs
        if (value := s.values.get((ref.name, ref.index))) and spec.dtype in FLOATS
        if (value.layout.shape, value.dtype) == (spec.layout.shape, spec.dtype) and ref.name != spec.name
    ]
    link = s.pick(links) if links and s.chance(0.5) else None
    common = {s.pick(case.inputs).name} if case.inputs and s.chance(0.55) else set()
    common |= {spec.name for spec in case.inputs if spec.base} | {spec.base for spec in case.inputs if spec.base}
    inputs, nodes, outputs, last = list(case.inputs), list(case.nodes), list(case.outputs), link and link[0]
    for _ in range(count - 1):
        suffix = s.new_name()
        names = {item.name: item.name + suffix for item in case.definitions() if item.name not in common}
        if link and last:  # tanh keeps a chain's values and errors from growing
            nodes.append(Node(suffix, "torch.tanh", (last,)))
            outputs = [ref for ref in outputs if ref != last]
            names[link[1]], last = suffix, Ref(names.get(link[0].name, link[0].name), link[0].index)

        def renamed(arg: Arg, names: dict[str, str] = names) -> Arg:
            return Ref(names.get(arg.name, arg.name), arg.index) if isinstance(arg, Ref) else arg

        inputs += [replace(spec, name=spec.name + suffix) for spec in case.inputs if spec.name not in common]
        nodes += [replace(node.map(renamed), name=node.name + suffix) for node in case.nodes]
        outputs += [Ref(names.get(ref.name, ref.name), ref.index) for ref in case.outputs]
    if not link and len(case.outputs) == 1 and s.chance(0.3):
        nodes.append(s.call(s.pick(("torch.cat", "torch.stack")), outputs))
        outputs = [Ref(nodes[-1].name)]
    return replace(case, inputs=tuple(inputs), nodes=tuple(nodes), outputs=tuple(dict.fromkeys(outputs)))
