"""Gets hooks into a script's process when it loads the compiler, and notices when its child processes compile."""

import contextlib
import importlib._bootstrap
import multiprocessing.spawn
import os
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import Any

from fuzzer.model.transcript import RUNNING_BYTES

_bootstrap: Any = importlib._bootstrap
_load = _bootstrap._find_and_load
_hooks = contextlib.ExitStack()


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


class _Tripwire:
    """Listens to the hooks of a child process. It is set there when it is unpickled."""

    compiles = True

    def __init__(self, status: int) -> None:
        self._status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_spawned, (reduction.DupFd(self._status),)

    def set(self) -> None:
        def listen() -> None:
            from fuzzer.torch_internals.capturing.interception import intercepting

            _hooks.enter_context(intercepting(self))

        after_importing_compiler(listen)

    def on_graph(self, compiled: Any, examples: Sequence[Any]) -> None:
        """Only calls count."""

    def on_call(self, compiled: Any, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        os.pwrite(self._status, b"!", RUNNING_BYTES)
        return real(*args, **kwargs)


def watch_children(status: int) -> None:
    """Forks, and whatever `multiprocessing` starts."""
    tripwire, prepare = _Tripwire(status), multiprocessing.spawn.get_preparation_data
    os.register_at_fork(after_in_child=tripwire.set)
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"fusefuzz": tripwire}


def _in_spawned(status: Any) -> None:
    watch_children(descriptor := status.detach())
    _Tripwire(descriptor).set()
