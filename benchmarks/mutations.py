"""The mechanical edits of mutants.py: regressions of the kinds that people make, and edits that change nothing."""

import ast
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_OTHER_SIGN = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
_OTHER_BOUND = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_BOOKKEEPING = re.compile(r"(log|logger|counters|warnings|print|trace_structured|torch\._logging)\b")
# Calls that compute a tensor, or that put such a call into a graph.
_COMPUTES = re.compile(r"(aten|prims|F|L|torch(?!\.fx|\._))\b|.*\.(call_function|call_method|create_node)$")


@dataclass(frozen=True)
class Mutant:
    """`text` takes the place of the source from `start` to `end`, each a line and a column."""

    file: str
    kind: str
    start: tuple[int, int]
    end: tuple[int, int]
    text: str
    number: int = 0

    @property
    def name(self) -> str:
        return f"{Path(self.file).stem}:{self.start[0]}:{self.start[1]} {self.kind}" + f" {self.number}" * bool(
            self.number
        )

    def applied(self, source: str) -> str:
        lines = source.encode().splitlines(keepends=True)
        first, last = (sum(map(len, lines[: line - 1])) + column for line, column in (self.start, self.end))
        return source.encode()[:first].decode() + self.text + source.encode()[last:].decode()


def regressions(file: str, source: str, function: ast.FunctionDef) -> Iterator[Mutant]:
    for node in _own_nodes(function):
        for number, (kind, old, new) in enumerate(_regressions_of(node)):
            yield Mutant(file, kind, *_span(old), f"({ast.unparse(new)})", number)


def harmless_edits(file: str, source: str, function: ast.FunctionDef) -> Iterator[Mutant]:
    for node in _own_nodes(function):
        if isinstance(node, ast.If):
            yield Mutant(file, "double negation", *_span(node.test), f"not not ({ast.unparse(node.test)})")
        if isinstance(node, ast.Compare) and len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            turned = ast.Compare(node.comparators[0], node.ops, [node.left])
            yield Mutant(file, "turned comparison", *_span(node), f"({ast.unparse(turned)})")
        if isinstance(node, ast.Return) and node.value:
            text = f"outcome_ = {ast.unparse(node.value)}\n{' ' * node.col_offset}return outcome_"
            yield Mutant(file, "named result", *_span(node), text)
    inner = [node for node in ast.walk(function) if isinstance(node, ast.Name | ast.arg | ast.FunctionDef)]
    taken = {node.arg if isinstance(node, ast.arg) else node.name for node in inner if not isinstance(node, ast.Name)}
    local = {node.id for node in inner if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)} - taken
    if local and not any(isinstance(node, ast.Global | ast.Nonlocal | ast.ClassDef) for node in ast.walk(function)):
        renamed = copy.deepcopy(function)
        renamed.decorator_list = []
        for node in ast.walk(renamed):
            if isinstance(node, ast.Name) and node.id in local:
                node.id += "_"
        text = ast.unparse(renamed).replace("\n", "\n" + " " * function.col_offset)
        yield Mutant(file, "renamed variables", *_span(function), text)


def _regressions_of(node: ast.AST) -> Iterator[tuple[str, ast.expr, ast.expr]]:
    match node:
        case ast.If(test=test, body=body) if _gives_up(body[-1]):
            yield "dropped guard", test, ast.Constant(False)
            yield from (("weakened guard", test, rest) for rest in _with_one_less(test, ast.Or))
        case ast.If(body=[*_, ast.Raise()]):
            pass
        case ast.If(test=test) | ast.Return(value=ast.BoolOp() as test):
            yield from (("weakened guard", test, rest) for rest in _with_one_less(test, ast.And))
        case ast.Call(func=function) if _COMPUTES.match(ast.unparse(function)):
            yield from (("lost argument", node, call) for call in _with_an_argument_less(node))
        case ast.BinOp(op=op) if type(op) in _OTHER_SIGN and not _is_sequence(node.left, node.right):
            yield "flipped sign", node, ast.BinOp(node.left, _OTHER_SIGN[type(op)](), node.right)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            yield "flipped sign", node, operand
        case ast.Compare(ops=[op]) if type(op) in _OTHER_BOUND:
            yield "off by one", node, ast.Compare(node.left, [_OTHER_BOUND[type(op)]()], node.comparators)
        case ast.Constant(value=value) if type(value) is int:
            yield "off by one", node, ast.Constant(value - 1 if value == 1 else value + 1)


def _own_nodes(function: ast.FunctionDef) -> Iterator[ast.AST]:
    """Those of its body, but for inner functions, and for what only checks, counts or logs."""
    waiting: list[ast.AST] = list(reversed(function.body))
    while waiting:
        node = waiting.pop()
        idle = isinstance(node, ast.Expr | ast.AugAssign) and _BOOKKEEPING.match(ast.unparse(node))
        if not idle and not isinstance(node, ast.FunctionDef | ast.Assert | ast.Raise | ast.JoinedStr):
            yield node
            waiting += reversed(list(ast.iter_child_nodes(node)))


def _gives_up(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Return):
        return statement.value is None or ast.unparse(statement.value) in ("False", "None")
    return isinstance(statement, ast.Continue)


def _with_one_less(test: ast.expr, joint: type[ast.boolop]) -> Iterator[ast.expr]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = _with_one_less(test.operand, ast.And if joint is ast.Or else ast.Or)
        yield from (ast.UnaryOp(ast.Not(), rest) for rest in inner)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, joint):
        yield from (ast.BoolOp(test.op, [v for v in test.values if v is not gone]) for gone in test.values)


def _with_an_argument_less(call: ast.Call) -> Iterator[ast.Call]:
    """A keyword goes, or the last positional argument, also from the `args` and `kwargs` of a new node."""
    if not isinstance(call.func, ast.Attribute) or call.func.attr not in (
        "call_function",
        "call_method",
        "create_node",
    ):
        yield from (
            ast.Call(call.func, call.args, [k for k in call.keywords if k is not gone]) for gone in call.keywords
        )
        yield from [ast.Call(call.func, call.args[:-1], call.keywords)] * (len(call.args) > 1)
        return
    for place, value in enumerate([*call.args, *(keyword.value for keyword in call.keywords)]):
        for gone in range(len(value.keys)) if isinstance(value, ast.Dict) else [-1] * isinstance(value, ast.Tuple):
            less = copy.deepcopy(call)
            part = [*less.args, *(keyword.value for keyword in less.keywords)][place]
            if isinstance(part, ast.Dict):
                del part.keys[gone], part.values[gone]
                yield less
            elif isinstance(part, ast.Tuple) and len(part.elts) > 1:
                del part.elts[gone]
                yield less


def _is_sequence(*operands: ast.expr) -> bool:
    """Lists, tuples and strings have no sign to flip."""
    return any(isinstance(node, ast.List | ast.Tuple | ast.ListComp | ast.JoinedStr) for node in operands) or any(
        isinstance(node, ast.Constant) and isinstance(node.value, str) for node in operands
    )


def _span(node: ast.expr | ast.stmt) -> tuple[tuple[int, int], tuple[int, int]]:
    return (node.lineno, node.col_offset), (node.end_lineno or node.lineno, node.end_col_offset or 0)
