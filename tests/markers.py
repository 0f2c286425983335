"""Markers to plant in weights and source files, and a search for them that undoes the usual encodings."""

import base64
import binascii
import codecs
import contextlib
import re
import struct
import warnings
import zlib

WEIGHT, WORD = 31337.125, "SECRET"
_FORMS = {
    "weight": (struct.pack("f", WEIGHT), struct.pack("d", WEIGHT), struct.pack(">d", WEIGHT), b"31337.", b"3.1337"),
    "source": (WORD.encode(),),
}


def leaks(folder, *left_out):
    """Which markers each file below `folder` holds, but for its parts named in `left_out`."""
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    assert paths
    found = {name: markers_in(path.read_bytes()) for name, path in paths.items() if name.split("/")[0] not in left_out}
    return {name: markers for name, markers in found.items() if markers}


def markers_in(data, depth=3):
    """A pickle holds strings and tensors as they are, and a float in big-endian order."""
    found = {name for name, forms in _FORMS.items() if any(form in data for form in forms)}
    for decoded in _decodings(data) if depth else ():
        found |= markers_in(decoded, depth - 1)
    return found


def _decodings(data):
    for run in re.findall(rb"[A-Za-z0-9+/]{8,}={0,2}", re.sub(rb'"\n\s*"', b"", data)):
        with contextlib.suppress(binascii.Error):
            yield base64.b64decode(run)
    for header in re.finditer(rb"\x1f\x8b|\x78[\x01\x5e\x9c\xda]", data):
        with contextlib.suppress(zlib.error):
            yield zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data[header.start() :])
    if b"\\" in data:
        with warnings.catch_warnings(action="ignore"):
            unescaped = codecs.decode(data, "unicode_escape", "ignore")
        yield unescaped.encode("latin-1", "ignore")
