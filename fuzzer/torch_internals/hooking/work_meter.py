"""Counts work and stack depth by function, with a trace function. The counts are the same on any machine.

Work is Python calls. In a custom pass's own file each line counts too, as a loop there may call nothing.
"""

import contextlib
import functools
import sys
import traceback
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from fuzzer.model.events import Source
from fuzzer.model.measurements import PASS_MARK, CallCount, Nesting, Path, Site, site_of

_INDUCTOR = "/torch/_inductor/"
# These only pass a call on, so the function that uses them is the one to name.
_PLUMBING = ("virtualized.py", "ops_handler.py")
_OURS = f"{PurePath(__file__).parents[2]}/"
_FEWEST_FRAMES = 3

Trail = tuple[CodeType, Any] | None  # a stack, innermost first, that shares its tail with others and keeps no frame


class OverBudget(BaseException):
    """Not an Exception, so that no handler in torch or in a pass takes it for its own."""


class _Place:
    """A node of the call tree. Only functions that could be blamed get one, and recursion returns to the ancestor."""

    __slots__ = ("children", "depth", "entries", "limit", "parent", "path", "steps", "trail", "work")

    def __init__(self, path: Path, parent: "_Place | None") -> None:
        self.path, self.parent = path, parent
        self.children: dict[str, _Place] = {}
        # By id, as hashing code is slow: where a call leads, whether that is an entry, and whether lines count.
        self.steps: dict[int, tuple[_Place, bool, bool, CodeType]] = {}
        self.entries = self.work = self.depth = self.limit = 0
        self.trail: Trail = None

    def child(self, name: str) -> "_Place":
        if name not in self.children:
            self.children[name] = _Place((*self.path, name), self)
        return self.children[name]


_Entry = tuple[FrameType, _Place, Trail, int]  # the last is the frame's depth


class Meter:
    def __init__(self, budget: int, custom_files: Collection[str]) -> None:
        self._left, self._custom_files = budget, custom_files
        self._root = _Place((), None)
        self._stack: list[_Entry] = []
        self.sources: dict[str, Source] = {}

    @contextlib.contextmanager
    def stage(self, name: str, caller: FrameType) -> Iterator[None]:
        """Count what `caller` calls in the block. A stage inside another belongs to the outer one."""
        if self._stack:
            yield
            return
        outer = sys.gettrace()
        self._stack.append((caller, self._root.child(name), None, len(list(traceback.walk_stack(caller)))))
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(outer)
            self._stack.clear()

    def enter_pass(self, name: str, caller: FrameType) -> None:
        """Whatever `caller` calls from now until it returns is the work of this pass."""
        for position in reversed(range(len(self._stack))):
            frame, place, trail, depth = self._stack[position]
            if frame is caller:
                self._stack[position] = (frame, place.child(PASS_MARK + name), trail, depth)
                return

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        """Returns are not traced, which halves the cost: frames that have ended are dropped at the next call."""
        stack, caller, code = self._stack, frame.f_back, frame.f_code
        top = stack[-1]
        if top[0] is not caller:
            top = self._unwind(caller)
        place, enters, by_line, _ = top[1].steps.get(id(code)) or self._step(top[1], code)
        trail, depth = (code, top[2]), top[3] + 1
        stack.append((frame, place, trail, depth))
        place.work += 1
        place.entries += enters
        if depth > place.depth:
            place.depth, place.trail, place.limit = depth, trail, sys.getrecursionlimit()
        self._left -= 1
        if not self._left:
            raise OverBudget
        return functools.partial(self._on_line, place) if by_line else None

    def _unwind(self, caller: FrameType | None) -> _Entry:
        """A caller may never have been announced, as when an exception is thrown into a delegating generator."""
        stack = self._stack
        while caller is not None and caller is not stack[0][0]:
            for position in range(len(stack) - 1, 0, -1):
                if stack[position][0] is caller:
                    del stack[position + 1 :]
                    return stack[-1]
            caller = caller.f_back
        del stack[1:]
        return stack[0]

    def _on_line(self, place: _Place, frame: FrameType, event: str, arg: object) -> Any:
        place.work += 1
        self._left -= 1
        if not self._left:
            raise OverBudget
        return frame.f_trace

    def _step(self, origin: _Place, code: CodeType) -> tuple[_Place, bool, bool, CodeType]:
        place, enters = origin, False
        opens_pass = origin.path[-1].startswith(PASS_MARK) and not code.co_filename.startswith(_OURS)
        if opens_pass or _answerable(code, self._custom_files):
            name = function_name(code)
            self.sources.setdefault(name, _source_of(code))
            ancestor: _Place | None = origin
            while ancestor and ancestor.path[-1:] != (name,):
                ancestor = None if ancestor.path and ancestor.path[-1].startswith(PASS_MARK) else ancestor.parent
            place, enters = ancestor or origin.child(name), ancestor is None
        step = origin.steps[id(code)] = (place, enters, code.co_filename in self._custom_files, code)
        return step

    def _places(self) -> list[_Place]:
        """Parents before their children."""
        places = list(self._root.children.values())
        for place in places:
            places += place.children.values()
        return places

    def tallies(self) -> dict[Path, CallCount]:
        tallies: dict[Path, CallCount] = {}
        for place in reversed(self._places()):
            below = sum(tallies[child.path].work for child in place.children.values())
            tallies[place.path] = CallCount(place.entries, place.work + below)
        return tallies

    def nestings(self) -> dict[Site, Nesting]:
        found: dict[Site, Nesting] = {}
        for place in self._places():
            codes, trail = [], place.trail
            while trail:
                code, trail = trail
                codes.append(code)
            stage, pass_name, _ = site_of(place.path)
            for rank, (name, frames) in enumerate(repeated_functions(codes[::-1], self._custom_files)):
                site, nesting = Site(stage, pass_name, name), Nesting(frames, place.depth, place.limit, rank == 0)
                found[site] = max(found.get(site, nesting), nesting)
        return found


def repeated_functions(stack: Sequence[CodeType], custom_files: Collection[str]) -> list[tuple[str, int]]:
    """The functions that recur on `stack`, with their frames. The one that stands for the recursion is first.

    The members of a cycle differ by a frame or two, depending on where the stack was seen, so among those near the
    top the choice goes by file and then by name.
    """
    codes = {id(code): code for code in stack}
    counts = [
        (codes[key], frames)
        for key, frames in Counter(map(id, stack)).items()
        if frames >= _FEWEST_FRAMES and not codes[key].co_filename.startswith(_OURS)
    ]
    most = max((frames for _, frames in counts), default=0)
    counts.sort(key=lambda item: (item[1] * 2 < most - 2, not _answerable(item[0], custom_files), item[0].co_qualname))
    return [(function_name(code), frames) for code, frames in counts]


def function_name(code: CodeType) -> str:
    """Such as `scheduler.Scheduler.fuse_nodes`: without line or folder, so that it holds across releases."""
    return f"{PurePath(code.co_filename).stem}.{code.co_qualname.replace('<locals>.', '')}"


def _source_of(code: CodeType) -> Source:
    _, found, within = code.co_filename.rpartition(_INDUCTOR)
    return Source(found.lstrip("/") + within, code.co_qualname.replace("<locals>.", ""), code.co_firstlineno)


def _answerable(code: CodeType, custom_files: Collection[str]) -> bool:
    file = code.co_filename
    named = not code.co_name.startswith("<")
    return named and (file in custom_files or (_INDUCTOR in file and not file.endswith(_PLUMBING)))
