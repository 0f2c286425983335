"""A case's function as someone would type it: expressions nested, siblings in comprehensions, chains in loops."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuzzer.model.case import Arg, Case, Lambda, Node, Ref, map_arg, refs_in
from fuzzer.model.operators import is_statement, may_draw, mutates, name_of
from fuzzer.model.source import INDENT, Compound, Speller, indexed, input_expressions, number_arguments, operand, scoped

SHORTEST_LOOP = 3
LONGEST_PERIOD = 6
NESTING_WIDTH = 70
MOST_LOOP_VARIABLES = 8
_ROLES = {"linear": "xwb", "addmm": "bxw", "baddbmm": "bxw", "layer_norm": "xwb", "matmul": "xw", "mm": "xw"}


@dataclass(frozen=True)
class FunctionText:
    """`arguments` has an expression for each parameter. The function returns one tensor if `single`, else a list."""

    lines: list[str]
    arguments: dict[str, str]
    single: bool
    takes_numbers: bool


def function_text(case: Case, device: str, folded: bool, guarded: bool = False) -> FunctionText:
    """Unless `folded`, the text has the case's own order of calls and of inputs, and so its very data."""
    return _Printer(case, device, folded, guarded).text()


class _Sibling(NamedTuple):
    """An item of a list, and what its siblings may differ in: inputs of its own, pieces of a split, and integers."""

    arg: Arg
    outline: str
    inputs: list[Ref]
    pieces: list[Ref]
    integers: list[int]


class _Printer(Speller):
    """A nested node is spelled where it is used, so that a list sees its items as nodes."""

    def __init__(self, case: Case, device: str, folded: bool, guarded: bool) -> None:
        super().__init__(self._spell_ref, device)
        self._case, self._folded = case, folded
        self._uses = Counter(ref.name for ref in (*case.outputs, *(r for node in case.nodes for r in node.refs())))
        # What a lambda reads must not be computed inside it.
        self._uses.update(ref.name for ref in refs_in([a for n in case.nodes for a in n.args if isinstance(a, Lambda)]))
        self._names = _input_names(case)
        expressions = input_expressions(case.inputs, self._names, device, guarded)
        self._expressions = dict(zip(self._names, expressions, strict=True))
        # Inputs that others refer to, or that differ between calls, keep their own names.
        self._groups_inputs = not case.later_calls and not any(spec.base or spec.dynamic_dims for spec in case.inputs)
        self._nested: dict[str, Node] = {}
        self._parameters: dict[str, str] = {}  # in the order of their first use
        self._statements: list[tuple[tuple[str, ...], str]] = []
        self._variables = (f"y{i}" for i in itertools.count())

    def text(self) -> FunctionText:
        nodes = self._case.nodes
        # Moving a call past an update or a draw, or into another scope, would change the program.
        last_barrier = max((i for i, n in enumerate(nodes) if mutates(n) or may_draw(n) or n.scopes), default=-1)
        position = 0
        while position < len(nodes):
            if self._folded and (taken := self._chain(position)):
                position += taken
                continue
            node = nodes[position]
            movable = self._folded and position > last_barrier and self._uses[node.name] == 1
            if movable and (node is nodes[-1] or self._width(node) <= NESTING_WIDTH):
                self._nested[node.name] = node
            elif self._uses[node.name] and not is_statement(node):
                self._names[node.name] = next(self._variables)
                self._statements.append((node.scopes, f"{self._names[node.name]} = {self.call(node)}"))
            else:
                self._names[node.name] = "None"
                self._statements.append((node.scopes, self.call(node)))
            position += 1
        single = len(self._case.outputs) == 1
        result = self.arg(self._case.outputs[0]) if single else self.items(self._case.outputs)
        body = [*scoped(self._statements, self.device), f"return {result}"]
        regrouped = self._folded and self._groups_inputs
        rest = {self._names[n]: text for n, text in self._expressions.items() if not (regrouped and self._uses[n])}
        arguments = (self._parameters | rest if regrouped else rest) | number_arguments(self._case)
        lines = [f"def f({', '.join(arguments)}):", *(INDENT + line for line in body)]
        return FunctionText(lines, arguments, single, bool(self._case.numbers))

    def _width(self, node: Node) -> int:
        """Of its text, without making any parameter."""
        kept, self._parameters = self._parameters, {}
        width, self._parameters = len(self.call(node)), kept
        return width

    def _spell_ref(self, ref: Ref) -> str:
        if ref.name in self._nested:
            return indexed(self.call(self._nested[ref.name]), ref)
        if ref.name in self._expressions:
            self._parameters.setdefault(self._names[ref.name], self._expressions[ref.name])
        return indexed(self._names[ref.name], ref)

    def items(self, items: Sequence[Arg]) -> str:
        if not self._folded or len(items) < 2:
            return super().items(items)
        if len(items) > SHORTEST_LOOP and isinstance(items[0], int) and len(set(map(repr, items))) == 1:
            return Compound(f"[{items[0]}] * {len(items)}")
        parts: list[tuple[str, bool]] = []  # each is one item, or a whole list of them
        for _, similar in itertools.groupby(map(self._sibling, items), lambda sibling: sibling.outline):
            if counted := self._counted(run := list(similar)):
                parts.append((counted, True))
                continue
            for _, alike in itertools.groupby(run, lambda sibling: sibling.integers):
                zipped = self._zipped(members := list(alike))
                parts += [(zipped, True)] if zipped else [(self.arg(member.arg), False) for member in members]
        if len(parts) == 1:
            return parts[0][0]
        return f"[{', '.join('*' * whole + text for text, whole in parts)}]"

    def _with_holes(self, arg: Arg, fill: Callable[[Ref | int], str | None]) -> str:
        """The text of `arg` and the calls nested in it, with the variables and integers that `fill` has a text for."""
        speller = Speller(lambda ref: indexed(ref.name, ref), self.device)

        def filled(part: Arg) -> Arg:
            if isinstance(part, Ref) and part.name in self._nested:
                return Ref(speller.call(self._nested[part.name].map(filled)), part.index)
            if isinstance(part, Ref):
                return Ref(fill(part) or self._spell_ref(part))
            return Ref(text) if type(part) is int and (text := fill(part)) else part

        return speller.arg(map_arg(arg, filled))

    def _sibling(self, arg: Arg) -> _Sibling:
        inputs, pieces, integers = [], [], []

        def hole(leaf: Ref | int) -> str:
            if isinstance(leaf, int):
                integers.append(leaf)
                return "<integer>"
            if leaf.index is not None:
                pieces.append(leaf)
                return f"<piece of {self._names[leaf.name]}>"
            if self._groups_inputs and leaf.name in self._expressions and self._uses[leaf.name] == 1:
                inputs.append(leaf)
                return "<input>"
            return self._names[leaf.name]

        return _Sibling(arg, self._with_holes(arg, hole), inputs, pieces, integers)

    def _counted(self, run: list[_Sibling]) -> str | None:
        """Calls that differ only in one integer, which counts up, as a comprehension."""
        first, columns = run[0], list(zip(*(sibling.integers for sibling in run), strict=True))
        varying = [position for position, column in enumerate(columns) if len(set(column)) > 1]
        if len(run) < SHORTEST_LOOP or len(varying) != 1 or not isinstance(first.arg, Ref):
            return None
        numbers, positions = columns[varying[0]], itertools.count()
        if first.inputs or any(s.pieces != first.pieces for s in run) or not _counts_up(numbers):
            return None
        body = self._with_holes(first.arg, lambda x: "i" if isinstance(x, int) and next(positions) in varying else None)
        return f"[{body} for i in range({f'{numbers[0]}, ' if numbers[0] else ''}{numbers[-1] + 1})]"

    def _zipped(self, run: list[_Sibling]) -> str | None:
        """Calls that differ only in their own inputs and in which piece they take, as a comprehension."""
        first, columns = run[0], list(zip(*(sibling.inputs for sibling in run), strict=True))
        if len(run) < (2 if len(columns) > 1 else SHORTEST_LOOP) or len(first.pieces) > 1:
            return None
        if not 0 < len(columns) + len(first.pieces) <= MOST_LOOP_VARIABLES:
            return None
        variables: dict[Ref | int, str] = {}
        sources = []
        for piece in first.pieces:
            whole, numbers = self._spell_ref(Ref(piece.name)), tuple(s.pieces[0].index or 0 for s in run)
            span = f"{whole}[{numbers[0] or ''}:{numbers[-1] + 1}]"
            sources.append(span if _counts_up(numbers) else f"[{whole}[i] for i in {numbers}]")
            variables[piece] = "p"
        for column in columns:
            role = self._names[column[0].name][0]
            variables[column[0]] = next(v for n in itertools.count(1) if (v := role * n) not in variables.values())
        body = self._with_holes(first.arg, variables.get)
        for column in columns:
            role = variables[column[0]][0]
            sources.append(next(n for i in itertools.count() if (n := f"{role}s{i or ''}") not in self._parameters))
            self._parameters[sources[-1]] = _list_of([self._expressions[ref.name] for ref in column])
        if first.arg in list(variables):
            return sources[0] if first.pieces and not _counts_up(numbers) else f"list({sources[0]})"
        source = sources[0] if len(sources) == 1 else f"zip({', '.join(sources)})"
        return f"[{body} for {', '.join(variables.values())} in {source}]"

    def _chain(self, start: int) -> int:
        """Print a run of repeats, each fed only by the one before it, as a loop. Gives the nodes that it took."""
        nodes = self._case.nodes
        for period in range(1, LONGEST_PERIOD + 1):
            feed = next((ref for ref in nodes[start].refs()), None)
            if feed is None or start + period * (SHORTEST_LOOP + 1) > len(nodes):
                return 0
            first = self._round(start, period, feed, "y")
            rounds, end = 1, start + period
            while first and end + period <= len(nodes):
                carried = Ref(nodes[end - 1].name)
                inside = sum(ref == carried for node in nodes[end : end + period] for ref in node.refs())
                if inside != self._uses[carried.name] or self._round(end, period, carried, "y") != first:
                    break
                rounds, end = rounds + 1, end + period
            if first and rounds > SHORTEST_LOOP:
                variable = self._names[nodes[end - 1].name] = next(self._variables)
                header = f"{variable} = {self.arg(feed)}\nfor _ in range({rounds}):"
                body = self._round(start, period, feed, variable) or []
                for ref in (ref for node in nodes[start:end] for ref in node.refs() if ref.name in self._expressions):
                    self._parameters.setdefault(self._names[ref.name], self._expressions[ref.name])
                self._statements.append(((), f"\n{INDENT}".join([header, *body])))
                return end - start
        return 0

    def _round(self, start: int, period: int, feed: Ref, variable: str) -> list[str] | None:
        """One repeat's statements, if nothing outside it needs its inner values."""
        nodes = self._case.nodes[start : start + period]
        inner = {node.name: f"t{i}" for i, node in enumerate(nodes[:-1])}
        used = Counter(ref.name for node in nodes for ref in node.refs())
        names = inner | {feed.name: variable}
        if any(node.scopes or is_statement(node) for node in nodes) or any(used[n] != self._uses[n] for n in inner):
            return None
        if any(name not in names and name not in self._names for name in used) or feed.index is not None:
            return None
        speller = Speller(lambda ref: indexed(names.get(ref.name) or self._names[ref.name], ref), self.device)
        return [f"{inner.get(node.name, variable)} = {speller.call(node)}" for node in nodes]


def _counts_up(numbers: Sequence[int]) -> bool:
    return numbers[0] >= 0 and list(numbers) == list(range(numbers[0], numbers[0] + len(numbers)))


def _input_names(case: Case) -> dict[str, str]:
    """x for data, w for weights and b for biases."""
    roles: dict[str, str] = {}
    for node in case.nodes:
        for ref, role in zip(node.refs(), _ROLES.get(name_of(node), ""), strict=False):
            roles.setdefault(ref.name, role)
    counters: dict[str, Iterator[int]] = {role: itertools.count() for role in "xwb"}
    return {s.name: f"{roles.get(s.name, 'x')}{next(counters[roles.get(s.name, 'x')])}" for s in case.inputs}


def _list_of(expressions: list[str]) -> str:
    parts = []
    for text, run in itertools.groupby(expressions):
        count = len(list(run))
        parts.append(f"[{text}]" if count == 1 else f"[{text} for _ in range({count})]")
    return " + ".join(map(operand, parts))
