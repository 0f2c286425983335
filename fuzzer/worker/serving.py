"""The life of a worker process."""

import ctypes
import gc
import logging
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import FunctionType

from fuzzer.model.errors import OUT_OF_ROOM, InputError, WorkerBug
from fuzzer.model.requests import HEADER_CACHE, Reply
from fuzzer.worker import overlay

_PR_SET_PDEATHSIG = 1


def prepare(scratch: Path, gpu: bool) -> None:
    """Load torch before the first fork. CUDA does not survive a fork, so with a GPU each worker warms itself."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tempfile.tempdir = str(scratch)  # were it full, Python would move on to /tmp, and torch to its shared cache
    gc.disable()
    overlay.install()
    try:
        import torch
    except ImportError as error:
        raise InputError(f"torch cannot be imported by {sys.executable}: {error}") from None
    from fuzzer.torch_internals.finding.catalog import require_supported_torch

    require_supported_torch()
    torch.set_num_threads(1)
    from fuzzer.torch_internals.running.toolchain import share_headers, share_isa_checks
    from fuzzer.worker import warm_up

    shared = Path(os.environ.get(HEADER_CACHE) or scratch / "headers").absolute()
    share_headers(shared)
    share_isa_checks(shared)
    if not gpu:
        warm_up.warm_up("cpu")
    gc.set_threshold(20_000, 20, 100)  # tracing makes many short-lived cycles; collecting them often costs a tenth
    gc.enable()


def serve(connection: Connection, scratch: Path, gpu_slot: int | None) -> None:
    from fuzzer.worker import dispatch

    connection.send(_reply_of(_settle_in, scratch, gpu_slot))
    while True:
        connection.send(_reply_of(dispatch.perform, connection.recv()))


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _settle_in(scratch: Path, gpu_slot: int | None) -> None:
    import torch

    from fuzzer.worker import warm_up

    end_with_parent()
    scratch.mkdir()
    # TMPDIR is for the compilers, whose files would outlast them if they were killed.
    os.environ |= dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), str(scratch))
    os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
    if gpu_slot is not None:
        if count := torch.cuda.device_count():
            try:
                torch.cuda.set_device(gpu_slot % count)
                torch.mm(*torch.ones(2, 4, 4, device="cuda")).cpu()
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                raise InputError(f"a worker cannot use GPU {gpu_slot % count}: {cause}") from None
        warm_up.warm_up("cuda" if count else "cpu")
        gc.freeze()


def _reply_of(function: Callable[..., object], *arguments: object) -> Reply:
    result, error = None, None
    try:
        result = function(*arguments)
    except Exception as raised:
        error = for_the_parent(raised)
    return Reply(result, error, spent=_cuda_is_poisoned())


def for_the_parent(error: Exception) -> Exception:
    """Bad input and a full disk are the user's to mend. Anything else is our own fault."""
    if isinstance(error, OSError) and error.errno in OUT_OF_ROOM:
        return OSError(error.errno, error.strerror, f"the temporary folder {Path(tempfile.gettempdir()).parent}")
    return error if isinstance(error, InputError) else WorkerBug("".join(traceback.format_exception(error)))


def on_a_roomy_stack(function: Callable[[], None]) -> None:
    """CPython maps and unmaps a 16 KiB chunk whenever calls cross the end of one, which tracing does all the time.

    One frame that asks for a little over a megabyte gets a chunk of two, and every frame above it fits in the rest.
    """

    def roomy(call: Callable[[], None]) -> None:
        call()

    FunctionType(roomy.__code__.replace(co_stacksize=140_000), {})(function)


def _cuda_is_poisoned() -> bool:
    """By a kernel's fault, or by a CUDA graph whose capture has failed, after which the generator refuses to draw."""
    import torch

    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.rand(1, device="cuda")
    except RuntimeError:
        return True
    return False
