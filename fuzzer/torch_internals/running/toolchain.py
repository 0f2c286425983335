"""The compilers that Inductor calls: trial compilations, and what workers can safely share of their results."""

import ctypes
import hashlib
import itertools
import os
import socket
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch._inductor import codecache, config, cpp_builder, cpu_vec_isa, metrics
from torch.utils import cpp_extension
from torch.utils._filelock import FileLock

from fuzzer.torch_internals.hooking import hooks
from fuzzer.torch_internals.hooking.recording import Recording

_EXTENSION = """
#include <Python.h>
extern "C" int python_major() { return PY_MAJOR_VERSION; }
"""
_constants = itertools.count(2)


def build_extension() -> None:
    """Builds and loads a library with Inductor's compiler and flags. Without torch's headers, that is quick."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "trial.cpp")).write_text(_EXTENSION)
        builder = cpp_builder.CppBuilder("trial", str(source), cpp_builder.CppTorchOptions(), folder)
        builder.build()
        ctypes.CDLL(builder.get_target_file_path()).python_major()


class WrongResult(RuntimeError):
    pass


def compile_kernel(device: str) -> None:
    """Takes one addition through torch.compile, without the passes. Its constant is new, so no cache can answer."""
    constant, before = next(_constants), metrics.generated_kernel_count
    zeros = torch.zeros(64, device=device)
    torch._dynamo.reset()
    try:
        with config.patch(fx_graph_cache=False), hooks.recorded(Recording(only=frozenset(), lowers=True)):
            result = torch.compile(lambda x: x + constant, fullgraph=True, dynamic=False)(zeros)
    finally:
        torch._dynamo.reset()
    if metrics.generated_kernel_count == before:
        raise RuntimeError("torch.compile generated no kernel. Does an environment variable switch it off?")
    if result.tolist() != [constant] * len(zeros):
        raise WrongResult(f"the kernel for 0 + {constant} gives {result[0].item()}")


def share_headers(folder: Path) -> None:
    """torch takes a precompiled header for whole once its file exists, so here it gets its name only when it is."""
    codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = str(folder), str(folder / "locks")
    # The header is known by its command line, which should be the same for an overlay as for the torch below it.
    home = Path(cpp_extension._TORCH_PATH, "include").resolve().parent
    cpp_extension._TORCH_PATH, cpp_extension.TORCH_LIB_PATH = str(home), str(home / "lib")
    build = cpp_builder.CppBuilder.build

    def build_whole(builder: Any) -> None:
        target = builder.get_target_file_path()
        if not target.endswith((".gch", ".pch")):
            build(builder)
            return
        partial = Path(f"{target}.partial")  # torch holds a lock on the target
        command = builder.get_command_line().replace(target, str(partial))
        builder.get_command_line = lambda: command
        partial.unlink(missing_ok=True)
        try:
            build(builder)
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)

    cpp_builder.CppBuilder.build = build_whole


def share_isa_checks(folder: Path) -> None:
    """Before its first C++ kernel, torch builds and loads a trial for each vector ISA. Here one worker does for all.

    The widest ISA comes first, and a compiler that builds a trial for it builds that for the others too.
    """
    check, widths = cpu_vec_isa.VecISA.check_build, dict[str, int]()

    def check_once(isa: Any, code: str) -> bool:
        if widths.get(code, 0) >= isa.bit_width():
            return True
        subject = (socket.gethostname(), cpu_vec_isa._get_isa_dry_compile_fingerprint(isa.build_arch_flags()), code)
        passed = folder / f"isa-{hashlib.sha256(repr(subject).encode()).hexdigest()[:16]}"
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{passed}.lock"):
            if not passed.exists() and check(isa, code):
                passed.touch()
        if passed.exists():
            widths[code] = isa.bit_width()
        return passed.exists()

    cpu_vec_isa.VecISA.check_build = check_once
