"""Keeps a run of the user's function in eager from doing what cannot be undone."""

import contextlib
import gc
import logging
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fuzzer.torch_internals.capturing import eager_state
from fuzzer.worker.live.holders import is_library
from fuzzer.worker.live.snapshot import Unrepeatable
from fuzzer.worker.live.storages import Storages, storages_of
from oracles.modes import PlainCalls, draws, written_by

# The functions that these modules have in C change nothing but their arguments.
_HARMLESS = frozenset({
    "builtins", "torch", "math", "cmath", "_operator", "itertools", "_functools", "functools", "collections",
    "_collections", "_abc", "re", "_sre", "sys", "_weakref", "_contextvars", "_thread", "_warnings", "_heapq",
    "_bisect", "_struct", "_json", "_string", "_typing", "types", "optree", "_hashlib", "_stat", "_codecs", "_ast",
    "triton", "pybind11_builtins",
})  # fmt: skip
_HARMLESS_NAMES = frozenset(
    {"posix.fspath", "posix.getpid", "posix.stat", "posix.lstat", "posix.putenv", "posix.unsetenv", "posix.getcwd"}
)
_HARMFUL_NAMES = frozenset({"builtins.input", "builtins.breakpoint", "_thread.start_new_thread", "torch.numpy"})
# These reach other threads, processes or files. A hook would be called once more for each run of eager.
_HARMFUL_MODULES = (
    "queue.", "subprocess.", "multiprocessing.", "concurrent.", "asyncio.", "socket.", "torch.serialization.",
    "torch.utils.data.", "torch.utils.tensorboard.", "torch.cuda.graphs.CUDAGraph.", "numpy.random.",
    "threading.Barrier.", "threading.Condition.", "threading.Event.", "threading.Semaphore.",
)  # fmt: skip
_HARMFUL_CODE = {
    Tensor.register_hook.__code__: "it registers a hook on a tensor",
    Tensor.register_post_accumulate_grad_hook.__code__: "it registers a hook on a tensor",
    threading.Thread.start.__code__: "it starts a thread",
}
_IN_PYTHON = (types.FunctionType, classmethod)
# Nothing that these do is watched: they keep caches of their own, or are muted.
_UNWATCHED = ("importlib.", "_frozen_importlib", "logging.", "warnings.", "triton.", "linecache.", "torch._dynamo.exc.")


class Writes(PlainCalls):
    """Copies each storage before it is first written to, and notes the version of each tensor that is.

    `is_stand_in` tells the tensors that may become a part of this run's autograd graph.
    """

    def __init__(self, storages: Storages, is_stand_in: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._storages, self._is_stand_in = storages, is_stand_in
        self._made, self._first_node = set[int](), eager_state.next_node_number()
        self.versions: dict[int, tuple[Tensor, int]] = {}
        self.written: set[int] = set()
        self.has_drawn = False

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        with torch._C.DisableTorchFunction():
            tracked = [operand for operand in operands if operand.requires_grad and torch.is_grad_enabled()]
            if any(t.grad_fn is not None and t.grad_fn._sequence_nr() < self._first_node for t in tracked):
                raise Unrepeatable("it uses a result of earlier work that requires a gradient")
            for tensor in written_by(op, args, kwargs):
                self.before_write(tensor, bool(tracked))
        self.has_drawn |= draws(op, args, kwargs)
        result = op(*args, **kwargs)
        given = set() if op is torch.ops.aten.lift_fresh.default else set(_keys(operands))
        self._made.update(key for key in _keys(tree_leaves(result)) if key not in given)
        return result

    def call_opaque(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "kernel" in op.name():
            self.before_launch((args, kwargs))
        result = op(*args, **kwargs)
        self._made.update(set(_keys(tree_leaves(result))) - set(_keys(tree_leaves((args, kwargs)))))
        return result

    def before_launch(self, operands: Any) -> None:
        """A kernel of the user's may write to any of them."""
        for leaf in tree_leaves(operands):
            if isinstance(leaf, Tensor):
                self.before_write(leaf, False)

    def before_write(self, tensor: Tensor, is_tracked: bool) -> None:
        for storage in (storage for storage in storages_of(tensor) if storage._cdata not in self._made):
            base = tensor if tensor._base is None else tensor._base
            if is_tracked and not base.requires_grad and not self._is_stand_in(base):
                raise Unrepeatable("it writes what requires a gradient into a tensor that does not")
            self._storages.copy(storage)
            self.written.add(storage._cdata)
            if not base.is_inference():
                self.versions.setdefault(id(base), (base, base._version))


def _keys(leaves: list[Any]) -> Iterator[int]:
    return (storage._cdata for leaf in leaves if isinstance(leaf, Tensor) for storage in storages_of(leaf))


class Guard:
    """Watches the calls that Python makes. `on_frame` is told of each that is the program's own.

    The function `has_spoken` if it printed or logged.
    """

    def __init__(self, on_frame: Callable[[types.FrameType], None], on_launch: Callable[[Any], None]) -> None:
        self._on_frame, self._on_launch = on_frame, on_launch
        self._unwatched: types.FrameType | None = None
        self._known: set[types.CodeType] = set()
        self.asked_if_compiling = self.has_spoken = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if sys.getprofile() is not None:
            raise Unrepeatable("a profiler is running")
        collects = gc.isenabled()
        gc.disable()  # its callbacks, and those of what it frees, are not the function's doing
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            if collects:
                gc.enable()

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._unwatched is not None:
            if frame is self._unwatched and event == "return":
                self._unwatched = None
        elif event == "call":
            self._on_call(frame)
        elif event == "c_call" and (name := _harmful_name(function, frame)):
            raise Unrepeatable(f"it calls `{name}`")

    def _on_call(self, frame: types.FrameType) -> None:
        if (code := frame.f_code) in self._known:
            return
        module = f"{frame.f_globals.get('__name__')}."
        self.asked_if_compiling |= code in eager_state.ASKS_IF_COMPILING
        self.has_spoken |= code is _Muted.write.__code__ or module.startswith("logging.")
        if reason := _HARMFUL_CODE.get(code):
            raise Unrepeatable(reason)
        if (name := module + code.co_qualname).startswith(_HARMFUL_MODULES):
            raise Unrepeatable(f"it calls `{name}`")
        # Dropping a reference may finalize anything, and FX's interpreter always makes a progress bar.
        is_torchs_bar = module.startswith("tqdm.") and _is_in_torch(frame.f_back)
        if module.startswith(_UNWATCHED) or code.co_name == "__del__" or is_torchs_bar:
            self._unwatched = frame
            if module.startswith("triton."):
                self._on_launch(list(frame.f_locals.values()))
            return
        self._known.add(code)
        if not is_library(module):
            self._on_frame(frame)


def _is_in_torch(frame: types.FrameType | None) -> bool:
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("torch.")


def _harmful_name(function: Any, caller: types.FrameType) -> str | None:
    owner = getattr(function, "__self__", None)
    kind = owner if isinstance(owner, type) else type(owner)
    if isinstance(owner, types.ModuleType) or owner is None or kind.__name__ == "PyCapsule":
        module = str(getattr(function, "__module__", None) or getattr(owner, "__name__", "torch"))
    else:
        members = ((base, vars(base).get(function.__name__)) for base in kind.__mro__)
        kind = next((base for base, member in members if member and not isinstance(member, _IN_PYTHON)), kind)
        module = kind.__module__
    root = module.partition(".")[0]
    name = f"{root}.{function.__name__}"
    if name.startswith("posix._path_"):
        return None
    if root == "_io":
        return str(function.__name__)
    if name in _HARMFUL_NAMES:
        return name
    is_torchs = str(caller.f_globals.get("__name__")).startswith(("torch.", "oracles.", "fuzzer."))
    return None if root in _HARMLESS or name in _HARMLESS_NAMES or (is_torchs and root != "numpy") else name


class _Muted:
    """Drops what this thread writes."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else int(self._stream.write(text))

    def flush(self) -> None:
        """The program's next write does that."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(_Muted(sys.stdout)),
            contextlib.redirect_stderr(_Muted(sys.stderr)),
        ):
            yield
    finally:
        logging.disable(level)
