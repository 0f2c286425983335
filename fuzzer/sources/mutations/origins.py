"""Edits of where an operand comes from. Lowering has a path of its own for each kind of thing that it may be given."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from fuzzer.model import edits
from fuzzer.model.case import Case, Const, Data, Fill, Input, Layout, Node, Ref
from fuzzer.model.vocabulary import FLOATS, ITEM_BYTES
from fuzzer.sources.mutations.operands import in_dtype
from fuzzer.sources.mutations.subject import NothingToEdit, Subject, edit
from fuzzer.sources.sketch import DEVICE

MOST_SPELLED = 12  # elements. Inductor writes up to 8 into the kernel, and keeps more as a constant


def _coming_from(s: Subject, spec: Input, nodes: Sequence[Node], piece: int | None = None) -> Case:
    """`spec` takes the place of its namesake, whose users get the result of the `nodes`."""
    case = edits.substituted(s.with_input(spec), {Ref(spec.name): Ref(nodes[-1].name, piece)})
    return replace(case, nodes=(*nodes, *case.nodes))


def _alone_in_storage(s: Subject) -> list[Input]:
    shared = {name for spec in s.case.inputs if spec.base for name in (spec.name, spec.base)}
    return [spec for spec in s.case.inputs if spec.name not in shared and not s.case.later_calls]


@edit(3.5)
def computed_operand(s: Subject) -> Case:
    """An input becomes the result of a call: a copy, a piece of a wider tensor, a transpose or a cast."""
    spec = s.float_input()
    shape, source = spec.layout.shape, Ref(spec.name)
    ways = [(spec, s.call(op, source), None) for op in ("torch.sin", "Tensor.clone", "torch.relu")]
    ways.append((in_dtype(spec, s.pick(s.dtypes)), s.call("Tensor.to", source, Const(spec.dtype)), None))
    if shape and shape[-1]:
        wider = replace(spec, layout=Layout((*shape[:-1], 2 * shape[-1])))
        ways += [(wider, s.call("Tensor.chunk", source, 2, -1), piece) for piece in (0, 1)]  # type: ignore[misc]
    if len(shape) > 1:
        turned = replace(spec, layout=Layout((*shape[:-2], shape[-1], shape[-2])))
        ways.append((turned, s.call("Tensor.transpose", source, -1, -2), None))
    new, node, piece = s.pick(ways)
    return _coming_from(s, new, [node], piece)


@edit(1, for_kernels=14, cues="view offset stride strides reinterpret unwrap")
def viewed_operand(s: Subject) -> Case:
    """An input becomes a view of another tensor, which may be computed. Lowering has to carry offsets and strides."""
    spec = s.pick([spec for spec in s.case.inputs if spec.layout.shape and not spec.base])
    shape, dim, skipped = spec.layout.shape, s.choice.randrange(len(spec.layout.shape)), s.pick((1, 2, 3, 5))
    before, size, after, skipping = shape[:dim], shape[dim], shape[dim + 1 :], [slice(None)] * dim
    order = s.choice.sample(range(len(shape)), len(shape))
    ways: list[tuple[tuple[int, ...], str, Any]] = [
        ((*before, skipped + size + 1, *after), "operator.getitem", (*skipping, slice(skipped, -1))),
        ((*before, skipped + size, *after), "operator.getitem", (*skipping, slice(skipped, None))),
        ((*before, 2 * size, *after), "operator.getitem", (*skipping, slice(s.pick((0, 1)), None, 2))),
        ((*before, 3, size, *after), "operator.getitem", (*skipping, s.pick((1, -1)))),
        ((*shape, 2), "operator.getitem", (..., 1)),
        ((*before, 1, *after), "Tensor.expand", shape),
        (tuple(shape[order.index(at)] for at in range(len(shape))), "Tensor.permute", order),
        ((math.prod(shape),), "Tensor.view", shape),
    ]
    whole, op, argument = s.pick(ways)
    keeping_range = "torch.abs" if spec.data.fill in (Fill.INDEX, Fill.POSITIVE) else "torch.neg"
    nodes = [s.call(keeping_range, Ref(spec.name))] if s.chance(0.5) else []
    nodes.append(s.call(op, Ref(nodes[0].name if nodes else spec.name), argument))
    return _coming_from(s, replace(spec, layout=Layout(whole)), nodes)


@edit(0, for_kernels=8, cues="constant constants full iota arange expr propagate propagation")
def made_operand(s: Subject) -> Case:
    """An input becomes a tensor that the graph makes, and whose values the compiler may fold into its indices."""
    spec = s.pick([spec for spec in _alone_in_storage(s) if not spec.on_cpu])
    shape, count = spec.layout.shape, math.prod(spec.layout.shape)
    kind, top = {"dtype": Const(spec.dtype), "device": DEVICE}, int(spec.data.value)
    numbers: Sequence[float] = (2, 1, 0, 3, -1, *(0.1, -2.5) * (spec.dtype in FLOATS))
    if spec.data.fill in (Fill.INDEX, Fill.POSITIVE):
        numbers = range(top) if spec.data.fill is Fill.INDEX else (1, 2, 3)
    if s.chance(0.35):
        return _coming_from(s, spec, [s.call("torch.full", shape, s.pick(numbers), **kind)])
    if count <= MOST_SPELLED and s.chance(0.6):
        data = [s.pick(numbers) for _ in range(count)]
        nodes = [s.call("torch.tensor", data if shape else data[0], **kind)]
    else:
        start, step = s.pick((0, 0, 1, -3, count)), s.pick((1, 1, 2, -1))
        nodes = [s.call("torch.arange", start, start + count * step, step, device=DEVICE)]
        if spec.data.fill is Fill.INDEX or s.chance(0.4):
            nodes.append(s.call("operator.mod", Ref(nodes[-1].name), top if spec.data.fill is Fill.INDEX else 3))
        nodes.append(s.call("Tensor.to", Ref(nodes[-1].name), kind["dtype"]))
    if len(shape) > 1 or (not shape and len(nodes) > 1):
        nodes.append(s.call("Tensor.view", Ref(nodes[-1].name), shape))
    return _coming_from(s, spec, nodes)


@edit(0, for_kernels=3, cues="bitcast bits itemsize")
def reinterpreted_operand(s: Subject) -> Case:
    """An integer input becomes a view of the bits of another dtype, whose items may have another size."""
    spec = s.pick([spec for spec in _alone_in_storage(s) if spec.dtype in s.exact_dtypes])
    if spec.data.fill is Fill.INDEX and spec.dtype != "bool":
        raise NothingToEdit
    dtype = s.pick(("uint8", "int8") if spec.dtype == "bool" else (*s.exact_dtypes, *s.dtypes))
    *outer, row = spec.layout.shape or (1,)
    size, rest = divmod(row * ITEM_BYTES[spec.dtype], ITEM_BYTES[dtype])
    if rest:
        raise NothingToEdit
    data = Data(Fill.INDEX, 2.0) if spec.dtype == "bool" else Data(Fill.EDGES)
    stored = replace(spec, layout=Layout((*outer, size)), dtype=dtype, data=data)
    return _coming_from(s, stored, [s.call("Tensor.view", Ref(spec.name), Const(spec.dtype))])
