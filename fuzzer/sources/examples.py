"""Cuts the regions that passes rewrite out of users' programs, as seeds for the mutator."""

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from fuzzer.model import edits, resizing
from fuzzer.model.case import Case, Node
from fuzzer.model.operators import name_of
from fuzzer.model.outcomes import Values
from fuzzer.model.routes import Route, least_route
from fuzzer.runner.runner import Runner
from fuzzer.sources.mutator import with_data_like

WHOLE_NODES, WINDOW_NODES, MAX_REGION_NODES = 40, 16, 80
SMALL_ELEMENTS, LARGE_ELEMENTS, SMALL_SIZE = 1 << 15, 1 << 21, 12
MAX_SEEDS = 60


def seeds_of(runner: Runner, cases: Sequence[Case], under_test: Collection[str]) -> list[Case]:
    """Each small case whole, and one region for each different run of operators."""
    seeds: dict[object, Case] = {}
    for case in cases:
        if not (values := runner.describe(case, thorough=True)):
            continue
        if len(case.nodes) <= WHOLE_NODES:
            seeds |= {(_outline(small), i): small for i, small in enumerate(_affordable(runner, case))}
        drawn, everything = replace(with_data_like(case, values), later_calls=()), {node.name for node in case.nodes}
        for names in _regions(runner, case, under_test) if len(case.nodes) > 1 else ():
            region = edits.cut(drawn, values, everything - names)
            region = region and edits.pruned(region)
            fits = region and 0 < len(region.nodes) <= MAX_REGION_NODES and len(seeds) < MAX_SEEDS * len(cases)
            if region and fits and (_outline(region), 0) not in seeds:
                seeds |= {(_outline(region), i): small for i, small in enumerate(_affordable(runner, region))}
    return list(seeds.values())


def spanned(case: Case, names: Collection[str]) -> list[Node]:
    """The named nodes, and those on the way from one to another, which leave no trace if they change nothing."""
    after, before = set(names), set(names)
    for node in case.nodes:
        after |= {node.name} if any(ref.name in after for ref in node.refs()) else set()
    for node in reversed(case.nodes):
        before |= {ref.name for ref in node.refs()} if node.name in before else set()
    between = after & before
    return [node for node in case.nodes if node.name in (between if len(between) <= MAX_REGION_NODES else names)]


def _outline(case: Case) -> object:
    return tuple(map(name_of, case.nodes)), tuple((len(s.layout.shape), s.dtype) for s in case.inputs), case.training


def _regions(runner: Runner, case: Case, under_test: Collection[str]) -> Iterator[set[str]]:
    """What each rewrite took, alone and with its neighbours. Then runs of nodes, since an edit may make a pass fire."""
    outcome = runner.probe(case, max(least_route(case), Route.AOT), regions=True, validates=False, patience=10.0)
    sizes = {node.name for node in case.nodes if name_of(node) in ("size", "shape")}
    for rewrite, names in sorted(outcome.regions, key=lambda region: region[0].name not in under_test):
        if names and (rewrite.name in under_test or len(names) <= WINDOW_NODES):
            inside = spanned(case, names)
            between = {node.name for node in inside}
            users = {node.name for node in case.nodes if any(ref.name in names for ref in node.refs())}
            yield {*names, *between, *sizes}
            yield {*names, *between, *sizes, *users, *(ref.name for node in inside for ref in node.refs())}
    for start in range(0, len(case.nodes), WINDOW_NODES // 2) if len(case.nodes) > WHOLE_NODES else ():
        yield {node.name for node in case.nodes[start : start + WINDOW_NODES]} | sizes


def _affordable(runner: Runner, case: Case) -> Iterator[Case]:
    """With small sizes, and with its own too unless they are huge, since a guard may ask for those."""
    if not (values := runner.describe(case, thorough=True)):
        return
    if _elements(values) > SMALL_ELEMENTS:
        small = resizing.capped(with_data_like(case, values), values, SMALL_SIZE)
        if small != case and 0 < _elements(runner.describe(small, thorough=True)) <= LARGE_ELEMENTS:
            yield small
    if _elements(values) <= LARGE_ELEMENTS:
        yield case


def _elements(values: Values) -> int:
    return sum(max(value.layout.extent, 1) for value in values.values())
