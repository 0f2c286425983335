"""Limits, read from folders that stand for /proc and /sys."""

import math

import pytest

from fuzzer.runner import container

DISK = "20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
V2 = DISK + "30 20 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = DISK + (
    "31 20 0:27 {top} /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 20 0:28 {top} /cg/memory rw - cgroup cgroup rw,memory\n"
    "33 20 0:29 / /cg/unified rw - cgroup2 cgroup2 rw\n"
)
V1_GROUPS = "5:cpuset:/\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/\n"
NO_LIMIT = 2**63 - 4096


def v1(group, quota, limit, stat=""):
    cpu, memory = f"cpu,cpuacct/{group}/cpu", f"memory/{group}/memory"
    return {
        f"{cpu}.cfs_quota_us": quota,
        f"{cpu}.cfs_period_us": 100_000,
        f"{memory}.limit_in_bytes": limit,
        f"{memory}.usage_in_bytes": 400,
        f"{memory}.stat": f"inactive_file 1\ntotal_inactive_file 100\n{stat}",
    }


def v2(group, quota, limit, used=400, high="max"):
    stat = "anon 300\nfile 150\nshmem 50\nactive_file 40\ninactive_file 60"
    files = {"cpu.max": f"{quota} 100000", "memory.max": limit, "memory.high": high, "memory.current": used}
    return {f"{group}/{name}": text for name, text in (files | {"memory.stat": stat}).items()}


TREES = {
    "none": ("", "", {}, math.inf, math.inf),
    "v2 unlimited": (V2, "0::/a", v2("a", "max", "max"), math.inf, math.inf),
    "v2 own namespace": (V2, "0::/", v2(".", 150_000, 1000), 1.5, 700),
    "v2 nested": (V2, "0::/pod/a", v2("pod", 200_000, 2000, 1900) | v2("pod/a", "max", 1000), 2, 200),
    "v2 throttled": (V2, "0::/a", v2("a", "max", "max", high=800), math.inf, 500),
    "v2 over its limit": (V2, "0::/a", v2("a", "max", 100), math.inf, 0),
    "v1 unlimited": (V1.format(top="/"), V1_GROUPS, v1("docker/a", -1, NO_LIMIT), math.inf, NO_LIMIT - 300),
    "v1 own mount": (V1.format(top="/docker/a"), V1_GROUPS, v1(".", 50_000, 1000), 0.5, 700),
    "v1 nested": (V1.format(top="/"), V1_GROUPS, v1("docker", 300_000, 900) | v1("docker/a", -1, 1000), 3, 600),
    "v1 hidden parent": (
        V1.format(top="/docker/a"),
        V1_GROUPS,
        v1(".", -1, NO_LIMIT, "hierarchical_memory_limit 500"),
        math.inf,
        200,
    ),
}


@pytest.mark.parametrize(("mounts", "groups", "files", "cores", "free"), TREES.values(), ids=TREES)
def test_the_tightest_limit_above_the_process_counts(tmp_path, monkeypatch, mounts, groups, files, cores, free):
    tree = {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups} if mounts else {}
    for name, text in (tree | {f"cg/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{str(text).strip()}\n")
    monkeypatch.setattr(container, "ROOT", tmp_path)
    assert (container.cores(), container.free_bytes()) == (cores, free)
