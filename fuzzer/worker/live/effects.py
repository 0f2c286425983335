"""What a call leaves behind, as a flat table: its result, and what it changed in the program."""

import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from fuzzer.worker.live.holders import ABSENT, ATOMS, holders_of
from fuzzer.worker.live.snapshot import MAX_OBJECTS, Slot, Snapshot, Unrepeatable
from fuzzer.worker.live.storages import storages_of
from oracles.observation import dense_parts

RESULT = "the result"
LENGTH = object()  # as a slot's key, it stands for the number of entries


@dataclass(frozen=True)
class Existing:
    """An object that the program had before the call."""

    identity: int


@dataclass
class Effects:
    """`values` has plain tensors, Python's atoms and Existing objects, by the expressions that give them.

    `roots` are the tensors through which a gradient may come in. `shared` has the labels of the results that lie in a
    storage which the program had before.
    """

    values: dict[str, Any] = field(default_factory=dict)
    roots: dict[str, Tensor] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, snapshot: Snapshot, result: Any, slots: Iterable[Slot], written: set[int]) -> "Effects":
        """Tensors in the `written` storages are copied, since those are about to be set back."""
        effects, slots = cls(), list(slots)
        contents = {holder: holder.read() for holder in {slot.holder for slot in slots}}
        state = [
            (
                len(contents[slot.holder]) if slot.key is LENGTH else contents[slot.holder].get(slot.key, ABSENT),
                slot.label,
            )
            for slot in slots
        ]
        for label, leaf in _leaves([(result, RESULT), *state], snapshot):
            if isinstance(leaf, Tensor):
                effects._add(label, leaf, snapshot, written)
            else:
                effects.values[label] = leaf
        return effects

    def _add(self, label: str, tensor: Tensor, snapshot: Snapshot, written: set[int]) -> None:
        if tensor.requires_grad:
            self.roots[label] = tensor
            if tensor._base is not None:  # once a view is updated in place, its gradient goes straight to its base
                self.roots[base_label(label, tensor._base)] = tensor._base
        for path, part in parts_of(tensor).items():
            storages = storages_of(part)
            if any(storage in snapshot.storages for storage in storages):
                self.shared.add(label + path)
            is_written = any(storage._cdata in written for storage in storages)
            self.values[label + path] = part.clone() if is_written else part


def base_label(label: str, base: Tensor) -> str:
    return f"the base of {label}, of shape {tuple(base.shape)}"


def parts_of(tensor: Tensor) -> dict[str, Tensor]:
    """A subclass may or may not have parts without elements, in which it keeps sizes."""
    if tensor.is_meta:
        return {}
    parts = dense_parts(tensor.detach())
    parts = {path: part for path, part in parts.items() if part.numel()} or parts
    return {"": next(iter(parts.values()))} if len(parts) == 1 else parts


def _leaves(values: list[tuple[Any, str]], snapshot: Snapshot) -> Iterator[tuple[str, Any]]:
    waiting, path, count = [(value, label, 0) for value, label in reversed(values)], list[int](), 0
    while waiting:
        value, label, depth = waiting.pop()
        del path[depth:]
        if (count := count + 1) > MAX_OBJECTS:
            raise Unrepeatable(f"it makes more than {MAX_OBJECTS} objects")
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, ATOMS):
            raise Unrepeatable("it computes with NumPy")
        if isinstance(value, (Tensor, *ATOMS)) or value is ABSENT:
            yield label, value
        elif id(value) in snapshot.objects and not isinstance(value, tuple):
            yield label, Existing(id(value))
        elif id(value) not in path and not isinstance(value, type | types.FunctionType):
            path.append(id(value))
            if isinstance(value, tuple | list | dict | set):
                yield f"len({label})", len(value)
            waiting += [(item, name, depth + 1) for item, name in reversed(list(_members(value, label)))]


def _members(value: Any, label: str) -> Iterator[tuple[Any, str]]:
    if isinstance(value, tuple):
        yield from ((item, f"{label}[{i}]") for i, item in enumerate(value))
    for holder in holders_of(value, label) if not isinstance(value, set) else ():
        yield from ((item, holder.label_of(key, i)) for i, (key, item) in enumerate(holder.read().items()))
