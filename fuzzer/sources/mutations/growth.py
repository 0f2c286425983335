"""Edits that make a program grow by the steps of the `kernels` family, and one that cuts it down again."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from fuzzer.model import edits
from fuzzer.model.case import Arg, Case, Input, Node, Ref
from fuzzer.model.operators import name_of
from fuzzer.sources import sketch
from fuzzer.sources.builder import Builder, Setting
from fuzzer.sources.draw import Draw, seeded
from fuzzer.sources.mutations.subject import NothingToEdit, Subject, edit
from fuzzer.sources.steps import growing
from fuzzer.sources.steps.strand import ANY, MAX_RANK, End, Strand

MAX_NODES, STEPS_DRAWN = 40, 12
# A builder counts its names from 0, so those that the case has get a mark while it works.
_OLD = "old:"


def _end_of(s: Subject, b: Builder, ref: Ref) -> End:
    value = s.value(ref)
    return End(sketch.Tensor(b, Ref(_OLD + ref.name, ref.index)), value.layout.shape, value.dtype)


def _usable(s: Subject) -> list[Ref]:
    if len(s.case.nodes) > MAX_NODES or s.case.later_calls:
        raise NothingToEdit
    fitting = (ref for ref in s.tensors() if s.value(ref).dtype in ANY and not s.value(ref).on_cpu)
    return [ref for ref in fitting if math.prod(shape := s.value(ref).layout.shape) and len(shape) <= MAX_RANK]


def _strand_from(s: Subject, ref: Ref, known: Sequence[Ref] = ()) -> Strand:
    case, dtype, draw = s.case, s.value(ref).dtype, Draw(seeded(s.new_name()))
    dtype = dtype if dtype in s.dtypes else s.pick(s.dtypes)
    b = Builder(draw, draw, Setting(case.device, dtype, s.dtypes, case.training, case.autocast, False, False, 1.0))
    start = _end_of(s, b, ref)
    strand = Strand(b, [_end_of(s, b, other) for other in known], start.shape, start.dtype)
    strand.to(start.x)
    return strand


def _stepped(s: Subject, ref: Ref, known: Sequence[Ref] = (), may_end: bool = False) -> Strand:
    """One step from `ref`. Some of the time it is the first of several that calls what the code under test names."""
    for _ in range(STEPS_DRAWN if s.bias.words and s.chance(0.5) else 1):
        strand = _strand_from(s, ref, known)
        if may_end and s.chance(0.25):
            growing.end_rarely(strand)
        else:
            growing.extend(strand, 1)
        if any(name_of(node).strip("_") in s.bias.words for node in strand.b.nodes):
            break
    return strand


def _written(s: Subject, b: Builder) -> tuple[list[Input], list[Node], list[Ref]]:
    """What the builder has, under names that the case can take in."""
    if b.numbers:  # they take later calls, which the recipes make
        raise NothingToEdit
    prefix = s.new_name()

    def name(old: str) -> str:
        return old.removeprefix(_OLD) if old.startswith(_OLD) else prefix + old

    def renamed(arg: Arg) -> Arg:
        return Ref(name(arg.name), arg.index) if isinstance(arg, Ref) else arg

    inputs = [replace(spec, name=name(spec.name), base=spec.base and name(spec.base)) for spec in b.inputs]
    nodes = [replace(node.map(renamed), name=name(node.name)) for node in b.nodes]
    return inputs, nodes, [Ref(name(ref.name), ref.index) for ref in b.returned]


@edit(0, for_kernels=10)
def further_step(s: Subject) -> Case:
    """Any value gets one more reader, which may take other values of the case as its operands."""
    refs = _usable(s)
    ref = s.pick([ref for ref in refs if ref in s.case.outputs] if s.chance(0.4) else refs)
    strand = _stepped(s, ref, refs, may_end=bool(s.exact_dtypes))
    growing.give(strand)
    inputs, nodes, results = _written(s, strand.b)
    kept = [output for output in s.case.outputs if output != ref or s.chance(0.3)]
    return replace(s.case, inputs=(*s.case.inputs, *inputs), nodes=(*s.case.nodes, *nodes), outputs=(*kept, *results))


@edit(0, for_kernels=5)
def earlier_step(s: Subject) -> Case:
    """An input becomes the result of a step that keeps its shape and dtype."""
    ref = s.pick([ref for ref in _usable(s) if any(spec.name == ref.name for spec in s.case.inputs)])
    strand = _stepped(s, ref)
    if (strand.shape, strand.dtype) != (s.value(ref).layout.shape, s.value(ref).dtype):
        raise NothingToEdit
    strand.b.give(strand.x)
    inputs, nodes, (*results, last) = _written(s, strand.b)
    case = edits.substituted(s.case, {ref: last})
    return replace(case, inputs=(*case.inputs, *inputs), nodes=(*nodes, *case.nodes), outputs=(*case.outputs, *results))


def smaller(s: Subject) -> Case:
    """Without some outputs, a run of nodes or a setting. It is made only when it is asked for."""
    case = s.case
    if case.config and s.chance(0.1):
        gone = s.pick(sorted(case.config))
        return replace(case, config={key: value for key, value in case.config.items() if key != gone})
    if len(case.outputs) > 1 and s.chance(0.6):
        return replace(case, outputs=tuple(s.choice.sample(case.outputs, s.choice.randint(1, len(case.outputs) // 2))))
    count = s.choice.randint(1, max(len(case.nodes) // 2, 1))
    first = s.pick((0, len(case.nodes) - count, s.choice.randint(0, len(case.nodes) - count)))
    if (cut := edits.cut(case, s.values, {node.name for node in case.nodes[first : first + count]})) is None:
        raise NothingToEdit
    return cut
