"""Which calls are judged: the first ones, ever fewer of the later ones, and each whose values are of a new kind."""

import collections
import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fuzzer.torch_internals.capturing.eager_state import unobserved
from fuzzer.worker.live.holders import ATOMS, Items, Names
from fuzzer.worker.live.snapshot import Snapshot
from oracles.pieces import computable

FIRST_CALLS, GROWTH = 16, 1.25
# Once one argument has had so many values, only a value of a new class counts as new.
DISTINCT_VALUES = 48
MAX_WATCHED_SCALARS = 5000


class Sampler:
    def __init__(self) -> None:
        self._calls = self._next = 0
        self._values = collections.defaultdict[Hashable, set[Hashable]](set)
        self._classes: set[Hashable] = set()
        self._scalars: list[tuple[dict[Any, Any], Any, Any]] = []
        self._tables: list[tuple[dict[Any, Any], int]] = []

    def is_due(self) -> bool:
        """Counts a call."""
        self._calls += 1
        if self._calls < self._next:
            return False
        self._next = 0 if self._calls < FIRST_CALLS else math.ceil(self._calls * GROWTH)
        return True

    def take_next(self) -> None:
        self._next = 0

    def is_new(self, arguments: Any) -> bool:
        """Remembers the arguments too."""
        features = [*_features(arguments), *self._changes()]
        return any([self._is_new(place, value) for place, value in features])  # noqa: C419 (all are remembered)

    def watch(self, snapshot: Snapshot) -> None:
        """From now on, a change to a global or an attribute that the function can reach is also something new."""
        self._scalars, self._tables = [], []
        for holder, contents in list(snapshot.contents.items())[snapshot.own :]:
            if isinstance(holder, Items | Names) and isinstance(holder.owner, dict):
                self._scalars += [(holder.owner, key, value) for key, value in contents.items() if type(value) in ATOMS]
                if holder.label.endswith(("forward_hooks", "forward_pre_hooks", "backward_hooks")):
                    self._tables.append((holder.owner, len(contents)))
        del self._scalars[MAX_WATCHED_SCALARS:]

    def _changes(self) -> Iterator[tuple[Hashable, Any]]:
        for table, key, value in self._scalars:
            if (now := dict.get(table, key)) is not value:
                yield (id(table), key), now if type(now) in ATOMS else type(now)
        yield from ((id(table), len(table)) for table, size in self._tables if len(table) != size)

    def _is_new(self, place: Hashable, value: Any) -> bool:
        kind, values = (place, _class_of(value)), self._values[place]
        is_new = kind not in self._classes
        self._classes.add(kind)
        if value == value and value not in values and len(values) < DISTINCT_VALUES:
            values.add(value)
            return True
        return is_new


def _features(arguments: Any) -> Iterator[tuple[Hashable, Any]]:
    for position, leaf in enumerate(tree_leaves(arguments)):
        if type(leaf) in ATOMS:
            yield position, leaf
        elif type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested and not leaf.is_meta:
            order = tuple(sorted(range(leaf.dim()), key=leaf.stride().__getitem__))
            yield (position, "kind"), (leaf.dtype, leaf.requires_grad, order, leaf.storage_offset() % 16 == 0)
            yield from (((position, dim), size) for dim, size in enumerate(leaf.shape))
            if leaf.numel() and not (leaf.is_complex() or leaf.is_quantized):
                yield (position, "values"), _range_of(leaf)


def _range_of(tensor: Tensor) -> Hashable:
    """A float that Dynamo has wrapped is itself."""
    try:
        with unobserved():
            low, high = (end.item() for end in computable(tensor.detach()).aminmax())
    except (RuntimeError, NotImplementedError):  # for a rare dtype
        return None
    if not tensor.dim() and tensor.dtype is torch.float64:
        return low
    if not (math.isfinite(low) and math.isfinite(high)):
        return str(low if not math.isfinite(low) else ""), str(high if not math.isfinite(high) else "")
    return low < 0, low == high == 0, math.frexp(max(-low, high))[1] // 4


def _class_of(value: Any) -> Hashable:
    if type(value) is float:
        return (value > 0, value == 0, math.frexp(value)[1] // 2) if math.isfinite(value) else str(value)
    if type(value) is int:
        return value > 0, value.bit_length(), value % 16 == 0
    return value if isinstance(value, tuple) else type(value).__name__
