"""Ends code generation that takes too long, and spares the worker."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch._inductor.loop_body import InterpreterShim

from fuzzer.torch_internals.running.fake_cuda import wrapping


@contextlib.contextmanager
def after(seconds: float) -> Iterator[threading.Event]:
    """The event tells whether it was ended. That happens at a step of a loop, where Inductor is used to errors."""
    end, cut_off = time.process_time() + seconds, threading.Event()

    def step(original: Callable[..., Any], *args: Any) -> Any:
        if time.process_time() > end:
            cut_off.set()
            raise TimeoutError
        return original(*args)

    with wrapping(InterpreterShim, "run_node", step):
        yield cut_off
