"""One way to read and write whatever holds other objects in Python: containers, attributes, cells and globals."""

import collections
import functools
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Their objects belong to the compiler, to the test runner or to other threads.
_CLOSED = (
    "torch._", "torch.fx.graph.", "torch.fx.node.", "torch.fx.experimental.", "torch.export.", "torch.library.",
    "torch.distributed.distributed_c10d.", "torch.distributed.device_mesh.", "torch.utils.data.", "triton.", "sympy.",
    "_pytest.", "pluggy.", "unittest.", "fuzzer.", "logging.", "threading.", "queue.", "asyncio.", "concurrent.",
    "multiprocessing.", "typing.", "enum.", "weakref.", "contextlib.",
)  # fmt: skip
ATOMS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.layout)


@dataclass(eq=False)
class Holder:
    """`label` is an expression for its `owner`."""

    owner: Any
    label: str

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, contents: dict[Any, Any]) -> None:
        raise NotImplementedError

    def label_of(self, key: Any, position: int) -> str:
        return f"{self.label}[{key!r}]" if isinstance(key, str | int) else f"{self.label}[key {position}]"

    def put(self, contents: dict[Any, Any]) -> None:
        """Writes only if that changes anything."""
        now = self.read()
        if len(now) != len(contents) or not all(map(_is_same_item, now.items(), contents.items())):
            self.write(contents)


def _is_same_item(first: tuple[Any, Any], second: tuple[Any, Any]) -> bool:
    return first[1] is second[1] and (first[0] is second[0] or (type(first[0]) is int and first[0] == second[0]))


class Items(Holder):
    """It goes past the methods of a subclass, which may refuse changes."""

    def read(self) -> dict[Any, Any]:
        return dict(self._base.items(self.owner))

    def write(self, contents: dict[Any, Any]) -> None:
        if list(map(id, self._base.keys(self.owner))) != list(map(id, contents)):
            self._base.clear(self.owner)
        for key, value in contents.items():
            self._base.__setitem__(self.owner, key, value)

    @property
    def _base(self) -> Any:
        return collections.OrderedDict if isinstance(self.owner, collections.OrderedDict) else dict


class Attributes(Items):
    """Its owner is an object's `__dict__`, or one of the tables in which a module has its members."""

    def label_of(self, key: Any, position: int) -> str:
        return self.label if key in ("_parameters", "_buffers", "_modules") else f"{self.label}.{key}"


class Elements(Holder):
    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.owner))

    def write(self, contents: dict[Any, Any]) -> None:
        self.owner.clear()
        self.owner.extend(contents.values())


class Members(Holder):
    def read(self) -> dict[Any, Any]:
        return dict.fromkeys(self.owner)

    def write(self, contents: dict[Any, Any]) -> None:
        self.owner.clear()
        self.owner.update(contents)


@dataclass(eq=False)
class Names(Holder):
    """Some attributes of a class, a module or an object with slots, or some globals. They need not exist."""

    names: tuple[str, ...]

    def read(self) -> dict[Any, Any]:
        if isinstance(self.owner, dict | type):
            space = self.owner if isinstance(self.owner, dict) else vars(self.owner)
            return {name: space[name] for name in self.names if name in space}
        return {name: value for name in self.names if (value := _attribute(self.owner, name)) is not ABSENT}

    def write(self, contents: dict[Any, Any]) -> None:
        now, base = self.read(), next(kind for kind in (dict, type, object) if isinstance(self.owner, kind))
        assign, delete = (f"__{verb}{'item' if base is dict else 'attr'}__" for verb in ("set", "del"))
        for name in now.keys() - contents.keys():
            getattr(base, delete)(self.owner, name)
        for name in (name for name, value in contents.items() if now.get(name, ABSENT) is not value):
            getattr(base, assign)(self.owner, name, contents[name])

    def label_of(self, key: Any, position: int) -> str:
        return self.label if key == "cell_contents" else f"{self.label}.{key}".lstrip(".")


class Gradient(Holder):
    def read(self) -> dict[Any, Any]:
        return {"grad": self.owner.grad}

    def write(self, contents: dict[Any, Any]) -> None:
        self.owner.grad = contents["grad"]

    def label_of(self, key: Any, position: int) -> str:
        return f"{self.label}.grad"


ABSENT = object()


def _attribute(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # the latter for an empty cell
        return ABSENT


def holders_of(value: Any, label: str) -> Iterator[Holder]:
    kind: Any = type(value)
    if issubclass(kind, type):
        if not is_library(value.__module__):
            yield Names(value, value.__name__, tuple(vars(value)))
        return
    if issubclass(kind, types.ModuleType) or _is_closed(kind):
        return
    for bases, holder in ((dict, Items), (list | collections.deque, Elements), (set, Members)):
        if issubclass(kind, bases):
            yield holder(value, label)
    if issubclass(kind, Tensor) and value.is_leaf:
        yield Gradient(value, label)
    if kind is types.CellType:
        yield Names(value, label, ("cell_contents",))
    if slots := _slots_of(kind):
        yield Names(value, label, slots)
    if isinstance(attributes := _attribute(value, "__dict__"), dict):
        yield Attributes(attributes, label)


def fixed_parts(value: Any, label: str) -> Iterator[tuple[Any, str]]:
    """What it refers to for good."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        yield from ((item, f"{label}[{i}]") for i, item in enumerate(value))
    elif kind is types.FunctionType:
        if not str(value.__module__).startswith(("torch._dynamo.eval_frame", "fuzzer.")):
            yield from zip(value.__closure__ or (), value.__code__.co_freevars, strict=True)
        yield from ((item, label) for item in (value.__defaults__, value.__kwdefaults__))
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from ((value.__self__, "self"), (getattr(value, "__func__", None), label))
    elif issubclass(kind, functools.partial):
        yield from ((item, label) for item in (value.func, value.args, value.keywords))
    elif issubclass(kind, type):
        yield from ((base, label) for base in value.__mro__[1:])
    if not is_library(kind.__module__):
        yield kind, label


@functools.lru_cache(4096)
def is_library(module: str | None) -> bool:
    """Whether it is a part of Python or of torch, whose globals are no state of the program."""
    root = str(module).partition(".")[0]
    if root in sys.stdlib_module_names:  # a user's file may have such a name
        return (getattr(sys.modules.get(root), "__file__", None) or sys.base_prefix).startswith(sys.base_prefix)
    return root in ("torch", "triton", "numpy", "sympy", "fuzzer", "oracles", "typing_extensions", "_pytest")


@functools.lru_cache(4096)
def _is_closed(kind: type) -> bool:
    return not issubclass(kind, Tensor | torch.nn.Module) and f"{kind.__module__}.".startswith(_CLOSED)


@functools.lru_cache(4096)
def _slots_of(kind: type) -> tuple[str, ...]:
    own = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(k for base in own for k, v in vars(base).items() if isinstance(v, types.MemberDescriptorType))
