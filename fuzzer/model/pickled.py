"""Turns an object of the caller's into the text of a Python file that rebuilds it.

Workers, repro scripts and corpora all load a pass from a file, so an instance with any state needs nothing more.
"""

import ast
import base64
import functools
import inspect
import io
import pickle
import pkgutil
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import cloudpickle

from fuzzer.model import modules
from fuzzer.model.errors import InputError
from fuzzer.model.passes import CustomPass, Stage

_SENTINELS = "torch._inductor.pattern_matcher"


def home_of(given: Any) -> Path | None:
    """The file that has an object's code."""
    given = getattr(given, "func", None) or getattr(given, "__self__", given)
    module = sys.modules.get(str(getattr(given if inspect.isfunction(given) else type(given), "__module__", "")))
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if isinstance(file, str) and file.endswith(".py") else None


def as_custom_pass(given: Any, stage: Stage) -> CustomPass:
    """A pass that has no name in any file gets a file of its own, which is never written but into a finding."""
    code = getattr(given, "func", given)
    name = re.sub(r"\W", "", getattr(code, "__name__", type(code).__name__)).replace("lambda", "anonymous")
    home = home_of(given)
    path = (modules.home_of(home) if home else Path.cwd()) / f"rebuilt_{name}.py"
    origin = CustomPass.from_file(home, name, stage) if home else None
    return CustomPass(name, stage, str(path), rebuilding(name, given, home), name, origin=origin)


def rebuilding(name: str, given: Any, home: Path | None) -> str:
    """Source that binds `name`. What the top level of `home` defines is imported from it, and not copied."""
    module = modules.name_of(home) if home else ""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, home, module).dump(given)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise InputError(f"workers cannot load {given!r}: it cannot be pickled: {error}") from None
    lines = textwrap.wrap(base64.b64encode(buffer.getvalue()).decode(), 112)
    imports = ["import base64", "import pickle", *[f"import {module}"] * bool(module)]
    return "\n".join(
        [*imports, "", f"{name} = pickle.loads(base64.b64decode(", *(f'    "{line}"' for line in lines), "))\n"]
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The caller may know `home` under a name that no other process can import, as with `__main__` or a test's."""

    def __init__(self, file: io.BytesIO, home: Path | None, module: str) -> None:
        super().__init__(file)
        self._names: dict[int, str] = {}
        for loaded in sys.modules.copy().values():
            names = vars(loaded) if inspect.ismodule(loaded) else {}
            if home and isinstance(file_name := names.get("__file__"), str) and Path(file_name).name == home.name:
                defined = _defined_in(home) if Path(file_name).resolve() == home else ()
                self._names |= {id(names[name]): f"{module}:{name}" for name in defined if name in names}
            if names.get("__name__") == _SENTINELS:
                own = (key for key, value in names.items() if type(value).__module__ == _SENTINELS)
                self._names |= {id(names[key]): f"{_SENTINELS}:{key}" for key in own}

    def reducer_override(self, item: Any) -> Any:
        kinds = {kind.__name__ for kind in type(item).__mro__ if kind.__module__.startswith("torch.")}
        if id(item) in self._names:
            return pkgutil.resolve_name, (self._names[id(item)],)
        if kinds & {"_Ops", "_OpNamespace"}:  # they look like modules that no process can import
            return pkgutil.resolve_name, (item.__name__.replace(".", ":", 1),)
        if kinds & {"OpOverload", "OpOverloadPacket", "HigherOrderOperator", "CustomOpDef"}:
            name = (
                f"higher_order.{item.name()}" if "HigherOrderOperator" in kinds else getattr(item, "_opoverload", item)
            )
            return pkgutil.resolve_name, (f"torch:ops.{name}",)
        return super().reducer_override(item)


@functools.cache
def _defined_in(path: Path) -> list[str]:
    body = ast.parse(path.read_bytes()).body
    return [statement.name for statement in body if isinstance(statement, ast.FunctionDef | ast.ClassDef)]
