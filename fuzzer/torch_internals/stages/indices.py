"""Checks a simplification of an index, or a bound on one, by evaluating it over the ranges that were assumed."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from random import Random
from types import FrameType
from typing import Any, NamedTuple

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy.value_ranges import ValueRanges

from fuzzer.model.decisions import Function
from fuzzer.model.events import Aspect, Event, Rewrite

INDEXING = "indexing"
POINTS, OTHER_SIZES, POINTS_FOR_OTHER_SIZES = 200, 4, 12
_SIMPLIFIER = re.compile(r"simplif|combine_|join_dim")
_BOUNDER = "bound_sympy"
_BUILDER = re.compile(r"(ModularIndexing|FloorDiv|CleanDiv|CeilDiv|PythonMod|Mod)\.eval")
# Stands in for the range of a variable where the simplifier was told none.
_UNKNOWN_RANGE = 24


class _Undefined(Exception):
    pass


class _Simplification(NamedTuple):
    """`before` is an expression, or a function's name with its operands. `ranges` has extents or bounds."""

    before: Any
    ranges: dict[Any, Any]

    @classmethod
    def of(cls, function: Function, frame: FrameType) -> "_Simplification | None":
        """For a call that has just begun."""
        builder = _BUILDER.fullmatch(function.name)
        simplifies = function.file.endswith("sizevars.py") and _SIMPLIFIER.search(function.name)
        is_wanted = builder or simplifies or function.name == _BOUNDER
        if frame.f_code.co_qualname != function.name or "<locals>" in function.name or not is_wanted:
            return None
        given = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]]
        terms = [each for each in given if isinstance(each, sympy.Expr)]
        ranges = next((dict(each) for each in given if isinstance(each, Mapping)), {})
        return cls((builder[1], *terms), ranges) if builder else cls(terms[0], ranges) if len(terms) == 1 else None

    def is_changed_to(self, after: Any) -> bool:
        return isinstance(after, sympy.Expr | ValueRanges) and after != self.before


def checker(function: Function, frame: FrameType) -> Callable[[Any, int], Event | None] | None:
    """At the sizes of this compilation. It is given the result and the line that returned it."""
    if (call := _Simplification.of(function, frame)) is None:
        return None

    def check(after: Any, line: int) -> Event | None:
        if not call.is_changed_to(after) or not (text := difference(call.before, after, call.ranges, _sizes())):
            return None
        return Event(Rewrite(INDEXING, function.name), function.at(line), difference=text, aspect=Aspect.VALUES)

    return check


def size_finder(function: Function, frame: FrameType) -> Callable[[Any], dict[int, int] | None] | None:
    """Given the result, it looks for other sizes at which that is wrong. Each is under the size that it replaces."""
    if (call := _Simplification.of(function, frame)) is None:
        return None

    def find(after: Any) -> dict[int, int] | None:
        for other in _other_sizes() if call.is_changed_to(after) else ():
            if difference(call.before, after, call.ranges, other, POINTS_FOR_OTHER_SIZES):
                return {size: other[symbol] for symbol, size in _sizes().items()}
        return None

    return find


def _shapes() -> Any:
    return getattr(getattr(V.graph, "sizevars", None), "shape_env", None)


def _sizes() -> dict[Any, int]:
    given = getattr(_shapes(), "backed_var_to_val", {})
    return {symbol: int(size) for symbol, size in given.items() if symbol.is_integer}


def _other_sizes() -> list[dict[Any, int]]:
    """A few that keep to all that the compiler has assumed so far."""
    if not (sizes := _sizes()):
        return []
    bounds = ((symbol, _shapes().var_to_range[symbol]) for symbol in sizes)
    assumed = [guard.expr for guard in _shapes().guards]
    assumed += [symbol >= bound.lower for symbol, bound in bounds if isinstance(bound.lower, sympy.Integer)]
    return _keeping_to(tuple(sizes.items()), tuple(assumed))


@functools.lru_cache(16)
def _keeping_to(sizes: tuple[tuple[Any, int], ...], assumed: tuple[Any, ...]) -> list[dict[Any, int]]:
    """Equal sizes stay equal, since a later call can change them only together."""
    choice, found = Random(0), list[dict[Any, int]]()
    for _ in range(4 * OTHER_SIZES):
        new = {size: choice.choice((size, 2, 3, size + 1, 2 * size, 3 * size + 2, 37)) for _, size in sizes}
        other = {symbol: new[size] for symbol, size in sizes}
        if other not in found and all(fact.xreplace(other) == sympy.true for fact in assumed):
            found.append(other)
    return found[:OTHER_SIZES]


def difference(
    before: Any,
    after: Any,
    ranges: Mapping[Any, Any],
    sizes: Mapping[Any, int] | None = None,
    most: int = POINTS,
) -> str:
    """A kernel truncates a division, so a base that goes negative gives another value there than it does in Python."""
    terms = before[1:] if isinstance(before, tuple) else (before,)
    is_bound = isinstance(after, ValueRanges)
    symbols = sorted(
        {symbol for term in (*terms, *([] if is_bound else [after])) for symbol in term.free_symbols}, key=str
    )
    if is_bound and not ranges.keys() | (sizes or {}).keys() >= set(symbols):
        return ""
    shown = f"{before[0]}{before[1:]}" if isinstance(before, tuple) else before
    for point in _points(symbols, ranges, sizes or {}, most):
        with contextlib.suppress(_Undefined, ZeroDivisionError):
            old = _value(before, point, is_reference=True)
            if is_bound and not after.lower <= old <= after.upper:
                return f"`{shown}` is taken to lie in [{after.lower}, {after.upper}]: with {_shown(point)}, it is {old}"
            if not is_bound and old != (new := _value(after, point, is_reference=False)):
                return f"`{shown}` became `{after}`: with {_shown(point)}, one is {old} and the other {new}"
    return ""


def _shown(point: Mapping[Any, int]) -> str:
    return ", ".join(f"{symbol} = {value}" for symbol, value in point.items()) or "any variables"


def _points(
    symbols: list[Any], ranges: Mapping[Any, Any], sizes: Mapping[Any, int], most: int
) -> Iterator[dict[Any, int]]:
    """All of a small space, or else its corners and a sample."""
    axes = []
    for symbol in symbols:
        given = ranges.get(symbol, _UNKNOWN_RANGE)
        ends = (
            (given.lower, given.upper + 1) if isinstance(given, ValueRanges) else (int(bool(symbol.is_positive)), given)
        )
        start, stop = (sympy.sympify(sympy.sympify(end).xreplace(sizes)) for end in ends)
        if symbol in sizes and not (isinstance(given, ValueRanges) and sizes[symbol] not in given):
            axes.append(range(sizes[symbol], sizes[symbol] + 1))
        elif symbol.is_integer and start.is_Integer and stop.is_Integer:
            axes.append(range(int(start), int(stop)))
        else:
            return
    choice = Random(0)
    if math.prod(axis.stop - axis.start for axis in axes) <= most:
        points: Any = itertools.product(*axes)
    else:
        points = (
            [choice.choice((axis[0], axis[-1], choice.randrange(axis.start, axis.stop))) for axis in axes]
            for _ in range(most)
        )
    yield from (dict(zip(symbols, point, strict=True)) for point in points)


def _value(term: Any, point: Mapping[Any, int], is_reference: bool) -> int:
    if isinstance(term, tuple):
        kind, *operands = term
    elif term.is_Integer or term.is_Symbol:
        return int(point.get(term, term))
    else:
        kind, operands = type(term).__name__, term.args
    match kind, [_value(operand, point, is_reference) for operand in operands]:
        case (("Add" | "Mul" | "Max" | "Min" | "Identity"), values):
            return int({"Mul": math.prod, "Max": max, "Min": min}.get(kind, sum)(values))  # type: ignore[operator]
        case "Pow", [base, power] if power >= 0:
            return int(base**power)
        case (("FloorDiv" | "CleanDiv"), [base, divisor]):
            return base // divisor
        case "CeilDiv", [base, divisor]:
            return -(-base // divisor)
        case (("PythonMod" | "Mod"), [base, modulus]) if kind == "PythonMod" or base >= 0:
            return base % modulus
        case "ModularIndexing", [base, divisor, modulus] if base >= 0 or not is_reference:
            return abs(base) // divisor % modulus * (1 if base >= 0 else -1)
    raise _Undefined
