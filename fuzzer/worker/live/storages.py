"""What the storages that a call can reach held before it."""

import contextlib
import ctypes
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass
from torch.utils._pytree import tree_leaves

from fuzzer.torch_internals.capturing.eager_state import unobserved
from oracles.observation import dense_parts

# Past this, a storage is copied only once eager is seen to write to it.
COPIED_BYTES = 64 << 20


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """Those that hold its values now. An output of a CUDA graph that has run again has none."""
    if is_traceable_wrapper_subclass(tensor):
        return [storage for part in dense_parts(tensor).values() for storage in storages_of(part)]
    try:
        with unobserved():
            storage = (tensor if tensor.layout is torch.strided else tensor._values()).untyped_storage()
            return [storage] if storage.data_ptr() else []
    except (RuntimeError, NotImplementedError):
        return []


def fresh(args: Sequence[Any], stays: Callable[[int, Tensor], bool]) -> list[Any]:
    """Leaves that share storages as the arguments do. What `stays`, by its position, keeps its storage."""
    copies: dict[int, UntypedStorage] = {}

    def copied(tensor: Tensor) -> Tensor:
        if is_traceable_wrapper_subclass(tensor):
            return transform_subclass(tensor, lambda _, part: copied(part) if isinstance(part, Tensor) else part)
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return tensor.clone()
        if (storage := tensor.untyped_storage())._cdata not in copies:
            copies[storage._cdata] = storage.clone()
        return tensor.new_empty(0).set_(copies[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())

    def leaf(position: int, tensor: Tensor) -> Tensor:
        copy = tensor.detach() if stays(position, tensor) else copied(tensor.detach())
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(copy, tensor.requires_grad)
        return copy.requires_grad_(tensor.requires_grad)

    return [leaf(i, arg) if isinstance(arg, Tensor) else arg for i, arg in enumerate(args)]


@dataclass
class _Kept:
    storage: UntypedStorage
    checksum: int
    copy: UntypedStorage | None = None


class Storages:
    """Each has a checksum, and those that may change have a copy."""

    def __init__(self) -> None:
        self._kept: dict[int, _Kept] = {}
        self._room = COPIED_BYTES

    def __contains__(self, storage: UntypedStorage) -> bool:
        return storage._cdata in self._kept

    def keep(self, storage: UntypedStorage, is_weight: bool) -> None:
        if storage not in self:
            self._kept[storage._cdata] = _Kept(storage, _checksum(storage))
            if not is_weight and storage.nbytes() <= self._room:
                self._room -= storage.nbytes()
                self.copy(storage)

    def copy(self, storage: UntypedStorage) -> None:
        """Before it is written to."""
        self.keep(storage, is_weight=True)
        if (kept := self._kept[storage._cdata]).copy is None:
            with unobserved():
                kept.copy = storage.clone()

    def copy_all(self) -> None:
        for kept in self._kept.values():
            self.copy(kept.storage)

    def changed(self) -> set[int]:
        return {key for key, kept in self._kept.items() if _is_usable(kept) and _has_changed(kept)}

    def can_restore(self, keys: set[int]) -> bool:
        return all(self._kept[key].copy is not None for key in keys)

    def restore(self) -> None:
        for kept in self._kept.values():
            if kept.copy is not None and _is_usable(kept) and _has_changed(kept):
                _assign(kept.storage, kept.copy)

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        changed = (kept for kept in self._kept.values() if kept.copy is not None and _is_usable(kept))
        with unobserved():
            later = [(kept.storage, kept.storage.clone()) for kept in changed if _has_changed(kept)]
        self.restore()
        try:
            yield
        finally:
            for storage, contents in later:
                _assign(storage, contents)


class EarlierResults:
    """The storages that one function's last judged call gave, while they live. CUDA graphs may reuse theirs."""

    def __init__(self) -> None:
        self._storages: list[weakref.ref[UntypedStorage]] = []
        self._checksums: list[int] = []

    def note(self, result: Any) -> None:
        tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_cpu)
        self._storages = [weakref.ref(storage) for tensor in tensors for storage in storages_of(tensor)]

    def before_call(self) -> None:
        self._checksums = [0 if (storage := each()) is None else _checksum(storage) for each in self._storages]

    def were_overwritten(self, result: Any, judged: Storages) -> bool:
        """By a call that gave them again. Those that it can reach are `judged` as its other effects are."""
        earlier = [(each(), checksum) for each, checksum in zip(self._storages, self._checksums, strict=False)]
        self.note(result)
        again = {storage._cdata for each in self._storages if (storage := each()) is not None and storage not in judged}
        return any(old is not None and old._cdata in again and _checksum(old) != checksum for old, checksum in earlier)


def _is_usable(kept: _Kept) -> bool:
    try:
        return bool(kept.storage.data_ptr())
    except RuntimeError:
        return False


def _has_changed(kept: _Kept) -> bool:
    if kept.copy is None:
        return _checksum(kept.storage) != kept.checksum
    with unobserved():
        return not torch.equal(_as_bytes(kept.storage), _as_bytes(kept.copy))


def _assign(storage: UntypedStorage, contents: UntypedStorage) -> None:
    with unobserved():
        if storage.nbytes() != contents.nbytes():
            storage.resize_(contents.nbytes())
        storage.copy_(contents)


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _checksum(storage: UntypedStorage) -> int:
    """On a GPU it is of its words, by their place in a run of 61, so that moving them also shows."""
    if storage.device.type == "cpu":
        return zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
    with unobserved():
        data, run = _as_bytes(storage), 61 * 8
        whole = len(data) // run * run if storage.data_ptr() % 8 == 0 else 0
        sums = data[:whole].view(torch.int64).view(-1, 61).sum(0).tolist() if whole else []
        return hash((*sums, *data[whole:].tolist()))
