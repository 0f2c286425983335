"""Fills the buffers of generated code before it runs, so that memory which it leaves unwritten shows every time."""

import contextlib
import ctypes
import functools
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo import guards

from fuzzer.torch_internals.capturing.eager_state import unobserved

# In every floating-point type it is NaN, and in a signed integer -1.
BYTE = 0xFF
_M_PERTURB = -6
# A fence follows each buffer on the CPU, until they add up to so much.
FENCE_BYTES, MAX_FENCED_BYTES = 1 << 16, 1 << 26
_depth = 0


class _Fences(threading.local):
    room = 0
    buffers: list[tuple[torch.UntypedStorage, int]]


_fences = _Fences()


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """For code that allocates in Python, as all does but AOTInductor's and that of `cpp_wrapper`."""
    global _depth
    _install()
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


@contextlib.contextmanager
def fenced(on_overrun: Callable[[], None]) -> Iterator[None]:
    """Inside `poisoned`. A write just past the end of a buffer is seen, and does not damage the heap."""
    if _fences.room:
        yield
        return
    _fences.room, _fences.buffers = MAX_FENCED_BYTES, []
    try:
        yield
    finally:
        buffers, _fences.room, _fences.buffers = _fences.buffers, 0, []
        with unobserved():
            for storage, size in buffers:
                if storage.nbytes() == size + FENCE_BYTES and storage.resizable():
                    fence = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)[size:]
                    if fence.min() != BYTE:
                        on_overrun()
                    storage.resize_(size)


@contextlib.contextmanager
def poisoned_heap() -> Iterator[None]:
    """For code that allocates in C++, on the CPU. glibc fills what it hands out with the inverse of the lowest byte."""
    set_option = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda *_: None
    set_option(_M_PERTURB, 0x100 | BYTE ^ 0xFF)
    try:
        yield
    finally:
        set_option(_M_PERTURB, 0)


@functools.cache
def _install() -> None:
    generated = [vars(module) for name, module in list(sys.modules.items()) if ".runtime.compile_tasks." in name]
    for name in [name for name in dir(guards) if name.startswith("_empty_strided")]:
        setattr(guards, name, filling := _filling(getattr(guards, name)))
        for names in (names for names in generated if name[1:] in names):
            names[name[1:]] = filling


def _filling(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def allocate_filled(*args: Any) -> torch.Tensor:
        tensor = allocate(*args)
        if _depth:
            with unobserved():
                storage: Any = tensor.untyped_storage()
                if tensor.is_cpu and storage.resizable() and (size := storage.nbytes()) + FENCE_BYTES < _fences.room:
                    _fences.room -= size + FENCE_BYTES
                    _fences.buffers.append((storage.resize_(size + FENCE_BYTES), size))
                storage.fill_(BYTE)
        return tensor

    return allocate_filled
