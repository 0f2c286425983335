"""Runs a user's script as they would, in processes that judge its calls. fuzzer/worker/live/main.py is that side."""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Listener, wait
from pathlib import Path
from typing import IO, Any

import psutil

from fuzzer.model.errors import Stopped
from fuzzer.model.requests import Script
from fuzzer.model.transcript import ENDED_EARLY, MEETING_PLACE, MeetingPlace, Running, Transcript, WrongCall, merged
from fuzzer.runner import torchrun
from fuzzer.runner.forking import POLL_SECONDS, SIGNALS_FROM_OUTSIDE, ending
from fuzzer.runner.installation import PACKAGES_HOME, Installation
from oracles import Kind

# A compiled call is given up if it starts no graph for so long. The script itself may take any time.
CALL_SECONDS, SECONDS_PER_NODE = 300.0, 1.0
# Ranks wait for each other if, for so long, all of them together use less than this share of a core.
DEADLOCK_SECONDS, IDLE_SHARE = 30.0, 0.05
LARGE_BYTES = 700 << 20
_ENTRY = "from fuzzer.worker.live.main import main; main()"
_STARTUP = PACKAGES_HOME / "fuzzer" / "worker" / "live" / "startup"


@dataclass
class _Process:
    """One of the script's. Only one that was started here has a `handle`, and with that an exit `code`."""

    pid: int
    handle: subprocess.Popen[bytes] | None = None
    code: int | None = None
    transcript: Transcript = field(default_factory=Transcript)
    running: Running = field(default_factory=Running)
    since: float = field(default_factory=time.monotonic)

    @property
    def is_stuck(self) -> bool:
        nodes = sum(len(call.case.nodes) for call in self.transcript.graph_calls if call.case)
        return bool(self.running.name) and time.monotonic() - self.since > CALL_SECONDS + SECONDS_PER_NODE * nodes

    @property
    def has_failed(self) -> bool:
        return self.code is not None and (not self.transcript.is_complete or self.transcript.ending is not None)


def follow(script: Script, stopped: threading.Event, make_room: Callable[[], None] = lambda: None) -> Transcript:
    """Once `stopped` is set, it raises Stopped, unless a call was already wrong. A large script gets room."""
    with tempfile.TemporaryDirectory(prefix="fusefuzz-script-") as folder, contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        place = MeetingPlace(Path(f"/proc/{os.getpid()}/fd/{descriptor}"))  # a socket's path has to be short
        place.script.write_bytes(pickle.dumps(script))
        log = stack.enter_context(tempfile.TemporaryFile())
        watch = _Watch(place, stack.enter_context(Listener(str(place.socket), backlog=64)), stack)
        for variables in torchrun.variables_of_ranks(script.ranks):
            watch.start(variables, log)
        is_deadlock = watch.until_the_end(stopped, functools.cache(make_room))
        for process in watch.processes.values():
            if not process.transcript.is_complete:
                _explain_end(process, place, stopped.is_set(), is_deadlock, _last_line(log))
    transcript = merged([process.transcript for process in watch.processes.values()])
    if stopped.is_set() and not transcript.is_complete and not transcript.wrong:
        raise Stopped
    return transcript


class _Watch:
    """The processes that it starts end with the `stack`, and so do theirs."""

    def __init__(self, place: MeetingPlace, listener: Listener, stack: contextlib.ExitStack) -> None:
        self._place, self._listener, self._stack = place, listener, stack
        self._connections: list[Connection] = []
        self.processes: dict[int, _Process] = {}
        self._work, self._worked = 0.0, time.monotonic()

    def start(self, variables: dict[str, str], log: IO[bytes]) -> None:
        installation = Installation()
        variables |= installation.environment | {MEETING_PLACE: str(self._place.folder)}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_STARTUP), variables["PYTHONPATH"])))
        handle = subprocess.Popen(
            [installation.python, "-P", "-c", _ENTRY],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self._stack.callback(_end, handle)
        self.processes[handle.pid] = _Process(handle.pid, handle)

    def until_the_end(self, stopped: threading.Event, make_room: Callable[[], None]) -> bool:
        """Whether they wait for each other. As under torchrun, one rank that fails ends the others."""
        started = list(self.processes.values())
        while not stopped.is_set():
            for process in started:
                process.code = process.handle.poll() if process.handle else None
            has_ended = all(process.code is not None for process in started)
            if self._received(0 if has_ended else POLL_SECONDS):
                continue
            for process in self.processes.values():
                if (now := self._place.running_in(process.pid)) != process.running:
                    process.running, process.since = now, time.monotonic()
            if has_ended or any(process.has_failed or process.is_stuck for process in self.processes.values()):
                break
            memory, work = _usage(started)
            if memory > LARGE_BYTES:
                make_room()
            if self._is_deadlock(work):
                return True
        return False

    def _received(self, seconds: float) -> bool:
        door: Any = self._listener._listener._socket  # type: ignore[attr-defined]
        ready: list[Any] = wait([door, *self._connections], seconds)
        for connection in ready:
            if connection is door:
                self._connections.append(self._stack.enter_context(self._listener.accept()))
                continue
            try:
                pid, transcript = connection.recv()
            except (EOFError, OSError):
                self._connections.remove(connection)
                continue
            process = self.processes.setdefault(pid, _Process(pid))
            transcript.graph_calls[:0] = process.transcript.graph_calls
            process.transcript = transcript
        return bool(ready)

    def _is_deadlock(self, work: float) -> bool:
        """Eager has just run the same call, with the other ranks."""
        is_inside = len(self.processes) > 1 and any(process.running.is_valid for process in self.processes.values())
        if not is_inside or abs(work - self._work) > IDLE_SHARE * DEADLOCK_SECONDS:
            self._work, self._worked = work, time.monotonic()
        return time.monotonic() - self._worked > DEADLOCK_SECONDS


def _end(handle: subprocess.Popen[bytes]) -> None:
    """torchrun gives each rank a session of its own."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(handle.pid).children(recursive=True) if handle.poll() is None else ():
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(handle.pid, signal.SIGKILL)
    handle.wait()


def _usage(started: Sequence[_Process]) -> tuple[int, float]:
    """The bytes and the CPU seconds of all that descend from these."""
    memory, work = 0, 0.0
    for process in started:
        with contextlib.suppress(psutil.Error):
            for member in (root := psutil.Process(process.pid), *root.children(recursive=True)):
                memory, work = memory + member.memory_info().rss, work + sum(member.cpu_times()[:2])
    return memory, work


def _last_line(log: IO[bytes]) -> str:
    size = os.fstat(log.fileno()).st_size
    return os.pread(log.fileno(), 300, max(size - 300, 0)).decode(errors="replace").strip().rpartition("\n")[2]


def _explain_end(process: _Process, place: MeetingPlace, is_stopped: bool, is_deadlock: bool, said: str) -> None:
    """A child that ends between calls has left nothing unjudged. Its parent says whether that was an error."""
    transcript, running, code = process.transcript, place.running_in(process.pid), process.code
    how = ending(code) if code is not None else "crashed" if place.has_crashed(process.pid) else ""
    if running.is_valid and (is_deadlock or (how and -(code or 0) not in SIGNALS_FROM_OUTSIDE)):
        harm = "the ranks wait for each other, and in eager they do not" if is_deadlock else f"the process {how}"
        outline = f"{running.name}: {harm}"
        transcript.judged = min(transcript.judged + 1, transcript.calls)
        kind = Kind.TIMEOUT if is_deadlock else Kind.CRASH
        transcript.wrong.append(WrongCall(kind, outline, f"{outline}: {said}" if said and not is_deadlock else outline))
    elif how:
        transcript.ending = f"it {how} in {running.name}" if running.name else f"it {how}"
    elif process.is_stuck:
        transcript.ending = f"it was stuck in {running.name}"
    elif running.name or process.handle:
        transcript.ending = "it was interrupted" if is_stopped else ENDED_EARLY
    if running.name:
        transcript.suspect_last_graph()
