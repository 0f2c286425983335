"""Lets a recipe be written as model code. `torch` and `F` here are stand-ins that add each call to the case.

Nothing tracks shapes, so the recipe itself has to make every call valid.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from fuzzer.model.case import Const, Data, Fill, Input, Layout, Ref
from fuzzer.model.operators import INFIX, PREFIX
from fuzzer.model.own_operators import OWN_OPERATORS, spelled
from fuzzer.model.vocabulary import ITEM_BYTES, TORCH_CONSTANTS
from fuzzer.sources import operands
from fuzzer.sources.builder import Builder

DEVICE = Const("device")


class Tensor:
    """A value of the case. Any method or Python operator on it adds that call."""

    def __init__(self, b: Builder, ref: Ref) -> None:
        self._b, self.ref = b, ref

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: call(self._b, f"Tensor.{name}", self, *args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return call(self._b, "operator.getitem", self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        call(self._b, "operator.setitem", self, index, value)

    def pieces(self, count: int) -> list[Any]:
        """Of a call that has several results."""
        return [Tensor(self._b, Ref(self.ref.name, index)) for index in range(count)]


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: call(args[0]._b, f"operator.{name}", *(args[::-1] if reflected else args))


for _name in (*INFIX, *PREFIX):
    setattr(Tensor, f"__{_name.strip('_')}__", _operator(_name))
    setattr(Tensor, f"__r{_name.strip('_')}__", _operator(_name, reflected=True))


class Namespace:
    """`torch`, `F` or `aten`."""

    def __init__(self, b: Builder, name: str) -> None:
        self._b, self._name = b, name

    def __getattr__(self, name: str) -> Any:
        if name in ITEM_BYTES or name in TORCH_CONSTANTS:
            return Const(name)
        return lambda *args, **kwargs: call(self._b, f"{self._name}.{name}", *args, **kwargs)


def modules(b: Builder) -> tuple[Any, Any]:
    """`torch` and `F`."""
    return Namespace(b, "torch"), Namespace(b, "F")


def call(b: Builder, op: str, *args: Any, **kwargs: Any) -> Any:
    return Tensor(b, Ref(b.call(op, args, kwargs).name))


def own_operator(b: Builder, name: str, *args: Any) -> Any:
    return Tensor(b, Ref(b.call(spelled(name), args, {}, OWN_OPERATORS[name].writes).name))


def tensor(b: Builder, *shape: int, dtype: str | None = None, weight: bool = False, positive: bool = False) -> Any:
    """An input, with the layouts and data that all recipes draw."""
    return Tensor(b, operands.tensor(b, shape, dtype, weight=weight, positive=positive).ref)


def plain(b: Builder, shape: Sequence[int], dtype: str | None = None, data: Data | None = None) -> Any:
    """A contiguous input with a storage of its own and no gradient, such as a buffer."""
    b.inputs.append(Input(f"x{len(b.inputs)}", Layout(tuple(shape)), dtype or b.dtype, data or Data()))
    return Tensor(b, Ref(b.inputs[-1].name))


def constant(b: Builder, shape: Sequence[int], dtype: str | None = None, data: Data | None = None) -> Any:
    """The same as a module holds it, so that freezing takes it for a constant."""
    value = plain(b, shape, dtype, data)
    b.inputs[-1] = replace(b.inputs[-1], parameter=b.setting.modules)
    return value


def indices(b: Builder, shape: Sequence[int], below: int) -> Any:
    return plain(b, shape, "int64", Data(Fill.INDEX, float(below)))


def sizes(b: Builder, count: int, largest: int = 9) -> list[int]:
    """Small and never 0. The mutator brings the others."""
    return [min(max(b.size(), 2), largest) for _ in range(count)]
