"""Applies a unified diff, in memory, to the files of an installed torch."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from unidiff import Hunk, PatchedFile, PatchSet, UnidiffParseError

from fuzzer.diff.patch_paths import PACKAGE, Parts, Repository, parts_of
from fuzzer.model.errors import InputError

_NO_FILE = "/dev/null"
_SYMLINK = re.compile(r"^(new|old|index \S+).* 120000$", re.MULTILINE)
_MOVED = re.compile(r"^(rename|copy) from ", re.MULTILINE)
# What goes into torch's binaries, or generates code for them.
_BUILT = re.compile(
    r"(?!(test|docs|benchmarks|android|binaries)/).*\.(c|cc|cpp|cxx|cu|cuh|h|hpp|hip|m|mm|metal)"
    r"|(aten|c10|caffe2|third_party|torchgen|tools/autograd|torch/csrc)/.*(?<!\.md)"
)
# Inside the package's folder in the repository, but of no effect in an installation.
_INERT = (".md", ".rst", ".pyi", ".pyi.in")


@dataclass
class Patched:
    """`files` has the new text of each changed file, by its path from `torch/` on, and None for a deleted one.

    Those in `built` go into torch's binaries, so they were not applied. Those `passed_over` have no effect on torch.
    """

    files: dict[str, str | None] = field(default_factory=dict)
    built: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)


def applied(patch: str, home: Path) -> Patched:
    """`home` is the folder that holds the package. Raises InputError unless all of the package's sources apply."""
    try:
        parts = PatchSet(patch)
    except UnidiffParseError as error:
        raise InputError(f"not a valid unified diff: {str(error).strip()}") from None
    if not parts:
        raise InputError(f"not a unified diff: {'it names no file' if patch.strip() else 'it is empty'}")
    result, repository = Patched(), Repository(home)
    for part in parts:
        old, new = _paths(part, repository, home)
        named = [path for path in (old, new) if path]
        inside = [path.startswith(f"{PACKAGE}/") and not path.endswith(_INERT) for path in named]
        if any(map(_BUILT.fullmatch, named)):
            result.built += named[-1:]
        elif not any(inside):
            result.passed_over += named[-1:]
        elif not all(inside):
            raise InputError(f"{old} is moved to {new}, across the edge of the package")
        elif part.is_binary_file or _SYMLINK.search(str(part.patch_info or "")):
            raise InputError(f"{named[-1]}: a binary file or a symbolic link cannot be patched")
        elif not part and old == new and "\nold mode " not in str(part.patch_info or ""):
            raise InputError(f"{old}: the patch has no hunk for this file. It is cut short, or no unified diff")
        else:
            _apply(part, old, new, home, result.files)
    return result


def _paths(part: PatchedFile, repository: Repository, home: Path) -> tuple[str | None, str | None]:
    """Before and after, from the root of PyTorch's repository. None where there is no file."""

    def fits(file: str) -> bool:
        lines = (home / file).read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
        return bool(part) and all(_nearest(lines, _sides(hunk)[0], 0, 0) is not None for hunk in part)

    def placed(parts: Parts, is_new: bool) -> str | None:
        return repository.path_of(parts, None if is_new else fits) if parts else None

    before, after = (() if name == _NO_FILE else parts_of(name) for name in (part.source_file, part.target_file))
    if _MOVED.search(str(part.patch_info or "")) or not (before and after):
        return placed(before, False) or "/".join(before) or None, placed(after, True) or "/".join(after) or None
    # Only git moves files. Otherwise two names are two copies of one file, as in `diff -u file.orig file`.
    if before[0] != after[0] and before[1:] == after[1:] != () and PACKAGE not in (before[0], after[0]):
        before = after = after[1:]
    paths = [path for parts in (after, before) if (path := placed(parts, part.is_added_file))]
    if not paths and not (before[-1].startswith(after[-1]) or after[-1].startswith(before[-1])):
        raise InputError(f"cannot tell which file {part.source_file} is a copy of. Write its path from {PACKAGE}/ on")
    ranked = sorted(paths, key=lambda path: (not (home / path).is_file(), not path.startswith(f"{PACKAGE}/")))
    path = ranked[0] if ranked else "/".join(after)
    return path, path


def _apply(part: PatchedFile, old: str | None, new: str | None, home: Path, files: dict[str, str | None]) -> None:
    def text_of(name: str) -> str | None:
        if name in files:  # an earlier commit of the same patch has changed it
            return files[name]
        return (home / name).read_text(encoding="utf-8") if (home / name).is_file() else None

    text = text_of(old) if old else ""
    if text is None and not (part and part.is_added_file):
        raise InputError(f"{old}: the installed torch has no such file")
    if new and new != old and (text_of(new) is not None or (home / new).is_dir()):
        raise InputError(f"{new}: the patch adds this file, but the installed torch has it already")
    lines, shift, done = (text or "").splitlines(keepends=True), 0, 0
    for number, hunk in enumerate(part, 1):
        before, after = _sides(hunk)
        stated = hunk.source_start - bool(before)
        place = _nearest(lines, before, stated + shift, done)
        if place is None:
            again = after and _nearest(lines, after, stated + shift, done) is not None
            hint = "It has been applied already" if again else "The patch may be for another version of torch"
            raise InputError(f"{old}: hunk {number}, at line {hunk.source_start}, does not apply. {hint}")
        own = dict(enumerate(lines[place : place + len(before)], hunk.source_start))
        kept = (own[line.source_line_no] if line.source_line_no else line.value for line in hunk.target_lines())
        lines[place : place + len(before)] = [line.removesuffix("\n") + "\n" for line in kept]
        shift, done = place - stated + len(after) - len(before), place + len(after)
    if old and old != new and "\ncopy from " not in str(part.patch_info or ""):
        files[old] = None
    if new:
        files[new] = _valid(new, "".join(lines))


def _sides(hunk: Hunk) -> tuple[list[str], list[str]]:
    before, after = ([line.value.rstrip() for line in side] for side in (hunk.source_lines(), hunk.target_lines()))
    return before, after


def _nearest(lines: list[str], wanted: list[str], expected: int, first: int) -> int | None:
    """A hunk may have moved, but all of its lines must be there. Mailers and editors change trailing spaces."""
    bare = [line.rstrip() for line in lines]
    places = (at for at in range(first, len(lines) - len(wanted) + 1) if bare[at : at + len(wanted)] == wanted)
    return min(places, key=lambda at: abs(at - expected), default=None)


def _valid(name: str, text: str) -> str:
    try:
        compile(text if name.endswith(".py") else "", name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not valid Python once it is patched: {error}") from None
    return text
