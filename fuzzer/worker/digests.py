"""Digests of torch's files, which tell an edited or rebuilt torch from another of the same version."""

import functools
import hashlib
import os
from pathlib import Path

# A binary may have gigabytes. Its build id lies at its start, and the sizes of its sections at its end.
SAMPLE_BYTES = 1 << 20
_CODE = (".py", ".jinja", ".so", ".dylib")
# Of the many headers, only Inductor's own are read.
_INDUCTOR_CODE = (*_CODE, ".h", ".cpp")


@functools.cache
def digests_of(package: Path) -> dict[str, str]:
    """By their paths from the package's name on."""
    digests = {}
    for folder, _, names in os.walk(package, followlinks=True):
        inner = os.path.relpath(folder, package.parent)
        for name in names:
            if name.endswith(_INDUCTOR_CODE if "inductor" in inner else _CODE) and not name.startswith("."):
                digests[os.path.join(inner, name)] = _digest(os.path.join(folder, name))
    return digests


def _digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest = hashlib.sha256(b"%d " % size + file.read(min(size, SAMPLE_BYTES)))
            file.seek(max(file.tell(), size - SAMPLE_BYTES))
            digest.update(file.read())
    except OSError:  # such as a link to a library that is not installed
        return ""
    return digest.hexdigest()[:16]
