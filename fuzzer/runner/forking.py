"""The parent's side of the process that forks workers. fuzzer/worker/zygote.py is the other."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from fuzzer.model.errors import Disturbed, Stopped, WorkerBug
from fuzzer.runner import environment
from fuzzer.runner.installation import Installation

POLL_SECONDS = 0.1
# What a user, a batch system or the kernel's out-of-memory killer sends. No fault of a program raises these.
SIGNALS_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTHONHASHSEED": "0",
}


class Zygote:
    """It starts to load torch at once. All that it and its workers write is in one folder, which goes with it."""

    def __init__(self, gpu: bool, stopped: threading.Event, installation: Installation) -> None:
        self._stopped, self._lock, self._ready = stopped, threading.Lock(), False
        self._problem: Exception | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        self._scratch = Path(tempfile.mkdtemp(prefix="fusefuzz-"))
        self._channel, theirs = Pipe()
        variables = os.environ | _ENVIRONMENT | environment.writing_to(self._scratch) | installation.environment
        # Asking NVML whether there is a GPU leaves CUDA untouched, so the zygote can still fork.
        variables |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} if gpu else environment.NO_GPUS
        arguments = (str(theirs.fileno()), str(self._scratch), "gpu" if gpu else "cpu")
        self._process = subprocess.Popen(
            [installation.python, "-P", "-m", "fuzzer.worker.zygote", *arguments],
            pass_fds=[theirs.fileno()],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self.pid = self._process.pid
        theirs.close()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, slot: int, connection: Connection) -> int:
        """The id of a new worker, which serves `connection`."""
        with self._lock:
            try:
                if not self._ready:
                    self._problem, self._ready = self._receive(until_stopped=True), True
                if not self._problem:
                    self._channel.send(("fork", slot))
                    send_handle(self._channel, connection.fileno(), self.pid)
                    return int(self._receive())
            except (EOFError, OSError):
                raise self._loss() from None
            raise self._problem

    def end(self, pid: int) -> tuple[int, str] | None:
        """End a worker, and give its exit code and its last activity. None if the zygote is gone, and it with it."""
        with self._lock:
            try:
                self._channel.send(("end", pid))
                return self._receive()  # type: ignore[no-any-return]
            except (EOFError, OSError):
                self._process.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # its compilers
        return None

    def complaints(self) -> str:
        """The end of what it and its workers have written to standard error."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), 4000, max(size - 4000, 0)).decode(errors="replace")

    def close(self) -> None:
        with self._lock:
            self._channel.close()
            self._process.send_signal(signal.SIGCONT)
            self._process.wait()
            self._log.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _receive(self, until_stopped: bool = False) -> Any:
        while not self._channel.poll(POLL_SECONDS):
            if until_stopped and self._stopped.is_set():
                raise Stopped
            self._process.send_signal(signal.SIGCONT)  # if something has stopped it, every worker would wait
        return self._channel.recv()

    def _loss(self) -> Exception:
        if self._stopped.is_set():
            return Stopped()
        code = self._process.wait()
        if self._ready or self._log.closed or -code in SIGNALS_FROM_OUTSIDE:
            return Disturbed(f"the process that forks the workers {ending(code)}")
        return WorkerBug(f"the process that forks the workers {ending(code)}:\n{self.complaints()}")


def ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {signal.Signals(-code).name if -code in list(signal.Signals) else f'signal {-code}'}"
