"""Reduction passes for sizes and ranks. Dimensions of equal size are taken to be tied, and shrink together."""

from collections.abc import Iterator

from msgspec.structs import replace

from fuzzer.model import edits, resizing
from fuzzer.model.case import Arg, Case, Input, Layout, ListOf, Node, Ref, TupleOf, refs_in
from fuzzer.model.operators import name_of
from fuzzer.model.outcomes import Values
from fuzzer.triage.minimize.problem import Problem

# A size of 1 broadcasts and hides strides, so it would often show another fault than the one at hand.
SMALLEST = 2


def shrink_sizes(problem: Problem) -> None:
    problem.exhaust(lambda: _fewer_pieces(problem.case, problem.values))
    problem.exhaust(lambda: _smaller(problem.case, problem.values))


def shrink_ranks(problem: Problem) -> None:
    def candidates() -> Iterator[Case]:
        case = problem.case
        for rank in sorted({len(spec.layout.shape) for spec in case.inputs} - {0, 1}, reverse=True):
            for dim in (0, rank - 1):
                yield edits.with_layouts(case, lambda layout: _without_dim(layout, rank, dim))  # noqa: B023

    problem.exhaust(candidates)


def _without_dim(layout: Layout, rank: int, dim: int) -> Layout:
    if len(layout.shape) != rank:
        return layout
    return Layout(layout.shape[:dim] + layout.shape[dim + 1 :], None, layout.offset)


def _smaller(case: Case, values: Values) -> Iterator[Case]:
    sums = resizing.sums_of(case, values)
    layouts = [value.layout for value in values.values()] + [v for call in case.later_calls for v in call.values()]
    given = {size for spec in case.inputs for size in spec.layout.shape} | {n for parts in sums.values() for n in parts}
    given |= {size for layout in layouts[len(values) :] for size in layout.shape}
    sizes = sorted((size for size in given if size > SMALLEST), reverse=True)
    mappings = [{size: SMALLEST for size in sizes if size not in sums}]
    if 1 in given:  # beside a size of 1, smaller sizes may take another path, such as a decomposition
        mappings.append({1: SMALLEST, **mappings[0]})
    for size in sizes:
        targets = (SMALLEST, SMALLEST + 1, size // 8, size // 2, size - size // 8, size - 1)
        mappings += [{size: target} for target in dict.fromkeys(targets) if SMALLEST <= target < size]
    for mapping in mappings:
        derived = resizing.with_derived(case, values, mapping)
        if all(new >= min(old, SMALLEST) for old, new in derived.items()):
            yield resizing.resized(case, values, mapping)
    # Sizes that are equal by chance come apart here.
    for shape in dict.fromkeys(spec.layout.shape for spec in case.inputs):
        for dim in (dim for dim, size in enumerate(shape) if size > SMALLEST):
            smaller = (*shape[:dim], SMALLEST, *shape[dim + 1 :])
            yield edits.with_layouts(case, lambda old: edits.reshaped(old, smaller) if old.shape == shape else old)  # noqa: B023


def _fewer_pieces(case: Case, values: Values) -> Iterator[Case]:
    """Take pieces out of a split or unbind of an input, together with their uses."""
    inputs = {spec.name: spec for spec in case.inputs}
    for node in case.nodes:
        pieces, source = resizing.pieces_of(node, values), next(node.refs(), None)
        if len(pieces) < 2 or len(set(map(len, pieces))) > 1 or source is None or source.name not in inputs:
            continue
        count, size = len(pieces), len(pieces) // 2
        while size:
            for start in reversed(range(0, count, size)):
                smaller = _without_pieces(
                    case, node, inputs[source.name], pieces, range(start, min(start + size, count))
                )
                if smaller:
                    yield smaller
            size //= 2


def _without_pieces(case: Case, cutter: Node, source: Input, pieces: list[tuple[int, ...]], gone: range) -> Case | None:
    shape = source.layout.shape
    spelled = cutter.kwargs.get("dim", next(iter(cutter.args[1 + (name_of(cutter) != "unbind") :]), 0))
    if type(spelled) is not int or not shape:
        return None
    dim = spelled % len(shape)
    removed = len(gone) if len(pieces[0]) < len(shape) else sum(pieces[i][dim] for i in gone)
    smaller = edits.reshaped(source.layout, (*shape[:dim], shape[dim] - removed, *shape[dim + 1 :]))

    def is_gone(arg: Arg) -> bool:
        return isinstance(arg, Ref) and arg.name == cutter.name and arg.index in gone

    nodes, dead = [], set()

    def alive(items: tuple[Arg, ...]) -> tuple[Arg, ...]:
        return tuple(item for item in items if not is_gone(item) and not (isinstance(item, Ref) and item.name in dead))

    def renumbered(arg: Arg) -> Arg:
        later = isinstance(arg, Ref) and arg.name == cutter.name and arg.index is not None and arg.index >= gone.stop
        return Ref(arg.name, arg.index - len(gone)) if later else arg  # type: ignore[union-attr, operator]

    def fewer_sections(arg: Arg) -> Arg:
        if isinstance(arg, ListOf | TupleOf) and len(arg.items) == len(pieces):
            return replace(arg, items=arg.items[: gone.start] + arg.items[gone.stop :])
        return arg

    for node in case.nodes:
        node = node.map(fewer_sections) if node is cutter else node
        node = node.map(lambda arg: replace(arg, items=alive(arg.items)) if isinstance(arg, ListOf | TupleOf) else arg)
        refs = tuple(node.refs())
        if alive(refs) == refs:
            nodes.append(node.map(renumbered))
        else:
            dead.add(node.name)
    outputs = tuple(refs_in([renumbered(ref) for ref in alive(case.outputs)]))
    inputs = tuple(replace(spec, layout=smaller) if spec is source else spec for spec in case.inputs)
    return replace(case, inputs=inputs, nodes=tuple(nodes), outputs=outputs)
