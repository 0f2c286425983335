"""The switches and generators that a call in eager depends on, and what makes eager run a function plainly."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._dynamo import compiled_autograd
from torch.utils import _python_dispatch, checkpoint

_DEVICES = ("cpu", "cuda")
# Eager differentiates these by tracing them, as the compiler does. Their dense kernels are plain loops and branches.
_CONTROL_FLOW = ("cond", "scan", "while_loop", "map_impl")
_ASKED = (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
ASKS_IF_COMPILING = {function.__code__ for function in _ASKED}


def generator_states() -> list[Tensor]:
    with unobserved():
        return [generator.get_state() for generator in _generators()]


def are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


@dataclass(frozen=True)
class Switches:
    """By default, those of a new process. Without `generators`, it leaves them as they are."""

    grad: bool = True
    inference: bool = False
    autocast: tuple[tuple[bool, torch.dtype], ...] = ((False, torch.bfloat16), (False, torch.float16))
    default_dtype: torch.dtype = torch.float32
    function_modes: tuple[Any, ...] = ()
    has_dispatch_modes: bool = False
    generators: list[Tensor] = field(default_factory=list)

    @classmethod
    def current(cls) -> "Switches":
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _DEVICES),
            torch.get_default_dtype(),
            tuple(torch.overrides._get_current_function_mode_stack()),
            torch._C._len_torch_dispatch_stack() > 0,
            generator_states(),
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Afterwards all is as it was, whatever was switched or drawn inside."""
        before, caches = Switches.current(), torch.is_autocast_cache_enabled()
        try:
            with torch.inference_mode(self.inference):
                self._set()
                torch.set_autocast_cache_enabled(False)  # the cache would hand eager's casts to the program
                yield
        finally:
            before._set()
            torch.set_autocast_cache_enabled(caches)

    def _set(self) -> None:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        torch._C._set_grad_enabled(self.grad)
        torch.set_default_dtype(self.default_dtype)
        for kind, (enabled, dtype) in zip(_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        with unobserved():
            for generator, state in zip(_generators(), self.generators, strict=False):
                generator.set_state(state)
        for mode in self.function_modes:
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For work on plain tensors that no mode should see."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def apart_from_program() -> Iterator[None]:
    """The program's switches are off inside, and its modes and hooks for saved tensors see nothing."""
    autograd, hooks = torch._C._autograd, []
    while top := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    try:
        with (
            _python_dispatch._disable_current_modes(),
            Switches(grad=False).applied(),
            compiled_autograd._disable(),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.set_detect_anomaly(False),
        ):
            yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


@contextlib.contextmanager
def uncompiled(as_if_compiling: bool = False) -> Iterator[None]:
    """Nothing inside is compiled or traced. `as_if_compiling` is what `torch.compiler.is_compiling` then answers."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name in _CONTROL_FLOW:
            if operator := getattr(torch.ops.higher_order, name, None):
                stack.enter_context(_on_this_thread(type(operator), "__call__", _dense))
        stack.enter_context(_on_this_thread(checkpoint.CheckpointFunction, "apply", lambda f, _, *args: f(*args)))
        for function in _ASKED if as_if_compiling else ():  # libraries have imported them by name
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = (lambda: True).__code__
        yield


def _on_this_thread(owner: Any, name: str, instead: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    original, thread = getattr(owner, name), threading.get_ident()
    return mock.patch.object(
        owner, name, lambda *args, **kw: (instead if threading.get_ident() == thread else original)(*args, **kw)
    )


def _dense(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if is_tracing():
        return torch._ops.HigherOrderOperator.__call__(operator, *args, **kwargs)
    kernel = operator.py_kernels[DispatchKey.CompositeExplicitAutograd]
    # It asserts that no mode is active.
    with mock.patch.dict(vars(sys.modules[kernel.__module__]), _get_current_dispatch_mode=lambda: None):
        return kernel(*args, **kwargs)


def is_tracing() -> bool:
    """Whether tensors have no values now, or stand for batches, or kernels are recorded and not run."""
    kinds = torch._C._TorchDispatchModeKey
    return (
        any(torch._C._get_dispatch_mode(kind) for kind in (kinds.FAKE, kinds.PROXY, kinds.FUNCTIONAL))
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.compiler.is_exporting()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def world_size() -> int:
    """0 without a process group."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_distributed else 0


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_wanted(node: Any) -> bool:
    """Whether the backward pass that is running needs the gradient that goes to `node`."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # so it answers for a leaf that `torch.autograd.grad` was asked about
        return True


def next_node_number() -> int:
    """Autograd numbers the nodes of each thread as it makes them."""
    return int(torch.autograd._get_sequence_nr())


def versions_of(args: Sequence[Any]) -> list[int | None]:
    with torch._C.DisableTorchFunction():
        return [arg._version if isinstance(arg, Tensor) and not arg.is_inference() else None for arg in args]


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


at_end_of_backward = functools.partial(torch.autograd.Variable._execution_engine.queue_callback)
