"""Lines of a pass's code: which one is answerable for an edit or an exception, and how a report shows it."""

import ast
import dis
import functools
import inspect
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from fuzzer.model.events import Source
from oracles.differential import COMPILER_COMPLAINT

EXCERPT_LINES = 4
_TORCH = os.path.dirname(torch.__file__)
# These raise on their callers' behalf: `torch._check` and its kin, and the call of an operator.
_RELAYS = tuple(os.path.join(_TORCH, name) for name in ("__init__.py", "_ops.py"))
_OURS = tuple(f"{Path(__file__).parents[3] / package}{os.sep}" for package in ("fuzzer", "oracles"))


class Line(NamedTuple):
    """`shared` names a method by the first class of its file that it descends from, and is empty for a function."""

    code: CodeType
    number: int
    shared: str = ""

    @property
    def source(self) -> Source:
        file = self.code.co_filename
        file = f"torch{file.removeprefix(_TORCH)}" if file.startswith(_TORCH + os.sep) else file
        return Source(file, self.code.co_qualname.replace("<locals>.", ""), self.number)

    @property
    def excerpt(self) -> str:
        return excerpt_of(self.source)


def excerpt_of(source: Source) -> str:
    lines = linecache.getlines(re.sub("^torch(?=/)", lambda _: _TORCH, source.file))
    numbers = range(max(source.line - EXCERPT_LINES, 1), min(source.line + EXCERPT_LINES, len(lines)) + 1)
    return "\n".join(f"{'>' if n == source.line else ' '} {n:4} {lines[n - 1]}".rstrip() for n in numbers)


def line_in(frame: FrameType, number: int) -> Line:
    code, shared = frame.f_code, ""
    if code.co_argcount and code.co_varnames[0] == "self":
        lineage = [kind for kind in type(frame.f_locals.get("self")).__mro__ if hasattr(kind, code.co_name)]
        own = [kind for kind in lineage if kind.__module__ == frame.f_globals.get("__name__")]
        shared = f"{own[-1].__qualname__}.{code.co_name}" if own else ""
    return Line(code, number, shared)


def unwrapped(function: Any) -> Any:
    """The function behind partials, decorators, and the wrappers with which torch changes a signature."""
    while True:
        inner = inspect.unwrap(getattr(function, "func", None) or getattr(function, "__func__", function))
        if inspect.isfunction(inner) and inner.__code__.co_name == "wrapper":
            held = [value for value in inspect.getclosurevars(inner).nonlocals.values() if callable(value)]
            inner = held[0] if len(held) == 1 else inner
        if inner is function:
            return function
        function = inner


def definition_of(function: Any) -> Line | None:
    """The first line of a function, or of an object's `__call__`."""
    function = unwrapped(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return Line(code, code.co_firstlineno) if code else None


def is_ours(file: str) -> bool:
    return file.startswith(_OURS) and not file.endswith("addmm_activation.py")


@functools.cache
def _holds_passes(file: str) -> bool:
    if file.startswith(_TORCH + os.sep):
        return file.startswith(f"{_TORCH}/_inductor/") and not file.endswith(("pattern_matcher.py", "utils.py"))
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not (standard or is_ours(file) or file.startswith("<"))


def is_hook(frame: FrameType) -> bool:
    """Whether the frames below this one are a pass's."""
    return frame.f_code.co_qualname in ("Recording.run", "Recording.run_host", "Recording.guard")


def is_pass_code(frame: FrameType) -> bool:
    """Lambdas and comprehensions are not, since the function around them is the one to name."""
    return _holds_passes(frame.f_code.co_filename) and not frame.f_code.co_name.startswith("<")


def parameters(frame: FrameType) -> Iterator[Any]:
    """What a function was given, and the members of the tuples among that."""
    names, values = inspect.getargs(frame.f_code), frame.f_locals
    for value in (values.get(name) for name in (*names.args, names.varargs)):  # type: ignore[arg-type]
        yield value
        yield from value if isinstance(value, tuple | list) else ()


def raised_at(error: BaseException, in_pass: bool) -> tuple[Line, str] | None:
    """The innermost line of a pass or, unless `in_pass`, of torch. With it, what went wrong in words that last."""
    steps, step = [], error.__traceback__
    while step:
        frame, file = step.tb_frame, step.tb_frame.f_code.co_filename
        if _holds_passes(file) if in_pass else file.startswith(_TORCH) and file not in _RELAYS:
            steps.append(step)
        elif in_pass and is_hook(frame):
            steps.clear()
        step = step.tb_next
    named = [step for step in steps if not step.tb_frame.f_code.co_name.startswith("<")]
    if not named:
        return None
    step, code = steps[-1], steps[-1].tb_frame.f_code
    # An operator refuses real and fake tensors with different exceptions, so a call that fails is known by its name.
    calls = "CALL" in dis.opname[code.co_code[step.tb_lasti]]
    callee = _callee(code.co_filename, traceback.extract_tb(step, 1)[0]) if calls else None
    words = " ".join(lasting_words(error))
    what = type(error).__name__ + f" ({words})" * bool(words)
    if callee and in_pass:  # what it was given may be a caller's doing
        what = f"a failed call of {callee}" + "".join(
            f" when called by {s.tb_frame.f_code.co_qualname}" for s in named[-2:-1]
        )
    return line_in(named[-1].tb_frame, step.tb_lineno), what


def remember_source(file: str, text: str) -> None:
    """For code that is in no file, so that tracebacks, Dynamo and Triton can read it."""
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)


def lasting_words(error: BaseException) -> list[str]:
    """The first words of its message, without the values in it. A compiler's own message starts further in."""
    if complaint := COMPILER_COMPLAINT.search(str(error)):
        return re.findall(r"\b[A-Za-z_]{3,}\b", re.split("[(<]", complaint[1])[0])[:8]
    text = getattr(error, "error_message", None) or str(error)  # Triton quotes the kernel first
    text = re.sub(r"(?<!\S)(/[^\s/]+){2,}", "", text)  # a generated file lies in a temporary folder
    return re.findall(r"[A-Za-z_]{3,}" if isinstance(error, KeyError) else r"(?<!=)\b[a-z]{3,}\b", text)[:3]


def _callee(file: str, place: traceback.FrameSummary) -> str | None:
    return _calls_in("".join(linecache.getlines(file))).get((place.end_lineno, place.end_colno))


@functools.lru_cache(16)
def _calls_in(text: str) -> dict[tuple[int | None, int | None], str | None]:
    """The name that each call calls, by where the call ends."""
    calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
    return {(c.end_lineno, c.end_col_offset): getattr(c.func, "attr", getattr(c.func, "id", None)) for c in calls}
