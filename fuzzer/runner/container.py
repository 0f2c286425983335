"""The limits that Linux's control groups, of version 1 or 2, put on this process. Each is infinite if there is none.

A limit holds for all groups below it, so the tightest one between the process's own group and the root counts.
"""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def cores() -> float:
    return min(map(_cores_of, _groups("cpu")), default=math.inf)


def free_bytes() -> float:
    """The limit less what is in use. Cached files do not count, since the kernel drops them to make room."""
    return min(map(_free_in, _groups("memory")), default=math.inf)


def _cores_of(group: Path) -> float:
    words = _text(group / "cpu.max").split() or [_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    return int(words[0]) / int(words[1]) if words[0].isdigit() else math.inf


def _free_in(group: Path) -> float:
    counts = dict(line.split() for line in _text(group / "memory.stat").splitlines())
    if used := _text(group / "memory.current"):
        limits, prefix = [_text(group / "memory.max"), _text(group / "memory.high")], ""
    else:
        used, prefix = _text(group / "memory.usage_in_bytes") or "0", "total_"
        limits = [_text(group / "memory.limit_in_bytes"), counts.get("hierarchical_memory_limit", "")]
    limit = min((int(text) for text in limits if text.isdigit()), default=math.inf)
    cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return max(limit - int(used) + cached, 0)


def _groups(controller: str) -> Iterator[Path]:
    """The folder of the process's group, and of each above it that is mounted."""
    rows = (line.split(":", 2) for line in _text(ROOT / "proc/self/cgroup").splitlines())
    own = {name: PurePosixPath(path) for _, names, path in rows for name in names.split(",")}  # version 2 has no names
    for words in map(str.split, _text(ROOT / "proc/self/mountinfo").splitlines()):
        kind, mounted, top = words[words.index("-") + 1], words[3], ROOT / words[4].lstrip("/")
        if kind == "cgroup2" or (kind == "cgroup" and controller in words[-1].split(",")):
            group = own.get("" if kind == "cgroup2" else controller, PurePosixPath())
            below = group.relative_to(mounted) if group.is_relative_to(mounted) else PurePosixPath()
            yield from (top / level for level in (below, *below.parents))


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""
