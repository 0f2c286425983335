"""Local workers: each job runs in a warm process, under limits of time and memory."""

import contextlib
import functools
import itertools
import math
import os
import queue
import socket
import struct
import threading
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

import psutil

from fuzzer.model.errors import Disturbed, InputError, Stopped, WorkerBug, WorkerLost
from fuzzer.model.requests import Probe, Reply, Request
from fuzzer.runner import container
from fuzzer.runner.environment import machine_has_gpu
from fuzzer.runner.forking import POLL_SECONDS, SIGNALS_FROM_OUTSIDE, Zygote, ending
from fuzzer.runner.installation import Installation
from fuzzer.runner.vetting import Vetting

__all__ = ["LocalPool", "available_cores", "default_width", "machine_has_gpu"]

T = TypeVar("T")
ATTEMPTS = 3  # for a job whose worker is killed or stopped from outside
STOPPED_SECONDS = 5.0
POLLS_PER_LOOK = 5  # finding a worker's compilers takes a walk through all processes
TRANSFER_SECONDS = 60  # without one byte more of a message that has begun
SLEEP_DISCOUNT = 1.5  # a job may rightly wait a while, as for another worker's precompiled header
JOB_MEMORY_BYTES = 6 << 30
# A worker that has grown by this much is ended when its container has less than this left.
MARGIN_BYTES = 256 << 20
# torch leaks a little with each compilation, so a worker is replaced once it has grown this much.
GROWTH_BYTES = 400 << 20
# CUDA's libraries and Triton load their parts at first use. That is no leak, and a new worker would load them again.
GPU_LIBRARY_BYTES = 2 << 30
# Of the host's memory, by the time that a worker is replaced, and with its share of the compilers.
CPU_WORKER_BYTES, GPU_WORKER_BYTES = 800 << 20, 2500 << 20


@dataclass
class _Worker:
    process: psutil.Process
    connection: Connection
    zygote: Zygote
    resident: int = 0
    is_used: bool = False


def available_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, container.cores()))


def default_width(gpu: bool, pools: int = 1) -> int:
    """One worker for each core, or as many as fit in memory: one that is killed for memory would look like a crash."""
    free = min(psutil.virtual_memory().available, container.free_bytes())
    fitting = int(free) // (pools * (GPU_WORKER_BYTES if gpu else CPU_WORKER_BYTES))
    return max(min(available_cores(), fitting), 1)


class LocalPool:
    """An Executor. With `gpu`, workers see the machine's GPUs and take them in turn as their `cuda`."""

    def __init__(self, width: int, gpu: bool, installation: Installation | None = None) -> None:
        self.width = width
        self._growth = GROWTH_BYTES + GPU_LIBRARY_BYTES * gpu
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._workers: dict[int, _Worker] = {}
        self._idle: queue.LifoQueue[int] = queue.LifoQueue()
        for slot in reversed(range(width)):
            self._idle.put(slot)
        self._vetting = Vetting()
        self._new_zygote = functools.partial(Zygote, gpu, self._stopped, installation or Installation())
        self._zygote = self._new_zygote()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stop(self) -> None:
        self._stopped.set()

    def rest(self) -> None:
        for slot in list(self._workers):
            self._retire(slot)
        with self._lock:
            self._zygote.close()

    def remote_cpu_seconds(self) -> float:
        return 0.0

    def cpu_seconds(self) -> float:
        """CPU time of the workers so far, those that have ended included."""
        total = 0.0
        for pid in (self._zygote.pid, *(worker.process.pid for worker in list(self._workers.values()))):
            with contextlib.suppress(psutil.Error):
                total += sum(psutil.Process(pid).cpu_times()[:4])
        return total

    def close(self) -> None:
        """End every worker. Their CPU time then counts among this process's children."""
        self.stop()
        with self._lock:
            self._zygote.close()

    def run(self, job: Request[T], fresh: bool = False) -> T:
        slot = self._idle.get()
        try:
            run = functools.partial(self._run_undisturbed, slot)
            result = self._vetting.probe(run, job, fresh) if isinstance(job, Probe) else run(job, fresh)
        finally:
            self._idle.put(slot)
        return result  # type: ignore[return-value]

    def _run_undisturbed(self, slot: int, job: Request[Any], fresh: bool) -> object:
        """If a job brings a signal on itself, it does so each time and at the same place."""
        losses: list[Disturbed] = []
        for _ in range(ATTEMPTS):
            try:
                return self._run_once(slot, job, fresh)
            except Disturbed as loss:
                losses.append(loss)
        last = losses[-1]
        if all(loss.note is None for loss in losses):
            raise InputError(f"the workers cannot be kept running: {last.reason}, {ATTEMPTS} times in a row")
        own_doing = last.killed and all(loss.args == last.args for loss in losses)
        raise WorkerLost(last.reason, False, last.note or "", from_outside=not own_doing)

    def _run_once(self, slot: int, job: Request[Any], fresh: bool) -> object:
        if self._stopped.is_set():
            raise Stopped
        if (worker := self._workers.get(slot)) and ((fresh and worker.is_used) or _is_unfit(worker)):
            self._retire(slot)
        worker = self._workers.get(slot) or self._start(slot)
        reply = self._exchange(slot, job)
        worker.is_used = True
        grown = _resident(worker) > worker.resident + self._growth
        if reply.spent or fresh or grown:
            self._retire(slot)
        if reply.error:
            raise reply.error
        return reply.result

    def _exchange(self, slot: int, job: Request[Any] | None) -> Reply:
        """Without a job, the reply that a new worker sends when it is ready."""
        worker = self._workers[slot]
        try:
            if job is not None:
                worker.connection.send(job)
            self._await(worker, job)
            return worker.connection.recv()  # type: ignore[no-any-return]
        except (BlockingIOError, _Halted):
            raise Disturbed("the process was stopped", self._retire(slot)[1]) from None
        except (EOFError, OSError, psutil.NoSuchProcess):
            code, note = self._retire(slot)
            if code is None:
                raise Disturbed("the process that forks the workers was lost") from None
            if -code in SIGNALS_FROM_OUTSIDE:
                raise Disturbed(f"the process {ending(code)}", note, killed=True) from None
            raise WorkerLost(f"the process {ending(code)}", False, note) from None
        except WorkerLost as lost:
            raise WorkerLost(lost.reason, lost.timed_out, self._retire(slot)[1], lost.from_outside) from None
        except Stopped:
            self._retire(slot)
            raise

    def _await(self, worker: _Worker, job: Request[Any] | None) -> None:
        """A job is charged for its CPU time and for sleeping, but not for waiting its turn on a loaded machine."""
        asleep, halted, cpu_at_start, polls = 0.0, 0.0, None, itertools.count()
        while not worker.connection.poll(POLL_SECONDS):
            if self._stopped.is_set():
                raise Stopped
            if job is not None:
                _limit_memory(worker)
            if next(polls) % POLLS_PER_LOOK:
                continue
            cpu, states = _activity(worker.process)
            since = 0.0 if cpu_at_start is None else POLLS_PER_LOOK * POLL_SECONDS
            cpu_at_start = cpu if cpu_at_start is None else cpu_at_start
            asleep += since * (states == {psutil.STATUS_SLEEPING})
            halted = halted + since if psutil.STATUS_STOPPED in states else 0.0
            if halted > STOPPED_SECONDS:
                raise _Halted
            if job is not None and cpu - cpu_at_start + asleep / SLEEP_DISCOUNT > job.seconds:
                raise WorkerLost(f"it did not end within its limit of {job.seconds:.0f} seconds", timed_out=True)

    def _start(self, slot: int) -> _Worker:
        with self._lock:
            if self._stopped.is_set():
                raise Stopped
            if not self._zygote.is_alive():
                self._zygote.close()
                self._zygote = self._new_zygote()
            zygote = self._zygote
        ours, theirs = Pipe()
        _limit_transfers(ours)
        try:
            with theirs:
                worker = self._workers[slot] = _Worker(psutil.Process(zygote.fork(slot, theirs)), ours, zygote)
            problem = self._exchange(slot, None).error
        except psutil.NoSuchProcess:
            raise Disturbed("the process that forks the workers was lost") from None
        except Disturbed as loss:
            raise Disturbed(loss.reason) from None  # no job has had a part in it
        except WorkerLost as lost:
            raise WorkerBug(f"a worker did not start: {lost.reason}\n{zygote.complaints()}") from None
        if problem:
            self._retire(slot)
            raise problem
        worker.resident = _resident(worker)
        return worker

    def _retire(self, slot: int) -> tuple[int | None, str]:
        """End a worker, and give its exit code, if that is known, and its last activity."""
        worker = self._workers.pop(slot)
        with worker.connection:
            return worker.zygote.end(worker.process.pid) or (None, "")


class _Halted(Exception):
    """A worker, or a compiler of its, stays stopped."""


def _limit_memory(worker: _Worker) -> None:
    """The kernel may kill a whole container that runs out of memory. To be ended before that is no fault of a job."""
    grown = _resident(worker) - worker.resident
    if grown > JOB_MEMORY_BYTES:
        raise WorkerLost(f"it used more than {JOB_MEMORY_BYTES >> 30} GiB of memory", timed_out=False)
    if grown > MARGIN_BYTES and container.free_bytes() < MARGIN_BYTES:
        reason = "the container ran out of memory; raise its limit or lower --workers"
        raise WorkerLost(reason, timed_out=False, from_outside=True)


def _limit_transfers(connection: Connection) -> None:
    """Or a worker that is stopped in the middle of a message would hold its reader for ever."""
    with socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", TRANSFER_SECONDS, 0))


def _is_unfit(idle: _Worker) -> bool:
    """The connection of a worker with threads, as CUDA starts them, stays open until the last of those has ended."""
    try:
        return idle.connection.poll() or idle.process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
    except psutil.NoSuchProcess:
        return True


def _activity(process: psutil.Process) -> tuple[float, set[str]]:
    """The CPU time of a worker and the compilers that it has started, and the states that they are in."""
    cpu = sum(process.cpu_times()[:4])
    states: set[str] = {process.status()}
    for child in process.children(recursive=True) if psutil.STATUS_SLEEPING in states else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            cpu += sum(child.cpu_times()[:4])
            states.add(child.status())
    return cpu, states


def _resident(worker: _Worker) -> int:
    try:
        return int(worker.process.memory_info().rss)
    except psutil.NoSuchProcess:
        return 0
