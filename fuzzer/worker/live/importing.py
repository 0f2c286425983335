"""Gets hooks into a script's process when it loads the compiler."""

import importlib._bootstrap
import sys
import threading
from collections.abc import Callable
from typing import Any

_bootstrap: Any = importlib._bootstrap
_load = _bootstrap._find_and_load


def after_importing_compiler(act: Callable[[], None]) -> None:
    """torch reads its variables when it is imported, so that has to be when the script does it."""
    thread = threading.local()

    def act_if_loaded() -> None:
        if sys.modules.keys() & {"torch._dynamo", "torch._inductor"} and _bootstrap._find_and_load is loading:
            _bootstrap._find_and_load = _load
            act()

    def loading(name: str, *args: Any) -> Any:
        if name.partition(".")[0] not in ("torch", "fuzzer", "oracles") or getattr(thread, "is_inside", False):
            return _load(name, *args)
        thread.is_inside = True
        try:
            module = _load(name, *args)
        finally:
            thread.is_inside = False
        act_if_loaded()
        return module

    _bootstrap._find_and_load = loading
    act_if_loaded()
