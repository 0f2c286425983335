"""Finds the place in PyTorch's repository of a file that a patch names, wherever the patch was made."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from fuzzer.model.errors import InputError

PACKAGE = "torch"
Parts = tuple[str, ...]
# The folders that lie beside the package in the repository.
_BESIDE = re.compile(
    r"test|docs|benchmarks|tools|scripts|android|binaries|cmake|mypy_plugins|functorch"
    r"|aten|c10|caffe2|third_party|torchgen|\.(ci|circleci|github|devcontainer|spin|vscode)"
)
_HOLDS_PACKAGE = ("pytorch", "site-packages", "dist-packages")
_SIDES = ("a", "b", "c", "i", "o", "w", "1", "2", "old", "new")


def parts_of(name: str) -> Parts:
    """Without what is surely a prefix: the `a/` or `b/` of a diff, and all up to a folder that holds the package."""
    parts = tuple(part for part in re.split(r"[/\\]", name.strip().strip('"')) if part not in ("", "."))
    while parts[1:] and parts[0] in ("..", *_SIDES):
        parts = parts[1:]
    if not parts or "\0" in name:
        raise InputError(f"not a valid unified diff: {name!r} is no file's name")
    last = len(parts) - 1
    starts = [at for at in range(1, last + 1) if parts[at - 1] in _HOLDS_PACKAGE and (at == last or _is_top(parts[at]))]
    return parts[max(starts, default=0) :]


class Repository:
    """`home` is the folder that holds the installed package."""

    def __init__(self, home: Path) -> None:
        self._package = home / PACKAGE

    def path_of(self, parts: Parts, fits: Callable[[str], bool] | None) -> str | None:
        """From the repository's root, or None if nothing places it there.

        `fits` says whether the hunks apply to an installed file. It is None for a file that the patch adds.
        """
        found = self._from_top(parts) or self._by_ending(parts, fits)
        if found and ".." in found:
            raise InputError(f"the path {'/'.join(parts)!r} leaves the package")
        return "/".join(found) if found else None

    def _from_top(self, parts: Parts) -> Parts | None:
        """A prefix may have a folder of any name, as /home/torch/test/ has, so the installed files decide first."""
        tops = [parts[at:] for at, part in enumerate(parts[:-1]) if _is_top(part)]
        if _BESIDE.fullmatch(parts[0]):
            return parts
        own = [path for path in tops if path[0] == PACKAGE]
        if installed := [path for path in own if self._package.joinpath(*path[1:]).is_file()]:
            return installed[0]
        if parts[0] != PACKAGE and parts[1:] and (self._package / parts[0]).is_dir():
            return (PACKAGE, *parts)
        plausible = (
            path
            for path in tops
            if path[0] != PACKAGE or ((self._package / path[1]).is_dir() and not _BESIDE.fullmatch(path[1]))
        )
        return next(plausible, own[-1] if own else None)

    def _by_ending(self, parts: Parts, fits: Callable[[str], bool] | None) -> Parts | None:
        """For a patch that was made inside the package, or on a copy. A name alone counts only if the hunks apply."""
        if fits is None:
            folder = parts[:-1]
            folders = {file[:-1] for file in self._files if folder and file[:-1][-len(folder) :] == folder}
            return _only(parts, [(*found, parts[-1]) for found in folders])
        shared = {file: _shared_end(file, parts) for file in self._files if file[-1] == parts[-1]}
        likely = [file for file in shared if fits("/".join(file))] or [
            file for file, count in shared.items() if count > 1 or (count == len(parts) and file[-1].endswith(".py"))
        ]
        longest = max((shared[file] for file in likely), default=0)
        return _only(parts, [file for file in likely if shared[file] == longest])

    @functools.cached_property
    def _files(self) -> list[Parts]:
        return [
            (*Path(folder).relative_to(self._package.parent).parts, name)
            for folder, _, names in os.walk(self._package, followlinks=True)
            for name in names
        ]


def _is_top(folder: str) -> bool:
    return folder == PACKAGE or bool(_BESIDE.fullmatch(folder))


def _shared_end(first: Parts, second: Parts) -> int:
    return sum(first[-count:] == second[-count:] for count in range(1, min(len(first), len(second)) + 1))


def _only(parts: Parts, files: Sequence[Parts]) -> Parts | None:
    if len(files) > 1:
        some = " or ".join(sorted("/".join(file) for file in files)[:3])
        raise InputError(f"{'/'.join(parts)} could be {some}. Write its path from {PACKAGE}/ on")
    return files[0] if files else None
