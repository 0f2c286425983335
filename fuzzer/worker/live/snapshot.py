"""The state of a program before a call, as far as the call can reach it, and the way back to that state."""

import collections
import contextlib
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.torch_internals.capturing.eager_state import Switches, unobserved
from fuzzer.worker.live.holders import ATOMS, Attributes, Holder, Names, fixed_parts, holders_of, is_library
from fuzzer.worker.live.storages import Storages, storages_of

MAX_OBJECTS = 300_000


class Unrepeatable(BaseException):
    """The function cannot be run an extra time without a trace. No `except Exception` of the program catches this."""


@dataclass(frozen=True)
class Slot:
    holder: Holder
    key: Any
    label: str


@dataclass(frozen=True)
class HeldTensor:
    """`data` is a view of what the tensor was, and `edge` is where autograd took its gradient."""

    tensor: Tensor
    data: Tensor
    requires_grad: bool
    edge: tuple[Any, int] | None
    label: str

    @property
    def is_weight(self) -> bool:
        return isinstance(self.tensor, torch.nn.Parameter) or (self.requires_grad and self.edge is None)


class Snapshot:
    """It starts from the function and its arguments. Globals are added when eager comes to code that names them."""

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str], switches: Switches
    ) -> None:
        """`names` are those of the positional arguments."""
        self.function, self.switches, self.storages = function, switches, Storages()
        self.contents: dict[Holder, dict[Any, Any]] = {}
        self.tensors: dict[int, HeldTensor] = {}
        self.generators: list[tuple[torch.Generator, Tensor]] = []
        self.keys: set[int] = set()
        self.objects: dict[int, Any] = {}
        self._spaces: list[tuple[dict[str, Any], str]] = []
        self._names: set[tuple[int, str]] = set()
        self._codes: set[types.CodeType] = set()
        self._count = len(args)
        self._arguments = dict(zip(names, args, strict=True)) | kwargs
        self._hold([Names(self._arguments, "", tuple(self._arguments))], [])
        self.own = len(self.contents)  # the holders from here on outlast the arguments
        self._hold([], [(function, "self"), (switches.function_modes, "the modes")])

    def call(self) -> Any:
        items = list(self._arguments.items())
        return self.function(*(value for _, value in items[: self._count]), **dict(items[self._count :]))

    def hold_globals(self, frame: types.FrameType) -> list[Holder]:
        """Those that the frame's code names, also as attributes of modules. Gives the holders that are new."""
        code, count = frame.f_code, len(self.contents)
        if code in self._codes:
            return []
        self._codes.add(code)
        for module in filter(None, map(sys.modules.get, code.co_names)):
            self._hold([], [(module, "")])
        self._hold_names(frame.f_globals, "", code.co_names)
        for space, label in self._spaces:  # the list grows meanwhile
            self._hold_names(space, label, tuple(name for name in code.co_names if name in space))
        return list(self.contents)[count:]

    def _hold_names(self, space: dict[str, Any], label: str, names: tuple[str, ...]) -> None:
        if new := tuple(name for name in names if (id(space), name) not in self._names):
            self._names.update((id(space), name) for name in new)
            self._hold([Names(space, label, new)], [])

    def _hold(self, holders: list[Holder], values: list[tuple[Any, str]]) -> None:
        waiting = collections.deque(values)
        with torch._C.DisableTorchFunction():
            while holders or waiting:
                for holder in holders:
                    self.contents[holder] = contents = holder.read()
                    self.keys.update(id(key) for key in contents if isinstance(key, Tensor))
                    inner = ((i, k, v) for i, (k, v) in enumerate(contents.items()) if type(v) not in ATOMS)
                    waiting.extend((value, holder.label_of(key, i)) for i, key, value in inner)
                    waiting.extend((key, holder.label) for key in contents if type(key) not in ATOMS)
                    if isinstance(holder, Attributes) and "_modules" in contents:
                        self._hold_members(holder, contents)
                holders = self._visit(*waiting.popleft(), waiting) if waiting else []

    def _hold_members(self, module: Holder, attributes: dict[str, Any]) -> None:
        for table in map(attributes.get, ("_parameters", "_buffers", "_modules")):
            if isinstance(table, dict) and id(table) not in self.objects:
                self.objects[id(table)] = table
                self._hold([Attributes(table, module.label)], [])

    def _visit(self, value: Any, label: str, waiting: collections.deque[tuple[Any, str]]) -> list[Holder]:
        kind = type(value)
        if kind in ATOMS or id(value) in self.objects:
            return []
        self.objects[id(value)] = value
        if len(self.objects) > MAX_OBJECTS:
            raise Unrepeatable(f"it can reach more than {MAX_OBJECTS} objects")
        if reason := _why_unrepeatable(value):
            raise Unrepeatable(f"it can reach `{label}`, {reason}")
        if issubclass(kind, Tensor):
            self._hold_tensor(value, label)
        elif kind is torch.Generator:
            self.generators.append((value, value.get_state()))
        elif issubclass(kind, types.ModuleType) and not is_library(value.__name__):
            self._spaces.append((vars(value), value.__name__))
        waiting.extend(fixed_parts(value, label))
        return list(holders_of(value, label))

    def _hold_tensor(self, tensor: Tensor, label: str) -> None:
        with unobserved():
            data = tensor.data if type(tensor) in (Tensor, torch.nn.Parameter) else tensor
        edge = None if tensor.is_leaf else (tensor.grad_fn, tensor.output_nr)
        self.tensors[id(tensor)] = held = HeldTensor(tensor, data, tensor.requires_grad, edge, label)
        for storage in storages_of(tensor):
            self.storages.keep(storage, held.is_weight)

    def slots(self) -> Iterator[tuple[Slot, Any]]:
        """Each with what it held."""
        for holder, contents in self.contents.items():
            for position, (key, value) in enumerate(contents.items()):
                if isinstance(value, Tensor | tuple):
                    yield Slot(holder, key, holder.label_of(key, position)), value

    def restore(self) -> None:
        with torch._C.DisableTorchFunction():
            for held in self.tensors.values():
                if held.is_weight:
                    _set_data(held.tensor, held.data, held.requires_grad)
            for holder, contents in self.contents.items():
                holder.put(contents)
        for generator, state in self.generators:
            generator.set_state(state)
        self.storages.restore()

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Inside, the program is as it was before the call. Afterwards it is as it is now."""
        with unobserved():
            contents = {holder: holder.read() for holder in self.contents}
            weights = [held for held in self.tensors.values() if held.is_weight]
            data = [
                (h.tensor, h.data if h.data is h.tensor else h.tensor.data, h.tensor.requires_grad) for h in weights
            ]
        generators = [(generator, generator.get_state()) for generator, _ in self.generators]
        with self.storages.as_before():
            try:
                self.restore()
                yield
            finally:
                with torch._C.DisableTorchFunction():
                    for each in data:
                        _set_data(*each)
                    for holder, later in contents.items():
                        holder.put(later)
                for generator, state in generators:
                    generator.set_state(state)


def _set_data(tensor: Tensor, data: Tensor, requires_grad: bool) -> None:
    with unobserved():
        if data is not tensor and geometry(tensor) != geometry(data):
            tensor.data = data
        if tensor.requires_grad != requires_grad and tensor.is_leaf:
            tensor.requires_grad_(requires_grad)


def geometry(tensor: Tensor) -> object:
    """Equal for two tensors that have the same elements in the same places."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return tensor.untyped_storage()._cdata, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _why_unrepeatable(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return "a NumPy array"
    if hasattr(kind, "__next__"):
        return "a file or an iterator"
    if issubclass(kind, torch.nn.Module):
        if kind.__name__ == "DistributedDataParallel" or any("fsdp" in base.__module__ for base in kind.__mro__):
            return "which talks to other processes"
        if "_initialize_hook" in vars(value):
            return "which makes its weights when it is first called"
    return None
