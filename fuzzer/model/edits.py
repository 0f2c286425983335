"""Changes to a case that keep it well-formed. Each takes time linear in the case's size."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from fuzzer.model.case import Arg, Case, Data, Fill, Input, Layout, Node, Number, Ref, dense_strides
from fuzzer.model.operators import has_effect
from fuzzer.model.outcomes import Values
from fuzzer.model.vocabulary import FLOATS

_PLAIN = Data()


def pruned(case: Case) -> Case:
    """Without the nodes and inputs that neither an output nor an in-place update needs."""
    live = {ref.name for ref in case.outputs}
    nodes = []
    for node in reversed(case.nodes):
        if node.name in live or has_effect(node):
            nodes.append(node)
            live.update(ref.name for ref in node.refs())
    bases = {spec.base for spec in case.inputs if spec.name in live}
    inputs = tuple(spec for spec in case.inputs if spec.name in live or spec.name in bases)
    names = {spec.name for spec in inputs}
    calls = tuple({name: layout for name, layout in call.items() if name in names} for call in case.later_calls)
    return replace(case, inputs=inputs, nodes=tuple(reversed(nodes)), later_calls=calls)


def substituted(case: Case, replacements: Mapping[Ref, Ref]) -> Case:
    """With every use of a key turned into a use of its value, which must be defined no later."""

    def change(arg: Arg) -> Arg:
        return replacements.get(arg, arg) if isinstance(arg, Ref) else arg

    nodes = tuple(node.map(change) if any(ref in replacements for ref in node.refs()) else node for node in case.nodes)
    return replace(case, nodes=nodes, outputs=tuple(replacements.get(ref, ref) for ref in case.outputs))


def cut(case: Case, values: Values, names: set[str], floats: Data = _PLAIN) -> Case | None:
    """Without the named nodes: what they gave becomes new inputs, and what only they used becomes outputs."""
    kept = tuple(node for node in case.nodes if node.name not in names)
    used = dict.fromkeys(ref for node in kept for ref in node.refs())
    inputs, replacements = list(case.inputs), {}
    for ref in (ref for ref in used if ref.name in names):
        value = values.get((ref.name, ref.index))
        if value is None:
            return None
        replacements[ref] = Ref(f"{ref.name}:{ref.index}")
        data = value.data or (floats if value.dtype in FLOATS else Data(Fill.INDEX, 2.0))
        layout = replace(value.layout, offset=0)
        spec = Input(replacements[ref].name, layout, value.dtype, data, None, False, value.requires_grad, value.on_cpu)
        inputs.append(replace(spec, per_rank=value.per_rank))
    computed = {node.name for node in kept}
    freed = [ref for node in case.nodes if node.name in names for ref in node.refs() if ref.name in computed]
    exposed = [ref for ref in freed if ref not in used and (ref.name, ref.index) in values]
    outputs = tuple(dict.fromkeys([*(ref for ref in case.outputs if ref.name not in names), *exposed]))
    return substituted(replace(case, inputs=tuple(inputs), nodes=kept, outputs=outputs), replacements)


def with_nodes(case: Case, change: Callable[[Node], Node]) -> Case:
    return replace(case, nodes=tuple(map(change, case.nodes)))


def with_inputs(case: Case, change: Callable[[Input], Input]) -> Case:
    return replace(case, inputs=tuple(map(change, case.inputs)))


def with_layouts(case: Case, change: Callable[[Layout], Layout]) -> Case:
    """With `change` applied to the layouts of every call."""
    calls = tuple({name: change(layout) for name, layout in call.items()} for call in case.later_calls)
    return replace(with_inputs(case, lambda spec: replace(spec, layout=change(spec.layout))), later_calls=calls)


def reshaped(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """A layout of the same rank and character: the same order of dimensions, broadcasts and gaps."""
    if layout.strides is None or shape == layout.shape:
        return replace(layout, shape=shape)
    strides, old_step, new_step = [0] * len(shape), 1, 1
    for dim in sorted(range(len(shape)), key=lambda dim: (layout.steps[dim], -dim)):
        if layout.steps[dim]:
            strides[dim] = new_step + (layout.steps[dim] > old_step)
            old_step = layout.steps[dim] * max(layout.shape[dim], 1)
            new_step = strides[dim] * max(shape[dim], 1)
    return Layout(shape, None if tuple(strides) == dense_strides(shape) else tuple(strides), layout.offset)


def resized_call(case: Case, sizes: Mapping[int, int]) -> dict[str, Layout]:
    """A later call in which each size that is a key of `sizes` has its value."""
    shapes = ((spec, tuple(sizes.get(size, size) for size in spec.layout.shape)) for spec in case.inputs)
    return {spec.name: reshaped(spec.layout, shape) for spec, shape in shapes if shape != spec.layout.shape}


def with_fixed_numbers(case: Case) -> Case:
    """With the value from its last call written in the place of each number that the function takes."""
    values = case.numbers_of_call(len(case.later_calls))

    def fixed(arg: Arg) -> Arg:
        return values[arg.index] if isinstance(arg, Number) else arg

    return replace(with_nodes(case, lambda node: node.map(fixed)), numbers=()) if values else case


def literal_integers(case: Case) -> set[int]:
    return {number for number in literal_numbers(case) if isinstance(number, int)}


def literal_numbers(case: Case) -> list[float]:
    """Those that the nodes spell out."""
    parts = (part for node in case.nodes for part in node.parts())
    return [part for part in parts if isinstance(part, int | float) and not isinstance(part, bool)]
