"""Applies a unified diff, in memory, to the files of an installed torch."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from unidiff import Hunk, PatchedFile, PatchSet, UnidiffParseError

from fuzzer.model.errors import InputError

PACKAGE = "torch"
_NO_FILE = "/dev/null"
_SYMLINK = re.compile(r"^(new|old|index \S+).* 120000$", re.MULTILINE)
# What goes into torch's binaries, or generates code for them.
_BUILT = re.compile(
    r"(?!(test|docs|benchmarks|android|binaries)/).*\.(c|cc|cpp|cxx|cu|cuh|h|hpp|hip|m|mm|metal)"
    r"|(aten|c10|caffe2|third_party|torchgen|tools/autograd|torch/csrc)/.*(?<!\.md)"
)
# Inside the package's folder in the repository, but of no effect in an installation.
_INERT = (".md", ".rst", ".pyi", ".pyi.in")


@dataclass
class Patched:
    """`files` has the new text of each changed file, by its path from `torch/` on, and None for a deleted one."""

    files: dict[str, str | None] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)


def applied(patch: str, home: Path) -> Patched:
    """`home` is the folder that holds the package. Raises InputError unless all that concerns the package applies."""
    try:
        parts = PatchSet(patch)
    except UnidiffParseError as error:
        raise InputError(f"not a valid unified diff: {str(error).strip()}") from None
    if not parts:
        raise InputError(f"not a unified diff: {'it names no file' if patch.strip() else 'it is empty'}")
    result = Patched()
    for part in parts:
        old, new = _paths(part)
        named = [path for path in (old, new) if path]
        if built := next(filter(_BUILT.fullmatch, named), None):
            raise InputError(f"{built} is C++, or goes into torch's build. Build the change, and compare with --base")
        inside = [path.startswith(f"{PACKAGE}/") and not path.endswith(_INERT) for path in named]
        if not any(inside):
            result.passed_over += named[-1:]
        elif not all(inside):
            raise InputError(f"{old} is moved to {new}, across the edge of the package")
        elif part.is_binary_file or _SYMLINK.search(str(part.patch_info or "")):
            raise InputError(f"{named[-1]}: a binary file or a symbolic link cannot be patched")
        else:
            _apply(part, old, new, home, result.files)
    return result


def _paths(part: PatchedFile) -> tuple[str | None, str | None]:
    """As in PyTorch's repository, without `a/` and `b/` or the like."""
    spelled = [name.strip('"') for name in (part.source_file, part.target_file)]
    paths = [PurePosixPath(name) for name in spelled if name != _NO_FILE]
    for path in paths:
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(path):
            raise InputError(f"the path {str(path)!r} leaves the package; paths are written as a/torch/...")
    tops = {path.parts[0] for path in paths}
    prefixed = PACKAGE not in tops and (len(tops) > 1 or tops <= {"a", "b"})
    old, new = (None if name == _NO_FILE else "/".join(PurePosixPath(name).parts[prefixed:]) for name in spelled)
    if old and new and old != new and not part.patch_info:  # `diff -u file.orig file`
        return (new, new) if old.startswith(new) else (old, old) if new.startswith(old) else (old, new)
    return old, new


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
        lines[place : place + len(before)] = [f"{line}\n" for line in after]
        shift, done = place - stated + len(after) - len(before), place + len(after)
    if old and old != new and "\ncopy from " not in str(part.patch_info or ""):
        files[old] = None
    if new:
        files[new] = _valid(new, "".join(lines))


def _sides(hunk: Hunk) -> tuple[list[str], list[str]]:
    before, after = ([line.value.rstrip("\n") for line in side] for side in (hunk.source_lines(), hunk.target_lines()))
    return before, after


def _nearest(lines: list[str], wanted: list[str], expected: int, first: int) -> int | None:
    """A hunk may have moved, but all of its lines must be there."""
    bare = [line.rstrip("\n") for line in lines]
    places = (at for at in range(first, len(lines) - len(wanted) + 1) if bare[at : at + len(wanted)] == wanted)
    return min(places, key=lambda at: abs(at - expected), default=None)


def _valid(name: str, text: str) -> str:
    try:
        compile(text if name.endswith(".py") else "", name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not valid Python once it is patched: {error}") from None
    return text
