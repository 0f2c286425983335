"""Finds the code that uses what a line binds while torch loads: an import, a constant, a table or a signature.

Such a line has run before any case does, so only its users can show what a change to it does.
"""

import ast
import functools
import importlib.util
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from fuzzer.diff.owners import FUNCTIONS, CodePlace, SourceFile
from fuzzer.diff.sides import Side
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import PassCode

Import = ast.Import | ast.ImportFrom
_FILLING = ("add", "append", "discard", "extend", "insert", "pop", "remove", "setdefault", "update")


class Use(NamedTuple):
    """Lines of one function, or one line outside any, that depend on a changed line."""

    file: str
    lines: frozenset[int]
    place: CodePlace


class _Binding(NamedTuple):
    """A global `name`, or a member of the class `owner`."""

    name: str
    owner: str = ""


class Module(SourceFile):
    """A file, with the lines that bind and read each name."""

    def __init__(self, file: str, text: str, passes: Mapping[Rewrite, PassCode]) -> None:
        super().__init__(file, text, passes)
        path = PurePosixPath(file).with_suffix("")
        self.file, self._package = file, ".".join(path.parent.parts)
        self.name = self._package if path.name == "__init__" else ".".join(path.parts)

    def changed_lines(self, lines: range, other: "Module") -> tuple[int, ...]:
        """Those with code, less the imports that bind nothing but what they bind on the `other` side."""
        imports = {chain[-1] for line in lines if (chain := self.chain(line)) and self._is_global_import(chain)}
        inside = {line for node in imports for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}
        own = {alias.lineno for alias in self._new_aliases(other) if alias.lineno in lines}
        own |= {node.lineno for node in imports if node.lineno in lines and self._new_aliases(other, node)}
        return tuple(sorted(own.union(line for line in self.runnable(lines) if line not in inside)))

    def bound_at(self, line: int, other: "Module | None" = None) -> set[_Binding]:
        """An import binds only the names that it does not bind alike on the `other` side."""
        chain = self.chain(line)
        if not chain:
            return set()
        statement, owner = chain[-1], next((n.name for n in chain[-2::-1] if isinstance(n, ast.ClassDef)), "")
        if isinstance(statement, Import):
            aliases = self._new_aliases(other, statement) if other else statement.names
            return {_Binding(_name_of(a), owner) for a in aliases if line in (a.lineno, statement.lineno)}
        return {_Binding(name, owner) for name in _bound_by(statement)}

    def lines_reading(self, binding: _Binding) -> set[int]:
        if not binding.owner:
            return self._global_reads.get(binding.name, set())
        return self._global_reads.get(binding.name, set()) | self._attribute_reads.get(binding.name, set())

    def lines_importing(self, dotted: str) -> set[int]:
        """Those that read a name of another module, such as `torch._inductor.config.freezing`."""
        return self._imported_reads.get(dotted, set())

    def bodies_under(self, line: int) -> Iterator[range]:
        """The lines of the functions that a `def`, a `class` or an `if` outside any function stands over."""
        waiting: list[ast.AST] = [*self.chain(line)[-1:]]
        for node in waiting:
            if isinstance(node, FUNCTIONS):
                yield range(node.body[0].lineno, (node.end_lineno or node.lineno) + 1)
            else:
                waiting += ast.iter_child_nodes(node)

    def _is_global_import(self, chain: list[ast.stmt]) -> bool:
        return isinstance(chain[-1], Import) and not any(isinstance(node, FUNCTIONS) for node in chain)

    def _new_aliases(self, other: "Module", statement: ast.stmt | None = None) -> list[ast.alias]:
        theirs = set(other._imports.values())
        aliases = statement.names if isinstance(statement, Import) else self._imports
        return [alias for alias in aliases if alias in self._imports and self._imports[alias] not in theirs]

    @functools.cached_property
    def _imports(self) -> dict[ast.alias, tuple[str, ...]]:
        """For each name that is imported outside functions: what it is called, what it is, and on what conditions."""
        found: dict[ast.alias, tuple[str, ...]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, Import) and self._is_global_import(chain := self.chain(node.lineno)):
                around = [ast.unparse(getattr(outer, "test", ast.Pass())) for outer in chain[:-1]]
                found |= {a: (_name_of(a), a.name, self._origin(node, a), *around) for a in node.names}
        return found

    def _origin(self, statement: Import, alias: ast.alias) -> str:
        if isinstance(statement, ast.Import):
            return alias.name if alias.asname else _name_of(alias)
        module = "." * statement.level + (statement.module or "")
        try:
            return f"{importlib.util.resolve_name(module, self._package)}.{alias.name}"
        except ImportError:  # it has more dots than there are packages
            return ""

    @functools.cached_property
    def _global_reads(self) -> dict[str, set[int]]:
        reads, waiting = defaultdict(set), [(node, frozenset[str]()) for node in list[ast.AST](self.tree.body)]
        for node, hidden in waiting:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in hidden:
                reads[node.id].add(node.lineno)
            inner = hidden | _locals_of(node) if isinstance(node, FUNCTIONS) else hidden
            body = node.body if isinstance(node, FUNCTIONS) else ()
            waiting += ((child, inner if child in body else hidden) for child in ast.iter_child_nodes(node))
        return reads

    @functools.cached_property
    def _attribute_reads(self) -> dict[str, set[int]]:
        reads = defaultdict(set)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                reads[node.attr].add(node.lineno)
        return reads

    @functools.cached_property
    def _imported_reads(self) -> dict[str, set[int]]:
        nodes, reads = list(ast.walk(self.tree)), defaultdict(set)
        origins = {_name_of(a): self._origin(node, a) for node in nodes if isinstance(node, Import) for a in node.names}
        for node in nodes:
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                first, *rest = _dotted(node)
                if first in origins:
                    reads[".".join([origins[first], *rest])].add(node.lineno)
        return reads


class Sources:
    """The Python files of one side."""

    def __init__(self, side: Side, passes: Mapping[Rewrite, PassCode]) -> None:
        self.side, self._passes = side, passes
        self.module = functools.cache(self._read_module)

    def uses_of(self, module: Module, lines: Iterable[int], other: Module) -> tuple[Use, ...]:
        """What a user binds in turn is followed through its own file. `other` is the file on the other side."""
        changed = [line for line in lines if module.function_at(line) is None]
        bindings = {binding for line in changed for binding in module.bound_at(line, other)}
        uses = _followed(module, changed, bindings)
        for name, owner in bindings:
            dotted = ".".join(filter(None, (module.name, owner, name)))
            for user in map(self.module, self._files_naming(owner or module.name.rpartition(".")[2], name)):
                uses += _followed(user, user.lines_importing(dotted), None)
        return tuple(uses)

    def _read_module(self, file: str) -> Module:
        return Module(file, self.side.text_of(file), self._passes)

    def _files_naming(self, holder: str, name: str) -> list[str]:
        """A quick search of the text, since parsing all of torch takes a minute."""
        named = re.compile(rf"{holder}(\.| import (\([^)]*|.*)\b){name}\b")
        return [file for file, text in self._texts.items() if named.search(text)]

    @functools.cached_property
    def _texts(self) -> dict[str, str]:
        return {file: self.side.text_of(file) for file in sorted(self.side.python_files())}


def _followed(module: Module, lines: Iterable[int], bindings: set[_Binding] | None) -> list[Use]:
    """From `lines` on to the functions that depend on them. With `bindings`, only those of their names count."""
    waiting, uses = list(lines), list[Use]()
    starts, seen, in_functions = set(waiting), set(waiting), defaultdict[ast.stmt, set[int]](set)
    for line in waiting:
        if function := module.function_at(line):
            in_functions[function].add(line)
            continue
        uses += (Use(module.file, frozenset(body), module.place_of(body[0])) for body in module.bodies_under(line))
        uses.append(Use(module.file, frozenset(), module.place_of(line)))
        names = bindings if bindings is not None and line in starts else module.bound_at(line)
        readers = {reader for binding in names for reader in module.lines_reading(binding)} - seen
        seen |= readers
        waiting += sorted(readers)
    return uses + [Use(module.file, frozenset(own), module.place_of(min(own))) for own in in_functions.values()]


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _dotted(node: ast.expr) -> list[str]:
    """The names in `a.b.c`. The first is empty if it starts with anything else."""
    if isinstance(node, ast.Attribute):
        return [*_dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else ""]


def _bound_by(node: ast.AST) -> Iterator[str]:
    """The names that it binds in its own scope, and the tables that it fills."""
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.alias():
            yield _name_of(node)
        case ast.Name(id=name, ctx=ast.Store()) | ast.Subscript(value=ast.Name(id=name), ctx=ast.Store() | ast.Del()):
            yield name
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method))) if method in _FILLING:
            yield name
        case ast.comprehension() | ast.Lambda():
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _bound_by(child)


def _locals_of(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    names, declared = set(), set()
    for node in ast.walk(function):
        match node:
            case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.alias():
                names.add(_name_of(node))
            case ast.Global():
                declared.update(node.names)
    return names - declared
