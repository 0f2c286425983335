"""Runs a user's script as they would, in a process that judges its calls. fuzzer/worker/live/main.py is that side."""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO

import psutil

from fuzzer.model.errors import Stopped
from fuzzer.model.requests import Script
from fuzzer.model.transcript import RUNNING_BYTES, Running, Transcript, WrongCall
from fuzzer.runner.forking import POLL_SECONDS, SIGNALS_FROM_OUTSIDE, ending
from fuzzer.runner.installation import Installation
from oracles import Kind

# A compiled call is given up if it starts no graph for so long. The script itself may take any time.
CALL_SECONDS, SECONDS_PER_NODE = 300.0, 1.0
LARGE_BYTES = 700 << 20
_ENTRY = "from fuzzer.worker.live.main import main; main()"


def follow(script: Script, stopped: threading.Event, make_room: Callable[[], None] = lambda: None) -> Transcript:
    """Once `stopped` is set, it raises Stopped, unless a call was already wrong. A large script gets room."""
    ours, theirs = Pipe()
    installation = Installation()
    with ours, tempfile.TemporaryFile() as status, tempfile.TemporaryFile() as log:
        with theirs:
            descriptors = (theirs.fileno(), status.fileno())
            process = subprocess.Popen(
                [installation.python, "-P", "-c", _ENTRY, *map(str, descriptors)],
                pass_fds=descriptors,
                env=os.environ | installation.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        try:
            ours.send(script)
            transcript = _listen(process, ours, status, stopped, functools.cache(make_room))
        finally:
            code = process.poll()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if code is None and stopped.is_set() and not transcript.wrong:
            raise Stopped
        if os.fstat(status.fileno()).st_size > RUNNING_BYTES:
            transcript.doubts.append("it runs compiled code in another process, which is not judged")
        if not transcript.is_complete:
            _explain_end(transcript, code, _running(status), stopped.is_set(), _last_line(log))
        return transcript


def _listen(
    process: subprocess.Popen[bytes],
    connection: Connection,
    status: IO[bytes],
    stopped: threading.Event,
    make_room: Callable[[], None],
) -> Transcript:
    """Until the process has ended, is stopped, or is stuck."""
    transcript, running, since = Transcript(), Running(), time.monotonic()
    while not stopped.is_set():
        has_ended = process.poll() is not None
        try:
            if connection.poll(0 if has_ended else POLL_SECONDS):
                earlier, transcript = transcript.graph_calls, connection.recv()
                transcript.graph_calls[:0] = earlier
                continue
        except (EOFError, ConnectionError):
            time.sleep(POLL_SECONDS)
        if has_ended:
            break
        if psutil.Process(process.pid).memory_info().rss > LARGE_BYTES:
            make_room()
        if (now := _running(status)) != running:
            running, since = now, time.monotonic()
        nodes = sum(len(call.case.nodes) for call in transcript.graph_calls if call.case)
        if running.name and time.monotonic() - since > CALL_SECONDS + SECONDS_PER_NODE * nodes:
            break
    return transcript


def _running(status: IO[bytes]) -> Running:
    with contextlib.suppress(EOFError, pickle.UnpicklingError, ValueError):  # it is empty, or being written
        return pickle.loads(os.pread(status.fileno(), RUNNING_BYTES, 0))  # type: ignore[no-any-return]
    return Running()


def _last_line(log: IO[bytes]) -> str:
    size = os.fstat(log.fileno()).st_size
    return os.pread(log.fileno(), 300, max(size - 300, 0)).decode(errors="replace").strip().rpartition("\n")[2]


def _explain_end(transcript: Transcript, code: int | None, running: Running, is_stopped: bool, said: str) -> None:
    if code is None:
        transcript.ending = "it was interrupted" if is_stopped else f"it was stuck in {running.name}"
    elif running.is_valid and -code not in SIGNALS_FROM_OUTSIDE:
        outline = f"{running.name}: the process {ending(code)}"
        transcript.judged = min(transcript.judged + 1, transcript.calls)
        transcript.wrong.append(WrongCall(Kind.CRASH, outline, f"{outline}: {said}" if said else outline))
    else:
        transcript.ending = f"it {ending(code)} in {running.name}" if running.name else f"it {ending(code)}"
    if running.name:
        transcript.suspect_last_graph()
