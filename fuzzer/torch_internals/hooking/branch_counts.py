"""Turns the jumps that a run took into branch coverage for each pass."""

import ast
from collections.abc import Collection, Iterable
from pathlib import Path

from torch._inductor.fx_passes import group_batch_fusion, split_cat

from fuzzer.model.arcs import Branches
from fuzzer.model.events import Arc, jumps_in
from fuzzer.model.passes import CustomPass
from fuzzer.torch_internals.hooking.branches import pass_files


def count_branches(jumps: Collection[str], custom: Iterable[CustomPass]) -> dict[str, tuple[int, int]]:
    """Branches taken and branches in all. A pass has those of its own code and of what that names in the same file."""
    paths = {name: path for path, name in pass_files().items()} | {
        p.name: p.path for p in custom if Path(p.path).exists()
    }
    sources = {name: _Source(path, jumps_in(name, jumps)) for name, path in paths.items()}
    roots = {p.name: (p.name, [p.attribute]) for p in custom}
    for name, fusion in (group_batch_fusion.PRE_GRAD_FUSIONS | group_batch_fusion.POST_GRAD_FUSIONS).items():
        roots[name] = ("group_batch_fusion", [fusion.__name__])
    for name, matcher in (split_cat.PRE_GRAD_PATTERNS | split_cat.POST_GRAD_PATTERNS).items():
        handlers = [e.handler for entries in matcher.patterns.values() for e in entries if hasattr(e, "handler")]
        if handlers:
            roots[name] = (handlers[0].__module__.rpartition(".")[2], [handler.__name__ for handler in handlers])
    return {name: sources[file].count(entries) for name, (file, entries) in roots.items() if file in sources}


class _Source:
    def __init__(self, path: str, jumps: set[Arc]) -> None:
        self._branches = Branches(Path(path))
        self._taken = self._branches.taken_by(jumps)
        tree = ast.parse(Path(path).read_text(encoding="utf-8-sig"))
        self._definitions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}

    def count(self, entries: list[str]) -> tuple[int, int]:
        lines: set[int] = set()
        seen, waiting = set(), list(entries)
        while waiting:
            if (name := waiting.pop()) in self._definitions and name not in seen:
                seen.add(name)
                node = self._definitions[name]
                lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
                parts = [*node.body, *getattr(node, "bases", ())]
                waiting += [used.id for part in parts for used in ast.walk(part) if isinstance(used, ast.Name)]
        own = self._branches.from_lines(lines)
        return len(own & self._taken), len(own)
