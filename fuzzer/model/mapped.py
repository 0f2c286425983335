"""Captured data that lies in a file, so that a model's weights are in memory once, however many processes use them.

It is a memoryview, which JSON and comparisons treat as bytes. Between processes only its place is sent.
The file has no name in any folder, so it goes with the process that made it, even if that is killed.
"""

import contextlib
import copyreg
import fcntl
import hashlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

# Each mapping holds a file descriptor, so less data than this is simply copied.
LEAST_BYTES = 1 << 20


class _Extent(NamedTuple):
    path: Path
    offset: int
    size: int
    digest: bytes

    def mapping(self, access: int) -> "_Mapping":
        with self.path.open("rb") as file:
            mapping = _Mapping(file.fileno(), self.size, access=access, offset=self.offset)
        mapping.extent = self
        return mapping


class _Mapping(mmap.mmap):
    extent: _Extent


_open = weakref.WeakValueDictionary[_Extent, memoryview]()


class DataFile:
    def __init__(self, path: Path) -> None:
        self._path, self._extents = path, dict[bytes, _Extent]()

    def stored(self, data: Any) -> bytes:
        """For anything with the buffer protocol."""
        if len(data) < LEAST_BYTES:
            return bytes(data)
        if (digest := hashlib.sha256(data).digest()) not in self._extents:
            with self._path.open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # a script's ranks share it
                file.write(bytes(-file.seek(0, os.SEEK_END) % mmap.ALLOCATIONGRANULARITY))
                extent = _Extent(self._path, file.tell(), len(data), digest)
                file.write(data)
            self._extents[digest] = extent
        return cast(bytes, _view_of(self._extents[digest]))


@contextlib.contextmanager
def data_file() -> Iterator[DataFile | None]:
    """It has to outlast all that use its data. None on a system where no other process could open it."""
    with tempfile.TemporaryFile() as file:
        path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        yield DataFile(path) if path.exists() else None


def writable(data: bytes) -> mmap.mmap | None:
    """If `data` lies in a file, a copy for which only the pages that are written to take memory."""
    mapping = getattr(data, "obj", None)
    return mapping.extent.mapping(mmap.ACCESS_COPY) if isinstance(mapping, _Mapping) else None


def _view_of(extent: _Extent) -> memoryview:
    if (view := _open.get(extent)) is None:
        view = _open[extent] = memoryview(extent.mapping(mmap.ACCESS_READ))
    return view


def _pickled(view: memoryview) -> tuple[Any, ...]:
    if not isinstance(view.obj, _Mapping):
        raise TypeError("cannot pickle a memoryview")
    return _view_of, (view.obj.extent,)


copyreg.pickle(memoryview, _pickled)
