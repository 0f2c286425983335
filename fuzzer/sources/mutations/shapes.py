"""Edits of sizes and ranks."""

import math

from msgspec.structs import replace

from fuzzer.model import edits, resizing
from fuzzer.model.case import Arg, Case, Layout, ListOf, Node, TupleOf
from fuzzer.model.operators import name_of
from fuzzer.sources.mutations.subject import NothingToEdit, Subject, edit

MAX_ELEMENTS = 1 << 21
MAX_SIZE, MAX_LONG_ELEMENTS = 1 << 14, 1 << 17
_FOR_KERNELS = (0, 0, 1, 1, 1, 19, 32, 32, 37, 64, 70, 256, 300, 1100, 3000, 9000, 20000, 40000)
_FOR_VECTORS = (19, 32, 37, 70)
_SIZES = (1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 100, 128, 129, 257)


def _sizes(s: Subject) -> list[int]:
    return sorted({size for spec in s.case.inputs for size in spec.layout.shape} - {0, 1}) or sorted(
        {size for value in s.values.values() for size in value.layout.shape} - {0, 1}
    )


def _new_size(s: Subject) -> int:
    return s.near_threshold(MAX_SIZE) or (0 if s.chance(0.06) else s.pick(_SIZES))


def _resized(s: Subject, mapping: dict[int, int]) -> Case:
    closed = resizing.with_derived(s.case, s.values, mapping)
    if any(math.prod(closed.get(n, n) for n in value.layout.shape) > MAX_ELEMENTS for value in s.values.values()):
        raise NothingToEdit
    return resizing.resized(s.case, s.values, mapping)


@edit(9, for_kernels=6, cues="size sizes numel shape")
def other_size(s: Subject) -> Case:
    last = [spec.layout.shape[-1] for spec in s.case.inputs if spec.layout.shape[-1:] > (1,)]
    return _resized(s, {s.pick(last if last and s.chance(0.4) else _sizes(s)): _new_size(s)})


@edit(3, for_kernels=2)
def equal_sizes(s: Subject) -> Case:
    """They let a wrong permutation or broadcast run."""
    sizes = _sizes(s)
    common = s.pick([size for size in sizes if size <= 8] or [4])
    return _resized(s, dict.fromkeys(sizes if s.chance(0.6) else [s.pick(sizes)], common))


@edit(1.5, for_kernels=0.5)
def more_elements(s: Subject) -> Case:
    """Takes the number of some input's elements past a threshold."""
    shape = s.pick(s.case.inputs).layout.shape
    size = s.pick([n for n in shape if n > 1])
    wanted = s.pick([n for n in s.bias.thresholds if n > 64] or [4096, 1 << 14])
    others = max(math.prod(n for n in shape if n != size), 1)
    return _resized(s, {size: math.ceil((wanted / others) ** (1 / shape.count(size))) + s.pick((0, 1))})


@edit(4)
def untied_size(s: Subject) -> Case:
    """Sizes that are equal by chance come apart: at one place from the end of all inputs, or at any places."""
    old, new, place = s.pick(_sizes(s)), s.near_threshold(1024) or s.pick(_SIZES[:21]), -s.choice.randint(1, 3)
    at_random = s.chance(0.4)

    def changed(layout: Layout) -> Layout:
        dims = zip(range(-len(layout.shape), 0), layout.shape, strict=True)
        shape = (new if size == old and (s.chance(0.5) if at_random else dim == place) else size for dim, size in dims)
        return edits.reshaped(layout, tuple(shape))

    return edits.with_layouts(s.case, changed)


@edit(0, for_kernels=14, cues="size sizes numel empty split threshold")
def size_for_kernels(s: Subject) -> Case:
    """One dimension vanishes, is 1, fills vectors with a ragged end, or makes a reduction loop or be split."""
    shape = s.pick([spec.layout.shape for spec in s.case.inputs if spec.layout.shape])
    place, new = -s.choice.randint(1, len(shape)), s.near_threshold(MAX_LONG_ELEMENTS) or s.pick(_FOR_KERNELS)
    only_that, everywhere = s.chance(0.5 if new > 1024 else 0.15), s.chance(0.6)
    most = max(value.layout.shape.count(shape[place]) for value in s.values.values())
    if new**most > MAX_ELEMENTS and most > shape.count(shape[place]):  # as in an outer product
        raise NothingToEdit

    def changed(layout: Layout) -> Layout:
        if len(layout.shape) < -place or layout.shape[place] != shape[place] or not (everywhere or s.chance(0.5)):
            return layout
        sizes = [min(size, 1 + s.chance(0.5)) if only_that else size for size in layout.shape]
        sizes[place] = new
        if math.prod(sizes) > MAX_LONG_ELEMENTS:
            raise NothingToEdit
        return edits.reshaped(layout, tuple(sizes))

    return resizing.with_indices_below(edits.with_layouts(s.case, changed), [new] if new < shape[place] else [])


@edit(0, for_kernels=22)
def rows_for_vectors(s: Subject) -> Case:
    """torch's samples have rows of about five elements, for which C++ has no vector loop."""
    shape = max((spec.layout.shape for spec in s.case.inputs), key=math.prod, default=())
    if s.case.device != "cpu" or not shape or not 1 < shape[-1] < min(_FOR_VECTORS):
        raise NothingToEdit
    new = s.pick(_FOR_VECTORS)

    def changed(layout: Layout) -> Layout:
        return edits.reshaped(layout, (*layout.shape[:-1], new)) if layout.shape[-1:] == shape[-1:] else layout

    is_small = math.prod(new if size == shape[-1] else size for size in shape) <= MAX_LONG_ELEMENTS // 8
    return _resized(s, {shape[-1]: new}) if is_small and s.chance(0.5) else edits.with_layouts(s.case, changed)


@edit(0, for_kernels=8)
def more_than_one(s: Subject) -> Case:
    """A batch of 1 hides a wrong dimension, and other edits take that size for a broadcast and leave it."""
    new = s.pick((2, 3, 7))
    return edits.with_layouts(s.case, lambda old: edits.reshaped(old, tuple(new if n == 1 else n for n in old.shape)))


@edit(4, cues="broadcast broadcasting expand")
def broadcast_operand(s: Subject) -> Case:
    """One input, or all of its shape, lose leading dimensions, get a size of 1, or are made as large as another."""
    spec = s.pick(s.case.inputs)
    shape, dim = spec.layout.shape, s.choice.randint(0, max(len(spec.layout.shape) - 1, 0))
    other = s.pick(s.tensors())
    full = s.value(other).layout.shape
    column = (*full[:-1], 1)
    shapes = [
        shape[dim + 1 :],
        (*shape[:dim], 1, *shape[dim + 1 :]),
        (1, *shape),
        (*shape, 1),
        (),
        full,
        column,
        full[-1:],
    ]
    new, together = Layout(s.pick([*shapes, full[s.choice.randint(0, len(full)) :]])), s.chance(0.5)
    changed = {twin.name for twin in s.case.inputs if twin is spec or (together and twin.layout.shape == shape)}
    return edits.with_inputs(s.case, lambda old: replace(old, layout=new) if old.name in changed else old)


@edit(4, for_kernels=1)
def spread_operand(s: Subject) -> Case:
    """A small input varies along more dimensions of a larger tensor: a scale for each row or channel, not for all."""
    shapes = sorted({s.value(ref).layout.shape for ref in s.tensors()})
    pairs = [(spec, full) for spec in s.case.inputs for full in shapes if _broadcasts(spec.layout.shape, full)]
    spec, full = s.pick(pairs)
    own = (1,) * (len(full) - len(spec.layout.shape)) + spec.layout.shape
    dim = s.pick([dim for dim, size in enumerate(own) if size < full[dim]])
    shape = full if s.chance(0.2) else (*own[:dim], full[dim], *own[dim + 1 :])
    return s.with_input(replace(spec, layout=Layout(shape[dim:] if math.prod(shape[:dim]) == 1 else shape)))


def _broadcasts(small: tuple[int, ...], full: tuple[int, ...]) -> bool:
    fits = len(small) <= len(full) and all(m in (1, n) for m, n in zip(small[::-1], full[::-1], strict=False))
    return fits and math.prod(small) < math.prod(full)


@edit(5, cues="ndim rank")
def other_rank(s: Subject) -> Case:
    """The inputs of the highest rank gain or lose a leading dimension. The dimensions that calls name may follow."""
    rank = max((len(spec.layout.shape) for spec in s.case.inputs), default=0)
    extra = s.pick((2, 3, 1, *_sizes(s)[:2])) if not rank or (rank < 5 and s.chance(0.65)) else None
    step = 1 if extra else -1

    def layout_changed(layout: Layout) -> Layout:
        if len(layout.shape) != rank:
            return layout
        return Layout((extra, *layout.shape) if extra else layout.shape[1:], None, layout.offset)

    def shifted(arg: Arg) -> Arg:
        return arg + step if type(arg) is int and 0 <= arg < rank else arg

    def node_changed(node: Node) -> Node:
        if name_of(node) == "permute" and isinstance(order := node.args[-1], ListOf | TupleOf):
            dims = tuple(map(shifted, order.items))
            return replace(
                node, args=(node.args[0], ListOf((0, *dims) if extra else tuple(d for d in dims if d != -1)))
            )
        return node.map(shifted) if name_of(node) in _TAKING_DIMENSIONS else node

    case = edits.with_layouts(s.case, layout_changed)
    return edits.with_nodes(case, node_changed) if s.chance(0.4) else case


_TAKING_DIMENSIONS = ("sum", "mean", "amax", "amin", "var", "softmax", "cat", "transpose", "unsqueeze", "cumsum")
