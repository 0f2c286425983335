"""Digests of the source that a fault depends on. A record of the fault holds only while its digest does."""

import ast
import functools
import hashlib
import linecache
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from fuzzer.model.requests import DigestSite

_HOME = Path(torch.__file__).parents[1]
_PASSES = "torch/_inductor/fx_passes"
_COMPILER = ("_inductor", "_decomp", "_refs", "_prims", "_prims_common", "_functorch", "_subclasses")
_REGISTERS_A_PASS = re.compile(r"register\w*_(pattern|fusion)\b")


def digest_of(request: DigestSite) -> str:
    if request.source is None:
        return _of_compiler(request.with_passes)
    file = request.source.file
    lines = linecache.getlines(str(_HOME / file))  # a custom pass's path is absolute, and its text is cached there
    return _of_pass("".join(lines), request.pass_name, request.source.function.partition(".")[0]) if lines else ""


@functools.lru_cache(256)
def _of_pass(text: str, name: str, function: str) -> str:
    """Its whole file, since guards and helpers may stand anywhere, but for the handlers of other passes."""
    lines = text.split("\n")
    for handler, registration, span in _handlers(text):
        if handler not in (name, function) and not re.search(rf"\b{re.escape(name)}\b", registration):
            lines[span] = [""] * len(lines[span])
    return _digest(line.rstrip() for line in lines if line.strip() and not line.lstrip().startswith("#"))


@functools.lru_cache(32)
def _handlers(text: str) -> list[tuple[str, str, slice]]:
    """The name, the decorators and the lines of each function or class that is registered as a pattern or a fusion."""
    found = []
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            decorators = " ".join(map(ast.unparse, node.decorator_list))
            if _REGISTERS_A_PASS.match(decorators):
                found.append((node.name, decorators, slice(node.decorator_list[0].lineno - 1, node.end_lineno)))
    return found


@functools.cache
def _of_compiler(with_passes: bool) -> str:
    files = [_HOME / "torch/_meta_registrations.py"]
    files += sorted(file for folder in _COMPILER for file in (_HOME / "torch" / folder).glob("*.py"))
    for folder in ("_inductor/codegen", "_inductor/kernel", "_functorch/_aot_autograd"):
        files += sorted((_HOME / "torch" / folder).glob("*.py"))
    if with_passes:
        files += sorted((_HOME / _PASSES).glob("*.py"))
    return _digest(file.read_text(encoding="utf-8") for file in files)


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:12]
