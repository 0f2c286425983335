"""The blocks of lines that a change consists of: what to aim at, what to trace, and which of them ran."""

import difflib
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fuzzer.diff.owners import CodePlace
from fuzzer.diff.sides import TorchChange
from fuzzer.diff.users import Module, Sources, Use
from fuzzer.model.arcs import Branches
from fuzzer.model.decisions import generates_code, is_below
from fuzzer.model.events import Arc, Rewrite, jumps_in
from fuzzer.model.passes import PassCode
from fuzzer.model.requests import MapPasses, Span, Tracing
from fuzzer.model.review import BlockResult, Lines
from fuzzer.runner.runner import Runner

# Inductor's files that only lowering and code generation run.
_AFTER_PASSES = re.compile(r"torch/_inductor/(?!fx_|pattern_matcher|decomposition|config|freezing|constant_folding)")
LINES_OF_APPROACH = 4
_branches = functools.lru_cache(64)(Branches)


@dataclass(frozen=True)
class Half:
    """The lines with code that a block adds, or those that it removes. `uses` depend on those outside functions.

    One without such lines may lie `within` a function, which the other half's lines then change.
    """

    path: Path
    places: dict[int, CodePlace]
    uses: tuple[Use, ...] = ()
    within: tuple[int, int] | None = None

    @functools.cached_property
    def approach(self) -> set[int]:
        """Its lines, the few above each, and those that set the variables which they read."""
        above = {line - step for line in self.places for step in range(LINES_OF_APPROACH + 1)}
        return above.union(*(place.feeders for place in self.places.values()))

    def sites(self, file: str) -> list[tuple[str, CodePlace]]:
        """All that the change may affect, each with its file."""
        return [*((file, place) for place in self.places.values()), *((use.file, use.place) for use in self.uses)]

    def was_used(self, file: str, features: Collection[str], fired: Collection[Rewrite]) -> bool:
        """Whether a case ran a line that depends on it, or fired a rewrite that is registered with it."""
        sites = self.sites(file)
        jumps = {name: jumps_in(name, features) for name in {name for name, _ in sites}}
        registered = {owner for name, place in sites if place.only_registers(jumps[name]) for owner in place.owners}
        if any(rewrite in registered or Rewrite(rewrite.name) in registered for rewrite in fired):
            return True
        return any(end in use.lines for use in self.uses for _, end in jumps[use.file])

    def result(self, jumps: set[Arc]) -> Lines:
        ran, lines = {line for jump in jumps for line in jump}, [n for n, at in self.places.items() if at.function]
        lines = [n for n in lines if n in ran or not self.places[n].only_registers(jumps)]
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
    def sites(self) -> list[tuple[str, CodePlace]]:
        return [*self.added.sites(self.file), *self.removed.sites(self.file)]

    @property
    def places(self) -> list[CodePlace]:
        return [place for _, place in self.sites]

    @property
    def owners(self) -> frozenset[Rewrite]:
        return frozenset(owner for place in self.places for owner in place.owners)

    @property
    def needs_compiling(self) -> bool:
        files = {file for file, place in self.sites if not place.owners and (place.function or not self.owners)}
        return generates_code(self.file) or any(map(_AFTER_PASSES.match, files))

    def result(self, head: Collection[str], base: Collection[str], fired: Collection[Rewrite]) -> BlockResult:
        """`head` and `base` are the jumps that each side took."""
        added, removed = self.added.result(jumps_in(self.file, head)), self.removed.result(jumps_in(self.file, base))
        if added == removed == Lines():
            reached = self.added.was_used(self.file, head, fired) or self.removed.was_used(self.file, base, fired)
        else:
            reached = bool(added.executed or removed.executed)
        names = tuple(sorted({owner.name for owner in self.owners}))
        return BlockResult(self.file, self.line, names, reached, added, removed)


def blocks_of(subject: TorchChange, base: Runner, head: Runner) -> list[Block]:
    """Those that hold code. Comments and docstrings change nothing."""
    files = subject.python_files
    if not files:
        return []
    # Through the tables of decompositions and lowerings, a pattern would seem to run them all.
    followed = tuple(file for file in files if "/kernel/" in file or not (is_below(file) or "/runtime/" in file))
    with ThreadPoolExecutor() as threads:
        passes: Iterator[dict[Rewrite, PassCode]] = threads.map(
            lambda side: side.executor.run(MapPasses(followed)) if followed else {}, (base, head)
        )
    return blocks_between(subject, *passes)


def blocks_between(subject: TorchChange, *passes: Mapping[Rewrite, PassCode]) -> list[Block]:
    """`passes` are those of the base, and those of the head."""
    before, after = map(Sources, (subject.base, subject.head), passes)
    blocks = []
    for file in subject.python_files:
        old, new = subject.base.text_of(file), subject.head.text_of(file)
        was, now = before.module(file), after.module(file)
        for removed, added in changed_ranges(old, new):
            halves = _half(after, now, added, was), _half(before, was, removed, now)
            block = Block(file, max(min(added.start, new.count("\n")), 1), *halves)
            if block.places:
                blocks.append(block)
    return blocks


def with_idle_ones_unreached(blocks: Sequence[Block], results: Sequence[BlockResult]) -> list[BlockResult]:
    """For a change that altered no case. If it has an effect at all, that lies in the statements that never ran.

    One that both sides have has only been moved, or had its variables renamed.
    """
    sides = [(block.added, block.removed) for block in blocks]
    forms = [{place.form for halves in sides for place in halves[side].places.values()} for side in (0, 1)]

    def never_ran(half: Half, lines: Lines) -> set[str]:
        return {half.places[n].form for n in lines.missed} - {"", *(half.places[n].form for n in lines.executed)}

    return [
        replace(result, reached=False)
        if never_ran(added, result.added) - forms[1] or never_ran(removed, result.removed) - forms[0]
        else result
        for (added, removed), result in zip(sides, results, strict=True)
    ]


def tracing_of(halves: Iterable[tuple[str, Half]]) -> Tracing:
    halves = list(halves)
    places = [site for file, half in halves for site in half.sites(file)]
    spans = {Span(file, *place.function) for file, place in places if place.function}
    spans |= {Span(file, *half.within) for file, half in halves if half.within and is_below(file)}
    lines = ((file, line, place) for file, half in halves for line, place in half.places.items() if is_below(file))
    watched = tuple((file, line, place.variables) for file, line, place in lines if place.function)
    everywhere = any(place.function and not place.is_pass_code for _, place in places)
    return Tracing(tuple(sorted(spans)), everywhere, watched)


def changed_ranges(old: str, new: str) -> Iterator[tuple[range, range]]:
    """The numbers of the lines that each change removes, and of those that it adds."""
    for kind, *ends in difflib.SequenceMatcher(None, old.split("\n"), new.split("\n"), autojunk=False).get_opcodes():
        if kind != "equal":
            yield range(ends[0] + 1, ends[1] + 1), range(ends[2] + 1, ends[3] + 1)


def _half(sources: Sources, module: Module, lines: range, other: Module) -> Half:
    places = {line: module.place_of(line) for line in module.changed_lines(lines, other)}
    around = {module.place_of(line).function for line in (lines.start - 1, lines.stop)}
    within = around.pop() if len(around) == 1 and not places else None
    return Half(sources.side.home / module.file, places, sources.uses_of(module, places, other), within)
