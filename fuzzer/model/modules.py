"""Where a module's file lies, and the other way round. Nothing is imported, since a user's package may import torch."""

import importlib.util
import itertools
import os
import re
from importlib.machinery import PathFinder
from pathlib import Path

from fuzzer.model.errors import InputError

_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.[\w.]*\s+import\b", re.MULTILINE)


def is_module_name(text: str, folder: Path) -> bool:
    is_dotted = all(map(str.isidentifier, text.split("."))) and text != "__main__"
    return is_dotted and not text.endswith(".py") and not os.path.isfile(folder / text)


def file_of(module: str, folder: Path) -> Path:
    """An installed module's, or else one's in `folder`."""
    top, *inner = module.split(".")
    spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(folder.absolute())])
    for name in inner:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    if spec is None:
        raise InputError(f"{module}: no such file, and no such module is installed or lies in {folder.absolute()}")
    if not (spec.origin or "").endswith(".py"):
        raise InputError(f"{module}: the module has no Python source")
    return Path(str(spec.origin))


def name_if_relative(path: Path, source: str) -> str:
    """The dotted name of a file that has relative imports, and so runs only as a part of its package."""
    return name_of(path) if path.with_name("__init__.py").is_file() and _RELATIVE_IMPORT.search(source) else ""


def home_of(path: Path) -> Path:
    """The folder from which the file is imported."""
    return path.parents[name_of(path).count(".") + (path.stem == "__init__")]


def name_of(path: Path) -> str:
    packages = itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents)
    names = [folder.name for folder in packages][::-1]
    return ".".join(names if path.stem == "__init__" else [*names, path.stem])
