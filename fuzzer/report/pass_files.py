"""The files of a custom pass that go into a finding's private part, so that its script runs on another machine."""

import ast
import importlib.util
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from fuzzer.model.passes import CustomPass, PassForm

FOLDER = "passes"


def users_own(passes: Iterable[PassForm]) -> list[CustomPass]:
    return [form.custom for form in passes if not form.custom.is_built_in]


def copy_home(custom: CustomPass) -> PurePosixPath:
    """Where the copies lie in the private part. Two passes may have modules of one name."""
    return PurePosixPath(FOLDER, re.sub(r"\W", "_", custom.name)[:80])


def copy_path(custom: CustomPass) -> PurePosixPath:
    return copy_home(custom) / Path(custom.path).relative_to(custom.home)


def copies_of(custom: CustomPass) -> dict[PurePosixPath, str]:
    """The pass's file, and the modules of its package, or beside or below it, that it imports, directly or not."""
    home = custom.home
    own = home / custom.module.partition(".")[0]  # beside an installed package lie all the others
    sources = {Path(custom.path): custom.source}
    waiting = list(sources)
    for importer in waiting:
        packages = (folder / "__init__.py" for folder in importer.parents if custom.module)
        for path in (*packages, *_imported(importer, sources[importer], home)):
            if path not in sources and path.is_relative_to(own):
                try:
                    sources[path] = importlib.util.decode_source(path.read_bytes())
                except (OSError, SyntaxError, UnicodeError):
                    continue  # mostly a name that is installed, or no module at all
                waiting.append(path)
    return {copy_home(custom) / path.relative_to(home): source for path, source in sources.items()}


def _imported(importer: Path, source: str, home: Path) -> Iterator[Path]:
    """Every file that an import statement of `source` could mean."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for statement in ast.walk(tree):
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            continue
        level, module = getattr(statement, "level", 0), getattr(statement, "module", None)
        for alias in statement.names:
            place = importer.parents[min(level, len(importer.parents)) - 1] if level else home
            for part in [*(module.split(".") if module else ()), *alias.name.split(".")]:
                yield from (place / f"{part}.py", place / part / "__init__.py")
                place /= part
