"""Reading and writing the versioned JSON files that users keep."""

import codecs
import os
from pathlib import Path
from typing import Any

import msgspec

from fuzzer.model.errors import InputError

MAX_FILE_BYTES = 1 << 30
MAX_NESTING = 40
PARTIAL = ".partial"


def read_document(path: Path, what: str, newest_format: int) -> dict[str, Any]:
    """The JSON object in `path`, whose `format` is one that this release reads."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: not a regular file, so not a {what}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB for a {what}")
        raw = path.read_bytes()
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raw = raw.decode("utf-16").encode()
        document = msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8))
    except OSError as error:
        raise InputError(f"{path}: cannot read the {what}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"{path}: not a {what}: {error if raw.strip() else 'the file is empty'}") from None
    except RecursionError:
        raise _too_deep(path) from None
    if _nesting(document) > MAX_NESTING:
        raise _too_deep(path)
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: not a {what}: it has no 'format' number")
    if version > newest_format:
        raise InputError(
            f"{path}: format {version} is newer than this release reads ({newest_format}); upgrade fusefuzz"
        )
    return dict(document)


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old content whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_document(path: Path, document: Any) -> None:
    write_text(path, msgspec.json.format(msgspec.json.encode(document)).decode() + "\n")


def by_lines(document: dict[str, Any]) -> str:
    """JSON with a line for each field and for each object in a list, so that it diffs well."""

    def spelled(value: Any, indent: str) -> str:
        inner = indent + "  "
        if isinstance(value, dict) and (value is document or "nodes" in value):
            lines = [f'{inner}"{key}": {spelled(item, inner)}' for key, item in value.items()]
            return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
        if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(inner + spelled(item, inner) for item in value) + f"\n{indent}]"
        return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()

    return spelled(document, "") + "\n"


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path}: nested deeper than the limit of {MAX_NESTING} levels")


def _nesting(document: Any) -> int:
    depth, level = 0, [document]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
