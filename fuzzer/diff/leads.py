"""Finds the functions by which the bank knows a change: the changed ones or, failing that, their nearest callers."""

import ast
from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence

from fuzzer.diff.brief import Brief
from fuzzer.diff.hints import phrases_of
from fuzzer.sources import bank

MOST_CALLS, MOST_NAMESAKES, MOST_FEATURES = 3, 30, 3


def leading_functions(brief: Brief) -> tuple[str, ...]:
    known, found = bank.shipped().uses, {mark for text in brief.texts for mark in text.marks}
    sites = {(file, place.scope) for block in brief.blocks for file, place in block.sites if place.scope}
    for file in {file for file, _ in sites}:
        texts = (side.text_of(file) for side in (brief.subject.base, brief.subject.head))
        functions = [each for text in texts for each in bank.functions_of(ast.parse(text))]
        for scope in {scope[:2] for own, scope in sites if own == file}:
            found |= nearest_known({scope[0], ".".join(scope)}, functions, known)
    found |= named_like(phrases_of(brief.blocks), known)
    return tuple(sorted(name for name in found if name in known))


def named_like(phrases: Collection[str], uses: Mapping[str, Sequence[int]]) -> set[str]:
    """A condition may ask for a feature, such as a split scan. Each of the rarest gives one function.

    That is the one whose case most of its namesakes have too, since any case runs those that only ask for the feature.
    """
    plain, found = {name: name.replace("_", "").lower() for name in uses}, set()
    groups = sorted(([name for name in uses if phrase in plain[name]] for phrase in sorted(phrases)), key=len)
    for names in [names for names in groups if 1 < len(names) <= MOST_NAMESAKES][:MOST_FEATURES]:
        counts = Counter(place for name in names for place in uses[name])
        found.add(max((counts[uses[name][0]], name) for name in names)[1])
    return found


def nearest_known(names: set[str], functions: Collection[tuple[str, ast.AST]], known: Container[str]) -> set[str]:
    """`functions` are those of the file, any of which may be a caller."""
    for _ in range(MOST_CALLS + 1):
        if found := {name for name in names if name in known}:
            return found
        called = {name.rpartition(".")[2] for name in names}
        names = {name for name, node in functions if any(_name_of(part) in called for part in ast.walk(node))}
    return set()


def _name_of(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None
