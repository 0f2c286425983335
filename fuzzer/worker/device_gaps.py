"""Where eager on the CPU is no reference for `fake-cuda`, because CUDA's eager gives something else."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from fuzzer.model import edits
from fuzzer.model.case import Case, Ref
from fuzzer.model.operators import name_of, written_by
from fuzzer.model.outcomes import GAP, Failure
from fuzzer.model.traits import STRIDED, has
from oracles import Kind

DIFFERS = f"{GAP}eager runs on the CPU, which differs from CUDA in "
_WITH_STATISTICS = re.compile(r"(_|native_)\w*(batch|layer|group)_norm")
_WITH_OWN_LAYOUT = re.compile("^pad$|ion_pad|unpool")


def difference(case: Case, failure: Failure) -> str:
    """Empty if none could explain the failure."""
    if failure.kind is Kind.ACCEPTS_INVALID and "ZeroDivisionError" in failure.detail:
        return f"{DIFFERS}dividing an integer by zero"
    if failure.kind is Kind.STRIDE and _outputs_from(case, set(_laid_out_otherwise(case))):
        return f"{DIFFERS}the strides after padding or unpooling"
    if failure.kind in (Kind.SHAPE, Kind.DTYPE) and _outputs_from(case, set(_statistics(case))):
        return f"{DIFFERS}the statistics that a norm returns"
    return ""


def comparable_part(case: Case) -> Case | None:
    """Without the outputs that may differ, so that they hide no fault in the others."""
    differing = _outputs_from(case, {*_laid_out_otherwise(case), *_statistics(case)})
    outputs = tuple(ref for ref in case.outputs if ref not in differing)
    return edits.pruned(replace(case, outputs=outputs)) if differing and outputs else None


def _laid_out_otherwise(case: Case) -> Iterator[Ref]:
    return (Ref(node.name) for node in case.nodes if _WITH_OWN_LAYOUT.search(name_of(node)) and has(case, STRIDED))


def _statistics(case: Case) -> Iterator[Ref]:
    """They follow the result itself."""
    norms = (node for node in case.nodes if _WITH_STATISTICS.match(name_of(node)))
    return (Ref(node.name, index) for node in norms for index in (None, *range(1, 6)))


def _outputs_from(case: Case, sources: set[Ref]) -> set[Ref]:
    derived = set[str]()
    for node in case.nodes:
        if any(ref in sources or ref.name in derived for ref in node.refs()):
            derived |= {node.name, *(ref.name for ref in written_by(node))}
    return {ref for ref in case.outputs if ref in sources or ref.name in derived}
