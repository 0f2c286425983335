"""The code that each of torch's rewrites runs, as far as following its names and objects tells."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from fuzzer.model.events import Rewrite
from fuzzer.model.passes import PassCode
from fuzzer.torch_internals.finding import declarations, registry
from fuzzer.torch_internals.finding.code_lines import Line

_PASSES = "torch._inductor.fx_passes."
_FOLDER = _PASSES.replace(".", "/")


def map_passes(files: Collection[str]) -> dict[Rewrite, PassCode]:
    """Helpers are followed through the passes' own modules, and through `files`."""
    registry.load_patterns()
    found, roots = registry.registry(), defaultdict[Rewrite, list[Any]](list)
    for rewrite, entry, _ in found.entries():
        roots[rewrite] += declarations.functions_of(entry)
    for name, known in found.functions.items():
        roots[Rewrite(name)].append(known.function)
    for name, fusion in registry.fusions().items():
        roots[Rewrite(name)] += [fusion, *found.fusion_drivers]
    # The matcher's own functions name every pass, through the registries that they share.
    modules = {file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in files}
    modules -= {"torch._inductor.pattern_matcher"}
    result = {}
    behind = declarations.code_behind(roots.values(), lambda module: module.startswith(_PASSES) or module in modules)
    for rewrite, codes in zip(roots, behind, strict=True):
        starts = {(source.file, source.line) for source in (Line(code, code.co_firstlineno).source for code in codes)}
        result[rewrite] = frozenset(start for start in starts if start[0] in files or start[0].startswith(_FOLDER))
    return result
