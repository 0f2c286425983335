"""Watches a compilation for what to try next: branches that are new, and sizes at which an index goes wrong."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from fuzzer.model.decisions import Function, is_below
from fuzzer.model.events import Arc, jump_name
from fuzzer.torch_internals.hooking.branches import hide_from_dynamo
from fuzzer.torch_internals.hooking.recording import Observer, Recording
from fuzzer.torch_internals.stages import indices

_HOME = os.path.dirname(os.path.dirname(torch.__file__)) + os.sep
# Following lines is slow, and a few small functions have most of the calls.
CALLS_FOLLOWED = 24
_ALSO_FOLLOWED = ("torch/_inductor/utils.py", "torch/_functorch/partitioners.py")
_known: dict[int, tuple[CodeType, Function | None]] = {}  # by id, since a code object is slow to hash


def _function_of(code: CodeType) -> Function | None:
    file = code.co_filename.removeprefix(_HOME)
    return Function(file, code.co_qualname) if is_below(file) or file in _ALSO_FOLLOWED else None


def scout(recording: Recording, has_symbols: bool) -> Observer:
    """A program with fixed sizes runs through all of each index, so only one that `has_symbols` has those checked."""
    calls, taken = Counter[int](), defaultdict[str, set[Arc]](set)

    def on_call(frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        if (known := _known.get(key := id(frame.f_code))) is None:
            known = _known[key] = frame.f_code, _function_of(frame.f_code)
        if (function := known[1]) is None:
            return None
        check = indices.size_finder(function, frame) if has_symbols else None
        calls[key] += 1
        if calls[key] > CALLS_FOLLOWED and not check:
            return None
        jumps, last = taken[function.file], frame.f_lineno

        def on_line(frame: FrameType, event: str, result: Any) -> Callable[..., Any]:
            nonlocal last
            jump, last = (last, frame.f_lineno if event == "line" else 0), frame.f_lineno
            if jump not in jumps:
                jumps.add(jump)
                recording.branches.add(jump_name(function.file, jump))
            if check and event == "return" and (sizes := check(result)):
                recording.suspect_sizes.append(sizes)
            return on_line

        return on_line

    return Observer(on_call)


hide_from_dynamo(scout.__code__)
hide_from_dynamo(_function_of.__code__)
