"""Finds the functions by which the bank knows a change: the changed ones or, failing that, their nearest callers."""

import ast
from collections.abc import Collection, Container

from fuzzer.diff.brief import Brief
from fuzzer.sources import bank

MOST_CALLS = 3


def leading_functions(brief: Brief) -> tuple[str, ...]:
    known, found = bank.shipped().uses, {mark for text in brief.texts for mark in text.marks}
    sites = {(file, place.scope) for block in brief.blocks for file, place in block.sites if place.scope}
    for file in {file for file, _ in sites}:
        texts = (side.text_of(file) for side in (brief.subject.base, brief.subject.head))
        functions = [each for text in texts for each in bank.functions_of(ast.parse(text))]
        for scope in {scope[:2] for own, scope in sites if own == file}:
            found |= nearest_known({scope[0], ".".join(scope)}, functions, known)
    return tuple(sorted(name for name in found if name in known))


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
