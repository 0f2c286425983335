"""Motifs cut from the generator's cases and repeated in depth or width, to reach shapes that no family lists."""

import random
from collections.abc import Sequence

from msgspec.structs import replace

from fuzzer.model import edits
from fuzzer.model.case import Case, Node, Ref
from fuzzer.model.motif import Motif
from fuzzer.model.operators import is_custom
from fuzzer.model.outcomes import TensorInfo
from fuzzer.model.routes import Route, least_route
from fuzzer.runner.runner import Runner
from fuzzer.scale.families import RANDOM
from fuzzer.sources.generator import Generator, Selection
from fuzzer.sources.recipes import all_recipes

LARGEST_BODY = 4
LARGEST_TENSOR = 1 << 14
DRAWS = 50
DEPTH_SHARE = 0.65
# A sketch stands alone, and cannot be cut anywhere.
_FAMILIES = tuple(sorted({recipe.family for recipe in all_recipes() if not recipe.is_sketch}))


def random_motif(
    runner: Runner, seed: int, number: int, devices: Sequence[str], custom: Sequence[str] = ()
) -> Motif | None:
    """Motif `number` of `seed`. The generator is not told of `custom`, so the same motifs serve with and without."""
    generator = Generator(runner.catalog, Selection(tuple(devices), families=_FAMILIES, generates_code=False))
    choices = random.Random(f"{seed}/{number}/motif")
    for draw in range(DRAWS):
        case = _cut(generator.case(seed, number * DRAWS + draw)[0], choices)
        if case and (values := runner.describe(case)):
            case = replace(case, extra_passes=(*custom, *case.extra_passes))
            motif = repeated(f"{RANDOM}-{seed}-{number}", case, values, choices)
            if runner.describe(motif.grown(3)):
                return motif
    return None


def _cut(case: Case, choices: random.Random) -> Case | None:
    """One node with all that it needs, if that is little and holds nothing that only Dynamo understands."""
    if not case.nodes or least_route(case) is not Route.PRE_GRAD:
        return None
    last = max(choices.randrange(len(case.nodes)) for _ in range(2))
    cut = edits.pruned(replace(case, nodes=case.nodes[: last + 1], outputs=(Ref(case.nodes[last].name),)))
    return cut if len(cut.nodes) <= LARGEST_BODY and can_repeat(cut) else None


def can_repeat(case: Case) -> bool:
    """Whether it computes a result from small tensors of their own, and holds nothing that only Dynamo understands."""
    small = all(0 < spec.layout.extent <= LARGEST_TENSOR and not spec.base for spec in case.inputs)
    is_plain = small and not any(map(is_custom, case.nodes))
    return bool(case.inputs and is_plain and _results(case)) and least_route(case) is Route.PRE_GRAD


def _results(case: Case) -> list[str]:
    computed = {node.name for node in case.nodes}
    return [ref.name for ref in case.outputs if ref.name in computed]


def repeated(name: str, case: Case, values: dict[tuple[str, int | None], TensorInfo], choices: random.Random) -> Motif:
    first = _results(case)[0]
    result = Ref(first, None if (first, None) in values else 0)
    value, nodes, carried = values.get((result.name, result.index)), case.nodes, {}
    if value and choices.random() < DEPTH_SHARE:
        alike = [s for s in case.inputs if (s.layout.shape, s.dtype) == (value.layout.shape, value.dtype)]
        fed = choices.choice(alike or case.inputs)
        if not alike:  # join the result to an input of another shape
            nodes += (Node("total", "torch.sum", (result,)), Node("fed", "operator.mul", (Ref(fed.name), Ref("total"))))
            result = Ref("fed")
        carried, result = {fed.name: result}, Ref(fed.name)
    own = [spec.name for spec in case.inputs if spec.name not in carried and choices.random() < 0.6]
    own = own or [spec.name for spec in case.inputs[-1:] if not carried]  # equal repeats would be merged
    return Motif(name, replace(case, nodes=nodes, outputs=(result,)), 0, len(nodes), carried, tuple(own))
