"""Proves that this machine can compile, or says why it cannot."""

import contextlib
import functools
import os
import re
import shutil
import socket
import tempfile
from pathlib import Path

from torch._inductor.exc import InvalidCxxCompiler

from fuzzer.model.errors import InputError
from fuzzer.model.requests import ProveToolchain
from fuzzer.model.vocabulary import FAKE_CUDA, is_gpu
from fuzzer.torch_internals.interpreting.conditions import OutOfBounds
from fuzzer.torch_internals.running import fake_cuda, toolchain
from oracles.differential import describe, root_cause

# Less than any compilation needs: the C++ header alone is about 150 MB once gcc has precompiled it.
LEAST_FREE_BYTES = 32 << 20
_COMPLAINT = re.compile(r"^.*\b(?:error:|cannot find ).*$", re.MULTILINE)


def prove(request: ProveToolchain) -> None:
    _require_room()
    try:
        if request.afresh:
            _compile_kernel(request.device)
        else:
            _prove_once(request.device)
    except Exception as error:
        raise InputError(_problem(request.device, error)) from None


@functools.cache
def _prove_once(device: str) -> None:
    if device == "cpu":
        toolchain.build_extension()
    else:
        _compile_kernel(device)


def _compile_kernel(device: str) -> None:
    if device != FAKE_CUDA:
        toolchain.compile_kernel(device)
        return
    from fuzzer.torch_internals.interpreting.compiling import interpreted  # it needs Triton

    # A kernel that runs and is wrong is for the cases to show.
    with fake_cuda.pretending(), interpreted(), contextlib.suppress(toolchain.WrongResult, OutOfBounds):
        toolchain.compile_kernel("cpu")


def _require_room() -> None:
    scratch = Path(tempfile.gettempdir())
    if (free := shutil.disk_usage(scratch).free) < LEAST_FREE_BYTES:
        raise InputError(
            f"no space left to compile in: the temporary folder {scratch.parent} on {socket.gethostname()} has "
            f"{free >> 20} MiB free. Make room, or set TMPDIR"
        )


def _problem(device: str, error: Exception) -> str:
    cause = root_cause(error)
    if device == FAKE_CUDA:
        return f"Triton's interpreter cannot run a trivial kernel with this torch: {describe(error)}"
    if isinstance(cause, InvalidCxxCompiler):
        name = os.environ.get("CXX", "g++")
        return f"no C++ compiler: {name} was not found or does not run. Install one, set CXX, or use --level passes"
    output = getattr(cause, "output", None) or getattr(cause, "stderr", None) or ""
    said = _COMPLAINT.search(output.decode(errors="replace") if isinstance(output, bytes) else str(output))
    tools = "Triton, its C compiler, the GPU's free memory" if is_gpu(device) else "the C++ compiler (CXX)"
    return (
        f"even a trivial program cannot be compiled for {device} on {socket.gethostname()}: "
        f"{said[0][-400:] if said else describe(error)}. "
        f"Check {tools}, Python's headers and the room in TMPDIR, or use --level passes"
    )
