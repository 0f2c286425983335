"""Follows the compiler line by line below the graph passes: what ran, under which decision, and what code it wrote."""

import functools
import inspect
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
from torch._dynamo.eval_frame import skip_code
from torch._inductor import config
from torch._inductor.utils import IndentedBuffer
from torch.utils._config_module import ConfigModule

from fuzzer.model.decisions import Emitted, Footprint, Function
from fuzzer.model.events import Rewrite
from fuzzer.torch_internals.finding.code_lines import definition_of
from fuzzer.torch_internals.hooking.recording import Observer
from fuzzer.torch_internals.stages import indices
from oracles.differential import root_cause

_HOME = os.path.dirname(os.path.dirname(torch.__file__)) + os.sep
_FOLLOWED = re.compile(
    r"torch/(_decomp/|_refs/|_prims/|_prims_common/__init__|utils/_sympy/|_functorch/partitioners|_inductor/"
    r"(?!fx_passes|runtime|pattern_matcher|compile_fx|compiler_bis|.*cache|cpp_builder|cpu_vec|async_|debug|metrics|virt))"
)
_READ_SETTING, _WRITE_LINE = ConfigModule.__getattr__.__code__, IndentedBuffer.writeline.__code__
_HELPER = re.compile(r"\btriton_helpers\.(\w+)\(")
# What a compiler of kernels raises has the kernel in its message, and no frame of the code that wrote it.
_COMPILERS = ("CppCompileError", "CompilationError", "SubprocException")


def _function_of(code: CodeType) -> Function | None:
    """None for the body of a module or a class. Code that Dynamo has made cannot always be hashed."""
    return _function_named(code.co_filename, code.co_qualname) if code.co_flags & inspect.CO_OPTIMIZED else None


@functools.cache
def _function_named(path: str, name: str) -> Function | None:
    if not _FOLLOWED.match(file := path.removeprefix(_HOME)):
        return None
    outer, _, inner = name.partition(".<locals>.")
    return Function(file, outer if inner or not outer.startswith("<") else "<module>")


class Follower(Observer):
    """sympy's cache is emptied, since it would hide lines that have run before."""

    def __init__(self) -> None:
        super().__init__(self._on_call)
        self.footprint = Footprint()
        self._decorators: set[Function] = set()  # they ran as torch was loaded, and only their wrappers run now
        self._open: list[tuple[CodeType | None, set[Function]]] = []
        sympy.core.cache.clear_cache()

    def decide(self, decision: Rewrite, owner: Any, action: Callable[[], Any], counts: Callable[[Any], bool]) -> Any:
        seen, is_made, line = self.footprint, True, definition_of(owner)
        self._open.append((line.code if line else None, set()))
        try:
            with self.following():
                result = action()
            is_made = counts(result)
            return result
        finally:
            _, inside = self._open.pop()
            if is_made and line:
                seen.owners.setdefault(decision, line.source)
                seen.within.setdefault(decision, set()).update(inside)
                seen.depths[decision] = max(seen.depths.get(decision, 0), len(self._open))

    def note_error(self, error: BaseException) -> None:
        cause = root_cause(error)
        if said := [str(each) for each in _chain(error) if type(each).__name__ in _COMPILERS]:
            self.footprint.complaint = "\n".join(reversed(said))
            return
        frames = ((_function_of(frame.f_code), line) for frame, line in traceback.walk_tb(cause.__traceback__))
        self.footprint.raised = [function.at(line) for function, line in frames if function]

    def note_code(self, code: list[str]) -> None:
        self.footprint.code = code
        for name in (name for text in code for name in _HELPER.findall(text)):
            self._note_helper(name)

    def _note_helper(self, name: str) -> None:
        """With the helpers that it calls, after it."""
        helper: Any = getattr(sys.modules.get("torch._inductor.runtime.triton_helpers"), name, None)
        if name not in self.footprint.helpers and hasattr(helper, "fn") and (line := definition_of(helper.fn)):
            self.footprint.helpers[name] = line.source
            for called in line.code.co_names:
                self._note_helper(called)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        code = frame.f_code
        if code is _READ_SETTING and frame.f_locals["self"] is config:
            self._note_flag(frame.f_locals["name"], frame)
        elif code is _WRITE_LINE:
            line = frame.f_locals["line"]
            self._note_text(getattr(line, "line", line), _caller(frame))
        if (function := _function_of(code)) is None or function in self._decorators:
            return None
        if (
            code.co_flags & inspect.CO_VARKEYWORDS
            and "<locals>" in code.co_qualname
            and function not in self.footprint.lines
        ):
            self._decorators.add(function)
            return None
        if self._open and function not in self._open[-1][1] and _is_called_by(self._open[-1][0], frame):
            self._open[-1][1].add(function)
        lines, writes_code = self.footprint.lines.setdefault(function, set()), "/codegen/" in function.file
        check = None if self.footprint.wrong_index else indices.checker(function, frame)

        def on_line(frame: FrameType, event: str, result: Any) -> Callable[..., Any]:
            if event == "line":
                lines.add(frame.f_lineno)
            elif event == "return" and check:
                self.footprint.wrong_index = self.footprint.wrong_index or check(result, frame.f_lineno)
            elif event == "return" and (writes_code or "_print_" in function.name):
                self._note_text(result.getvalue() if isinstance(result, IndentedBuffer) else result, frame)
            return on_line

        return on_line

    def _note_flag(self, name: str, frame: FrameType) -> None:
        if _caller(frame) and name in config._config and getattr(config, name, None) is True:
            self.footprint.flags[name] = None

    def _note_text(self, text: Any, frame: FrameType | None) -> None:
        if isinstance(text, str) and text.strip() and frame and (function := _function_of(frame.f_code)):
            self.footprint.emitted.append(Emitted(text.strip(), function))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Outermost first."""
    while error:
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__


def _is_called_by(owner: CodeType | None, frame: FrameType) -> bool:
    """Directly or through helpers, but not through the dispatch of an operator."""
    callers = (each.f_code for each, _ in traceback.walk_stack(frame))
    inside = itertools.takewhile(lambda code: code.co_name != "__torch_dispatch__", callers)
    return any(code is owner for code in inside)


def _caller(frame: FrameType) -> FrameType | None:
    """The nearest frame that is followed, past the plumbing of settings and of text."""
    caller = frame.f_back
    while caller and (not (found := _function_of(caller.f_code)) or found.name.startswith(("IndentedBuffer", "CSE."))):
        caller = caller.f_back
    return caller


# Dynamo would compile a tracer, as it does any function that starts to run inside a compiled one.
for _code in (Follower._on_call.__code__, _function_of.__code__, _function_named.__wrapped__.__code__):
    skip_code(_code)
