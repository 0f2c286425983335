"""Stands between a user's program and what it compiles: functions, Dynamo's graphs, Inductor's graphs, and packages.

The hooks stay once they are installed, since Dynamo keeps what they have wrapped. Without a listener they do nothing.
"""

import contextlib
import functools
import gc
import hashlib
import io
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol, cast

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import eval_frame, output_graph, trace_rules
from torch._inductor import compile_fx, package
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

from fuzzer.torch_internals.capturing import setups
from fuzzer.torch_internals.capturing.setups import Setup

Function = Callable[..., Any]
# These call torch.compile to run an operator in eager.
_OWN_USERS = ("torch._higher_order_ops", "torch.nn.attention.flex_attention")


class Form(Enum):
    FUNCTION = "function"
    GRAPH = "graph"
    INDUCTOR_GRAPH = "Inductor's graph"
    PACKAGE = "package"


@dataclass(eq=False)
class Compiled:
    """Something that the program calls, and the `reference` that should do the same. A package may have none.

    A graph has the `backend` that compiled it, under `setup`. A function that `predates` the hooks may run graphs
    which they do not see.
    """

    form: Form
    name: str
    reference: Any
    backend: Function | None = None
    setup: Setup | None = None
    predates: bool = False

    @property
    def is_graph(self) -> bool:
        return self.form in (Form.GRAPH, Form.INDUCTOR_GRAPH)


_COMPILED_AUTOGRAD = Compiled(Form.FUNCTION, "compiled autograd", None)


class Listener(Protocol):
    """Unless it `compiles`, Inductor's graphs run in eager."""

    compiles: bool

    def on_graph(self, compiled: Compiled, examples: Sequence[Any]) -> None:
        """Before a backend is given the graph."""

    def on_call(self, compiled: Compiled, real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Has to call `real`."""


class _Thread(threading.local):
    is_unheard = False


_listeners: list[Listener] = []
_thread = _Thread()
_exported: dict[bytes, Any] = {}


@contextlib.contextmanager
def intercepting(listener: Listener) -> Iterator[None]:
    _install()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """No listener is told what this thread compiles and calls inside."""
    before, _thread.is_unheard = _thread.is_unheard, True
    try:
        yield
    finally:
        _thread.is_unheard = before


def _listener() -> Listener | None:
    return _listeners[-1] if _listeners and not _thread.is_unheard else None


@functools.cache
def _install() -> None:
    trace_rules.SKIP_DIRS.append(__file__)  # as Dynamo skips its own code
    trace_rules._recompile_re()
    setups.note_registrations()
    _wrap(eval_frame._TorchDynamoContext, "__call__", _compile_function)
    _wrap(output_graph.OutputGraph, "_call_user_compiler", _compile_graph)
    _wrap(compile_fx, "compile_fx", _compile_with_inductor)
    _wrap(torch._inductor, "aoti_compile_and_package", _compile_package)
    _wrap(package, "load_package", _load_package)
    code = next(c for c in eval_frame._TorchDynamoContext.__call__.__wrapped__.__code__.co_consts if _is_wrapper(c))
    for function in gc.get_referrers(code):
        if isinstance(function, types.FunctionType):
            _watch(function, predates=True)


def _wrap(owner: Any, name: str, around: Function) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        callback = set_eval_frame(None)
        try:
            return around(original, *args, **kwargs)
        finally:
            set_eval_frame(callback)

    eval_frame.skip_code(cast(Any, wrapped).__code__)
    setattr(owner, name, wrapped)


def _is_wrapper(code: Any) -> bool:
    return isinstance(code, types.CodeType) and code.co_name == "compile_wrapper" and "fn" in code.co_freevars


def _compile_function(original: Function, context: Any, function: Any) -> Any:
    result = original(context, function)
    if isinstance(result, types.FunctionType) and _is_wrapper(result.__code__):
        _watch(result)
    return result


def _watch(wrapper: types.FunctionType, predates: bool = False) -> None:
    """The wrapper stays the object that the program has, and calls ours once it has switched Dynamo on."""
    cell = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))["fn"]
    function = cell.cell_contents
    compiled = Compiled(Form.FUNCTION, _name_of(function), function, predates=predates)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        callback = set_eval_frame(None)
        try:
            real = functools.partial(_under_dynamo, callback, function)
            if (listener := _listener()) is None or callback is None:
                return real(*args, **kwargs)
            if (caller := sys._getframe(2).f_globals.get("__name__", "")).startswith(_OWN_USERS):
                with unheard():
                    return real(*args, **kwargs)
            is_autograd = caller == "torch._dynamo.compiled_autograd"
            return listener.on_call(_COMPILED_AUTOGRAD if is_autograd else compiled, real, args, kwargs)
        finally:
            set_eval_frame(callback)

    original: Any = getattr(wrapper, "aot_compile", None)

    def ahead_of_time(*args: Any, **kwargs: Any) -> Any:
        cell.cell_contents = function  # it reads the same cell, and compiles what it finds there
        try:
            return original(*args, **kwargs)
        finally:
            cell.cell_contents = watched

    eval_frame.skip_code(cast(Any, watched).__code__)
    cell.cell_contents = watched
    if original:
        vars(wrapper)["aot_compile"] = ahead_of_time


def _under_dynamo(callback: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    set_eval_frame(callback)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(None)


def _name_of(function: Any) -> str:
    function = getattr(function, "__wrapped__", function)
    owner = getattr(function, "__self__", function)
    return type(owner).__name__ if isinstance(owner, torch.nn.Module) else getattr(function, "__name__", "a function")


def _compile_graph(original: Function, output: Any, module: GraphModule, examples: Sequence[Any]) -> Any:
    if output.export:
        return original(output, module, examples)
    name = output.root_tx.f_code.co_name.removeprefix("torch_dynamo_resume_in_")
    compiled = Compiled(Form.GRAPH, f"a graph of {name}", copied(module), output.compiler_fn, setups.current())
    if listener := _listener():
        listener.on_graph(compiled, examples)
    return _watched(compiled, original(output, module, examples))


def _compile_with_inductor(original: Function, module: Any, examples: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if not isinstance(module, GraphModule) or _is_called_by_inductor():
        return original(module, examples, *args, **kwargs)
    given = dict(zip(("inner_compile", "config_patches", "decompositions"), args, strict=False)) | kwargs

    def backend(other: GraphModule, its_examples: Sequence[Any]) -> Any:
        return original(other, its_examples, *args, **kwargs)

    compiled = Compiled(Form.INDUCTOR_GRAPH, "a graph", copied(module), backend, setups.current(given))
    if listener := _listener():
        listener.on_graph(compiled, examples)
    if V.aot_compilation is True:
        return backend(module, examples)
    return _watched(compiled, backend(module, examples) if not listener or listener.compiles else compiled.reference)


def _is_called_by_inductor() -> bool:
    """`compile_fx` calls itself, with other settings or a flatter graph."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame and frame.f_code is not _compile_with_inductor.__code__:
        frame = frame.f_back
    return frame is not None


def _watched(compiled: Compiled, real: Any) -> Any:
    def watched(*args: Any, **kwargs: Any) -> Any:
        listener = _listener()
        return listener.on_call(compiled, real, args, kwargs) if listener else real(*args, **kwargs)

    if isinstance(real, types.FunctionType):
        vars(watched).update(vars(real))
    return watched if callable(real) else real


def copied(module: GraphModule) -> GraphModule:
    """Backends edit the graph in place, and the graphs of its higher-order operators."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    graph._codegen = module.graph._codegen
    with warnings.catch_warnings(action="ignore"):
        copy = GraphModule(module, graph)
    for name, child in copy.named_children():
        if isinstance(child, GraphModule):
            setattr(copy, name, copied(child))
    return copy


def _compile_package(original: Function, program: Any, *args: Any, **kwargs: Any) -> Any:
    """A package has its own copy of the weights. One that updates them goes where no reference can follow."""
    is_followed = _listener() and not program.graph_signature.buffers_to_mutate
    with warnings.catch_warnings(action="ignore"):
        module = deepcopy(program.module()) if is_followed else None
    path = original(program, *args, **kwargs)
    if module is not None:
        _exported[_digest(path)] = torch.no_grad()(module.__call__)
    return path


def _load_package(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    model = original(path, *args, **kwargs)
    compiled = Compiled(Form.PACKAGE, "an AOTInductor package", _exported.get(_digest(path)))

    class Watched(type(model)):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return _watched(compiled, super().__call__)(*args, **kwargs)

        def load_constants(self, *args: Any, **kwargs: Any) -> None:
            compiled.reference = None
            super().load_constants(*args, **kwargs)

    model.__class__ = Watched
    return model


def _digest(package: Any) -> bytes:
    if isinstance(package, io.BytesIO):
        return hashlib.sha256(package.getbuffer()).digest()
    path = getattr(package, "name", None) if isinstance(package, io.IOBase) else package
    with contextlib.suppress(OSError, TypeError), open(path or "", "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return b""
