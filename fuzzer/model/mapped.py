"""Captured data that lies in a file, so that a model's weights are in memory once, however many processes use them.

It is a memoryview, which JSON and comparisons treat as bytes. Between processes only the file's name is sent.
"""

import copyreg
import hashlib
import mmap
import weakref
from pathlib import Path
from typing import Any, cast

# Each mapping holds a file descriptor, so less data than this is simply copied.
LEAST_BYTES = 1 << 20

_open = weakref.WeakValueDictionary[Path, memoryview]()


class _Mapping(mmap.mmap):
    path: Path


def stored(data: bytes, folder: Path | None) -> bytes:
    """`folder` has to outlast all that use the result. Without one, the data stays as it is."""
    if folder is None or len(data) < LEAST_BYTES:
        return data
    path = folder / hashlib.sha256(data).hexdigest()
    if not path.exists():
        path.write_bytes(data)
    return cast(bytes, _view_of(path))


def file_of(data: bytes) -> Path | None:
    mapping = getattr(data, "obj", None)
    return mapping.path if isinstance(mapping, _Mapping) else None


def _view_of(path: Path) -> memoryview:
    if (view := _open.get(path)) is None:
        with path.open("rb") as file:
            mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.path = path
        view = _open[path] = memoryview(mapping)
    return view


def _pickled(view: memoryview) -> tuple[Any, ...]:
    if not isinstance(view.obj, _Mapping):
        raise TypeError("cannot pickle a memoryview")
    return _view_of, (view.obj.path,)


copyreg.pickle(memoryview, _pickled)
