"""The blocks of lines that a change consists of: what to aim at, what to trace, and which of them ran."""

import difflib
import functools
import re
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fuzzer.diff.owners import Place, SourceFile
from fuzzer.diff.sides import Side, Subject
from fuzzer.model.arcs import Branches
from fuzzer.model.events import Arc, Rewrite, jumps_in
from fuzzer.model.requests import MapPasses, Span, Tracing
from fuzzer.model.review import BlockResult, Lines
from fuzzer.runner.runner import Runner

# Inductor's files that only lowering and code generation run.
_AFTER_PASSES = re.compile(r"torch/_inductor/(?!fx_|pattern_matcher|decomposition|config|freezing|constant_folding)")
_branches = functools.lru_cache(64)(Branches)


@dataclass(frozen=True)
class Half:
    """The lines with code that a block adds, or those that it removes."""

    path: Path
    places: dict[int, Place]

    def result(self, jumps: set[Arc]) -> Lines:
        ran, lines = {line for jump in jumps for line in jump}, [n for n, at in self.places.items() if at.function]
        # The functions that register patterns have run before any case does.
        lines = [n for n in lines if n in ran or self.places[n].is_pass_code or not self.places[n].owners]
        if not lines:
            return Lines()
        branches, taken = _branches(self.path).from_lines(lines), _branches(self.path).taken_by(jumps)
        executed, missed = ([line for line in lines if (line in ran) is wanted] for wanted in (True, False))
        return Lines(tuple(executed), tuple(missed), tuple(sorted(branches & taken)), tuple(sorted(branches - taken)))


@dataclass(frozen=True)
class Block:
    """`line` is where it starts after the change."""

    file: str
    line: int
    added: Half
    removed: Half

    @property
    def places(self) -> list[Place]:
        return [*self.added.places.values(), *self.removed.places.values()]

    @property
    def owners(self) -> frozenset[Rewrite]:
        return frozenset(owner for place in self.places for owner in place.owners)

    @property
    def needs_compiling(self) -> bool:
        return not self.owners and bool(_AFTER_PASSES.match(self.file))

    def result(self, head: Collection[str], base: Collection[str], fired: Collection[Rewrite]) -> BlockResult:
        """`head` and `base` are the jumps that each side took."""
        added, removed = self.added.result(jumps_in(self.file, head)), self.removed.result(jumps_in(self.file, base))
        if added == removed == Lines():
            reached = not self.owners or any(r in self.owners or Rewrite(r.name) in self.owners for r in fired)
        else:
            reached = bool(added.executed or removed.executed)
        names = tuple(sorted({owner.name for owner in self.owners}))
        return BlockResult(self.file, self.line, names, reached, added, removed)


def blocks_of(subject: Subject, base: Runner, head: Runner) -> list[Block]:
    """Those that hold code. Comments and docstrings change nothing."""
    files = tuple(file for file in subject.files or () if file.endswith(".py"))
    if not files:
        return []
    with ThreadPoolExecutor() as threads:
        before, after = threads.map(lambda side: side.executor.run(MapPasses(files)), (base, head))
    blocks = []
    for file in files:
        old, new = subject.base.text_of(file), subject.head.text_of(file)
        was, now = SourceFile(file, old, before), SourceFile(file, new, after)
        for removed, added in _changed(old, new):
            halves = _half(subject.head, file, now, added), _half(subject.base, file, was, removed)
            block = Block(file, max(min(added.start, new.count("\n")), 1), *halves)
            blocks += [block] * bool(block.places)
    return blocks


def tracing_of(halves: Iterable[tuple[str, Half]]) -> Tracing:
    places = [(file, place) for file, half in halves for place in half.places.values()]
    spans = {Span(file, *place.function) for file, place in places if place.function}
    return Tracing(tuple(sorted(spans)), any(place.function and not place.is_pass_code for _, place in places))


def _changed(old: str, new: str) -> Iterator[tuple[range, range]]:
    for kind, *ends in difflib.SequenceMatcher(None, old.split("\n"), new.split("\n"), autojunk=False).get_opcodes():
        if kind != "equal":
            yield range(ends[0] + 1, ends[1] + 1), range(ends[2] + 1, ends[3] + 1)


def _half(side: Side, file: str, source: SourceFile, lines: range) -> Half:
    return Half(side.home / file, {line: source.place_of(line) for line in source.runnable(lines)})
