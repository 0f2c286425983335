"""Which interpreter, and which torch, workers run. By default they import what this process would."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from fuzzer.model.errors import InputError

PACKAGES_HOME = Path(__file__).parents[2]
# Workers load the very copies of these that this process has loaded, even if its path has changed since.
_PINNED = ("fuzzer", "oracles", "torch")


def holds(folder: str, package: str) -> bool:
    """A mere folder of that name does not count, since any real package takes precedence over it."""
    return getattr(PathFinder.find_spec(package, [folder]), "origin", None) is not None


def own_path() -> tuple[str, ...]:
    """The PYTHONPATH that gives a new process of this interpreter the `sys.path` of this one.

    It ends where the interpreter's own entries begin, since those would break any other Python that a worker starts.
    """
    entries, standard = _folders(_callers_path()), _standard_path()
    for package in _PINNED:
        if file := getattr(sys.modules.get(package), "__file__", None):
            entries = _finding(package, os.path.abspath(Path(file).parents[1]), entries)
    starts = (entries[:length] for length in range(len(entries)))
    needed = next((start for start in starts if list(dict.fromkeys(start + standard)) == entries), entries)
    for entry in needed:
        if os.pathsep in entry and any(holds(entry, package) for package in _PINNED):
            raise InputError(f"{entry}: workers cannot import from a folder that has {os.pathsep!r} in its path")
    return tuple(entry for entry in needed if os.pathsep not in entry)


@dataclass(frozen=True)
class Installation:
    """`path` is the workers' PYTHONPATH. With it they have to find fusefuzz's own packages."""

    python: str = sys.executable
    path: tuple[str, ...] = field(default_factory=own_path)
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def environment(self) -> dict[str, str]:
        return self.variables | {"PYTHONPATH": os.pathsep.join(self.path)}


def _callers_path() -> list[str]:
    """`python -m fuzzer` puts the current folder first, which `fusefuzz` does not. It may hold an unbuilt torch."""
    main = getattr(sys.modules["__main__"], "__spec__", None)
    return sys.path[1:] if main and main.name == "fuzzer.__main__" and not sys.flags.safe_path else sys.path


@functools.cache
def _standard_path() -> list[str]:
    """The standard library, site-packages and the folders that `.pth` files add."""
    command = [sys.executable, "-P", "-c", "import json, sys; print(json.dumps(sys.path))"]
    variables = os.environ | {"PYTHONPATH": ""}
    result = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return _folders(json.loads(result.stdout.splitlines()[-1]))


def _folders(entries: Iterable[object]) -> list[str]:
    absolute = (os.path.abspath(entry) for entry in entries if isinstance(entry, str))
    return list(dict.fromkeys(filter(os.path.exists, absolute)))


def _finding(package: str, home: str, entries: list[str]) -> list[str]:
    """`entries`, with `home` among them and any other copy of the package behind it."""
    if home not in entries:
        standard = (at for at, entry in enumerate(entries) if entry in _standard_path())
        place = next(standard, len(entries))
        entries = [*entries[:place], home, *entries[place:]]
    end = entries.index(home) + 1
    rivals = [entry for entry in entries[: end - 1] if holds(entry, package)]
    return [*(entry for entry in entries[:end] if entry not in rivals), *rivals, *entries[end:]]
