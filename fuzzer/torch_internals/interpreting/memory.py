"""Stands between the interpreter and the tensors of one launch, and checks every address.

A pointer carries the number of its argument in its top bits, which no sane offset reaches. So an access is always
held against the tensor that it started from, wherever else it lands.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from triton._C.libtriton import interpreter as raw

from fuzzer.torch_internals.interpreting.conditions import Gap, OutOfBounds

Array = np.ndarray[Any, Any]
TAG_SHIFT = 52
# So many atomic operations in one block mean that it waits for a block which cannot run before it ends.
MAX_ATOMICS = 1 << 16


@dataclass(frozen=True)
class Buffer:
    """The bytes from `start` to `end` are those that a kernel may touch."""

    tensor: Tensor
    start: int
    end: int

    @classmethod
    def of(cls, tensor: Tensor, whole_storage: bool) -> "Buffer":
        if whole_storage:
            storage = tensor.untyped_storage()
            return cls(tensor, storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = tensor.data_ptr()
        return cls(tensor, start, start + (last + 1) * tensor.element_size() * bool(tensor.numel()))


class Site(NamedTuple):
    """A line of the kernel, and the argument that it reaches into."""

    line: int
    argument: int


class _Access(NamedTuple):
    block: int
    site: Site
    addresses: Array


class Memory:
    """It has the functions of the interpreter's own native module, and takes its place."""

    def __init__(self, buffers: dict[int, Buffer], kernel: CodeType, fill: int, outputs: Iterable[int]) -> None:
        """`outputs` are the arguments that it may write."""
        self._buffers, self._kernel, self._fill = buffers, kernel, fill
        self._storages = {i: buffer.tensor.untyped_storage().data_ptr() for i, buffer in buffers.items()}
        self._watched = {self._storages[i] for i in outputs}
        self._loads: defaultdict[int, list[_Access]] = defaultdict(list)
        self._stores: defaultdict[int, list[_Access]] = defaultdict(list)
        self._block = self._atomics = 0
        self.written: dict[int, Site] = {}
        self.loads_of_fill: dict[Site, None] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(raw, name)

    def pointer(self, argument: int) -> int:
        return (argument + 1 << TAG_SHIFT) + self._buffers[argument].tensor.data_ptr()

    def enter_block(self, block: int) -> None:
        self._block, self._atomics = block, 0

    def load(self, pointers: Array, mask: Array, other: Array, dtype: np.dtype[Any]) -> Array:
        addresses, mask, access = self._checked("load", pointers, mask, dtype.itemsize)
        values: Array = raw.load(addresses, mask, other, dtype)
        if access:
            if (storage := self._storages[access.site.argument]) in self._watched:
                self._loads[storage].append(access)
            filled = values.view(f"u{dtype.itemsize}") == int.from_bytes([self._fill] * dtype.itemsize)
            if filled.any() and (filled & mask).any():
                self.loads_of_fill[access.site] = None
        return values

    def store(self, pointers: Array, values: Array, mask: Array) -> None:
        addresses, mask, access = self._checked("store", pointers, mask, values.itemsize)
        if access:
            self._stores[self._storages[access.site.argument]].append(access)
            self.written[access.site.argument] = access.site
            raw.store(addresses, np.ascontiguousarray(values), mask)

    def atomic_rmw(self, operation: Any, pointers: Array, values: Array, mask: Array, order: Any) -> Any:
        addresses, mask = self.updating(pointers, mask, values.itemsize)
        return raw.atomic_rmw(operation, addresses, np.ascontiguousarray(values), mask, order)

    def atomic_cas(self, pointers: Array, expected: Array, values: Array, order: Any) -> Any:
        addresses, _ = self.updating(pointers, np.ones(pointers.shape, bool), values.itemsize)
        return raw.atomic_cas(addresses, expected, values, order)

    def updating(self, pointers: Array, mask: Array, size: int) -> tuple[Array, Array]:
        """The real addresses and the mask of an atomic operation, which conflicts with nothing."""
        addresses, mask, access = self._checked("atomic update", pointers, mask, size)
        self._atomics += 1
        if self._atomics > MAX_ATOMICS:
            raise Gap("a block that waits for a later one")
        if access:
            self.written[access.site.argument] = access.site
        return addresses, mask

    def conflicts(self) -> Iterator[Site]:
        """The stores to an element that another block loads or stores."""
        for storage, stores in self._stores.items():
            accesses = [*stores, *self._loads[storage]]
            if len({access.block for access in accesses}) < 2:
                continue
            first = min(int(access.addresses.min()) for access in stores)
            size = self._buffers[stores[0].site.argument].tensor.element_size()
            last = max(int(access.addresses.max()) for access in stores)
            writer = np.full((last - first) // size + 1, -1, np.int32)
            for position, access in enumerate(stores):
                writer[(access.addresses - first) // size] = position
            blocks = np.array([access.block for access in stores])
            for access in accesses:
                inside = access.addresses[(access.addresses >= first) & (access.addresses <= last)]
                writers = writer[(inside - first) // size]
                if len(others := writers[(writers >= 0) & (blocks[writers] != access.block)]):
                    yield stores[others[0]].site
                    break

    def _checked(self, verb: str, pointers: Array, mask: Any, size: int) -> tuple[Array, Array, _Access | None]:
        mask = np.ascontiguousarray(np.broadcast_to(np.asarray(mask, bool), pointers.shape))
        if not len(live := pointers[mask]):
            return pointers, mask, None
        low, high = int(live.min()), int(live.max())
        tags = [(end + (1 << TAG_SHIFT - 1)) >> TAG_SHIFT for end in (low, high)]
        known = [tag for tag in tags if tag - 1 in self._buffers]
        if not known or len(set(known)) > 1:
            raise Gap("a pointer that does not come from one argument")
        site, tag = Site(self._line(), known[0] - 1), known[0] << TAG_SHIFT
        buffer = self._buffers[site.argument]
        if low - tag < buffer.start or high - tag + size > buffer.end:
            address = (low if low - tag < buffer.start else high) - tag
            element, count = (address - buffer.start) // size, (buffer.end - buffer.start) // size
            first = (buffer.start - buffer.tensor.data_ptr()) // size
            message = f"an unmasked {verb} reaches element {element} of {count}"
            raise OutOfBounds(verb, message, site.argument, site.line, (first, first + count))
        return pointers - np.uint64(tag), mask, _Access(self._block, site, (live - np.uint64(tag)).view(np.int64))

    def _line(self) -> int:
        frame: FrameType | None = sys._getframe(3)
        while frame and frame.f_code is not self._kernel:
            frame = frame.f_back
        return frame.f_lineno if frame else self._kernel.co_firstlineno
