"""The processes in which a user's script runs and is judged. fuzzer/runner/following.py is the other side."""

import atexit
import contextlib
import dataclasses
import faulthandler
import functools
import itertools
import multiprocessing.spawn
import os
import pickle
import sys
import threading
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fuzzer.model.requests import Script
from fuzzer.model.transcript import MEETING_PLACE, MeetingPlace, Running, Transcript
from fuzzer.worker.capture.script import ending_of, run_script
from fuzzer.worker.live.importing import after_importing_compiler
from fuzzer.worker.serving import end_with_parent

if TYPE_CHECKING:
    from fuzzer.worker.live.session import Session


class _Messenger:
    """Sends each graph call once. What is running is written over and over to one place of a file, which is quicker."""

    def __init__(self, place: MeetingPlace) -> None:
        self._place, self._process = place, os.getpid()
        self._sent, self._steps, self._lock = 0, itertools.count(), threading.Lock()

    @functools.cached_property
    def _connection(self) -> Connection:
        """Most children, such as those that load data, never need one."""
        connection = Client(str(self._place.socket))
        connection.send((self._process, Transcript()))
        faulthandler.enable(os.open(self._place.fatal_error_file(self._process), os.O_WRONLY | os.O_CREAT))
        return connection

    @functools.cached_property
    def _status(self) -> int:
        self.changed(None)
        return os.open(self._place.running_file(self._process), os.O_WRONLY | os.O_CREAT)

    def changed(self, transcript: Transcript | None) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            connection = self._connection
            if transcript:
                new, self._sent = transcript.graph_calls[self._sent :], len(transcript.graph_calls)
                connection.send((self._process, dataclasses.replace(transcript, graph_calls=new)))

    def running(self, name: str, is_valid: bool = False) -> None:
        os.pwrite(self._status, pickle.dumps(Running(name, is_valid, next(self._steps))), 0)


class _Follower:
    """Of one process. Unless that `runs_script`, it is a child of the script's."""

    def __init__(self, place: MeetingPlace) -> None:
        self._place, self._messenger, self._process = place, _Messenger(place), os.getpid()
        self.script: Script = pickle.loads(place.script.read_bytes())
        self._session: Session | None = None
        self._hooks = contextlib.ExitStack()
        self._ending: str | None = None
        self._runs_script = False

    def __reduce__(self) -> tuple[Any, ...]:
        """`multiprocessing` sends it to each process that it spawns, whatever has become of the variables."""
        return follow_child, (str(self._place.folder),)

    def run_script(self) -> None:
        self._runs_script = True
        error = run_script(self.script)
        if os.getpid() == self._process:
            self._ending = ending_of(error)
            if self._session:
                self._session.finish(error)

    def listen(self) -> None:
        from fuzzer.torch_internals.capturing import entry_points
        from fuzzer.torch_internals.running import operator_table

        exec(self.script.prelude, {})
        self._start_session()
        self._hooks.enter_context(entry_points.redirected())
        self._hooks.enter_context(entry_points.trying_packages())
        self._hooks.enter_context(operator_table.admitting(earlier_too=True))

    def _start_session(self) -> None:
        from fuzzer.worker.capture.collector import Collector
        from fuzzer.worker.live.session import Session

        self._session = Session(Collector(self.script.data, self.script.keeps_all), self._messenger)
        self._hooks.enter_context(self._session.listening())

    def start_anew(self) -> None:
        """In a fork, which leaves by `os._exit` if `multiprocessing` made it."""
        self._messenger, self._process, self._runs_script = _Messenger(self._place), os.getpid(), False
        if self._session:
            self._start_session()
        leave = os._exit

        def close_and_leave(status: int) -> None:
            try:
                self.close()
            finally:
                leave(status)

        os._exit = close_and_leave  # type: ignore[assignment]

    def close(self) -> None:
        session, self._session = self._session, None
        if session and not self._runs_script:
            session.finish()
        transcript = session.close() if session else Transcript()
        if self._runs_script or transcript.calls or transcript.graphs:
            self._messenger.changed(dataclasses.replace(transcript, ending=self._ending, is_complete=True))


@functools.cache
def _follower(folder: str) -> _Follower:
    follower, prepare = _Follower(MeetingPlace(Path(folder))), multiprocessing.spawn.get_preparation_data
    atexit.register(follower.close)  # the first to be registered runs last
    os.register_at_fork(after_in_child=follower.start_anew)
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"fusefuzz": follower}
    after_importing_compiler(follower.listen)
    return follower


def follow_child(folder: str = "") -> None:
    """Inductor's own processes only build kernels."""
    folder = folder or os.environ.get(MEETING_PLACE, "")
    if folder and os.path.exists(folder) and not any("compile_worker" in word for word in sys.orig_argv):
        _follower(folder)


def main() -> None:
    end_with_parent()
    _follower(os.environ[MEETING_PLACE]).run_script()
