"""Works out which rewrites a line of torch belongs to."""

import ast
import functools
import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType

from fuzzer.model.events import Arc, Rewrite
from fuzzer.model.passes import PassCode

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_IDLE = (ast.Raise, ast.Assert, ast.Pass, ast.Import, ast.ImportFrom)
_LOGGING = re.compile(r"(\w*log(ger)?\.\w+|warnings\.warn|print|why)\(|counters\[")


@dataclass(frozen=True)
class CodePlace:
    """Where a line stands. `function` has the first and last line of the function whose body it is in, if any.

    It `is_pass_code` if that function runs as a part of its `owners`. Otherwise the line defines or registers them.
    `surroundings` is the source of that function, and of those in its file that name it.
    """

    owners: frozenset[Rewrite]
    function: tuple[int, int] | None
    is_pass_code: bool
    surroundings: tuple[str, ...] = ()
    method: str = ""  # its name, if the function is or lies in a method
    scope: tuple[str, ...] = ()  # the names of the classes and functions around it, outermost first
    words: frozenset[str] = frozenset()  # the attributes and strings in its statement, and in the conditions above that
    variables: frozenset[str] = frozenset()  # the names there
    form: str = ""  # what its statement does, whatever its variables are called. Empty if it only checks or logs
    feeders: frozenset[int] = frozenset()  # the lines of its function that give those variables their values

    def only_registers(self, jumps: Collection[Arc]) -> bool:
        """Whether it has set its owners up before any case, so that only their firing can show that it was tested."""
        was_called = self.function is not None and any(start == self.function[0] for start, _ in jumps)
        return bool(self.owners) and not self.is_pass_code and not was_called


class SourceFile:
    def __init__(self, file: str, text: str, passes: Mapping[Rewrite, PassCode]) -> None:
        self.tree = ast.parse(text)
        self._surroundings = functools.cache(self._read_surroundings)
        self._set_up_by = functools.cache(self._find_set_up_by)
        self._with_code = set(_lines_of(compile(text, file, "exec", dont_inherit=True)))
        starts = {rewrite: {line for name, line in code if name == file} for rewrite, code in passes.items()}
        self._starts = {rewrite: lines for rewrite, lines in starts.items() if lines}

    def runnable(self, lines: range) -> tuple[int, ...]:
        """Those that have code. One that only continues a statement, with a constant say, stands for its start."""
        own = [line for line in lines if line in self._with_code and not _is_docstring(self.chain(line)[-1:])]
        simple = (chain[-1] for line in lines if (chain := self.chain(line)) and not hasattr(chain[-1], "body"))
        return tuple(own or sorted({statement.lineno for statement in simple if not _is_docstring([statement])}))

    def place_of(self, line: int) -> CodePlace:
        chain = self.chain(line)
        functions = [node for node in chain if isinstance(node, FUNCTIONS)]
        running = self.function_at(line)
        span = (first_line(running), _end(running)) if running else None
        around = self._surroundings(running) if running else ()
        words, form = _said_in(chain, ("attr", "value")), _form_of(chain[-1]) if chain else ""
        for function in reversed(functions):
            if owners := {rewrite for rewrite, starts in self._starts.items() if first_line(function) in starts}:
                is_pass_code = line >= function.body[0].lineno
                return CodePlace(frozenset(owners), span, is_pass_code, around, words=words, form=form)
        if not chain or (isinstance(chain[-1], ast.Import | ast.ImportFrom) and not running):
            return CodePlace(frozenset(), None, False)
        method = functions[0].name if functions and isinstance(chain[0], ast.ClassDef) else ""
        scope = tuple(node.name for node in chain if isinstance(node, (*FUNCTIONS, ast.ClassDef)))
        owners, variables = self._set_up_by(chain[0], running is not None), _said_in(chain, ("id",))
        feeders = _lines_that_set(variables, running) if running else frozenset()
        return CodePlace(frozenset(owners), span, False, around, method, scope, words, variables, form, feeders)

    def function_at(self, line: int) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
        """The innermost one whose body has the line."""
        functions = (node for node in reversed(self.chain(line)) if isinstance(node, FUNCTIONS))
        return next((node for node in functions if line >= node.body[0].lineno), None)

    def _read_surroundings(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> tuple[str, ...]:
        callers = (n for n in self.tree.body if isinstance(n, FUNCTIONS) and function.name in _names_in(n))
        return tuple(map(_text_of, (function, *callers)))

    def _find_set_up_by(self, first: ast.stmt, or_its_users: bool) -> set[Rewrite]:
        """The rewrites that a statement registers or, failing that, which the statements register that use it."""
        statements, seen = [first], {first}
        while statements and self._starts:
            named = {name for statement in statements for name in _names_in(statement)}
            involved = [*statements, *(other for other in self.tree.body if _defined_by(other) & named)]
            for group in (statements, involved):
                lines = {line for node in group for line in range(first_line(node), _end(node) + 1)}
                if owners := {rewrite for rewrite, starts in self._starts.items() if starts & lines}:
                    return owners
            if not or_its_users:
                break
            defined = {name for statement in statements for name in _defined_by(statement)}
            statements = [other for other in self.tree.body if other not in seen and defined & _names_in(other)]
            seen.update(statements)
        return set()

    def chain(self, line: int) -> list[ast.stmt]:
        """The statements around a line, outermost first."""
        chain, around = list[ast.stmt](), list[ast.AST]([self.tree])
        while around:
            children = ast.iter_child_nodes(around.pop())
            for child in (c for c in children if isinstance(c, ast.stmt | ast.ExceptHandler | ast.match_case)):
                if not isinstance(child, ast.stmt):
                    around.append(child)
                elif first_line(child) <= line <= _end(child):
                    chain.append(child)
                    around.append(child)
        return chain


def _lines_of(code: CodeType) -> Iterator[int]:
    yield from (line for _, _, line in code.co_lines() if line)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _lines_of(inner)


def first_line(statement: ast.stmt) -> int:
    """That of its first decorator, as in a function's code object."""
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def _end(statement: ast.stmt) -> int:
    return statement.end_lineno or statement.lineno


def _is_docstring(statements: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) for node in statements)


_text_of = functools.lru_cache(4096)(ast.unparse)


@functools.lru_cache(4096)
def _names_in(statement: ast.stmt) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))


@functools.lru_cache(4096)
def _form_of(statement: ast.stmt) -> str:
    """A statement with a body has none, since those in the body speak for it."""
    if hasattr(statement, "body") or isinstance(statement, _IDLE) or _LOGGING.match(_text_of(statement)):
        return ""
    return re.sub(r"\b(id|arg)='\w+'", "", ast.dump(statement))


def _lines_that_set(variables: Collection[str], function: ast.stmt) -> frozenset[int]:
    setting = (
        node for node in ast.walk(function) if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, *FUNCTIONS))
    )
    return frozenset(node.lineno for node in setting if not _defined_by(node).isdisjoint(variables))


def _said_in(chain: list[ast.stmt], fields: tuple[str, ...]) -> frozenset[str]:
    """Of a statement with a body, only its condition counts."""
    parts = (getattr(statement, "test", ast.Pass()) if hasattr(statement, "body") else statement for statement in chain)
    found = (getattr(node, field, None) for part in parts for node in ast.walk(part) for field in fields)
    return frozenset(word for word in found if isinstance(word, str) and word.isidentifier())


@functools.lru_cache(4096)
def _defined_by(statement: ast.stmt) -> frozenset[str]:
    if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
        return frozenset({statement.name})
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return frozenset(node.id for node in names if isinstance(node.ctx, ast.Store))
