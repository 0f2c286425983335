"""Workers on a Dask cluster.

Each Dask worker runs jobs in a LocalPool of its own, so a case can kill or hang only a process of that pool, under
the same limits as here. The loss of a Dask worker is therefore never a case's doing, and its jobs run again.
"""

import contextlib
import functools
import importlib.metadata
import pickle
import pkgutil
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from fuzzer import __version__
from fuzzer.model.errors import InputError, Stopped, WorkerBug, WorkerLost
from fuzzer.model.requests import Request
from fuzzer.runner.forking import POLL_SECONDS
from fuzzer.runner.pool import LocalPool

T = TypeVar("T")
GPU_RESOURCE = "GPU"
CONNECT_SECONDS = 10.0
FIRST_WORKER_SECONDS = 30.0
# Long enough for a batch system to replace workers whose time ran out.
NO_WORKER_SECONDS = 1800.0
CENSUS_SECONDS = 5.0
FETCH_SECONDS = 5.0
ATTEMPTS = 4
# A run that was killed cannot say that it has ended, so a pool with nothing to do closes itself.
IDLE_SECONDS = 120.0


@dataclass(frozen=True)
class _Answer:
    """`cpu_seconds` is the running total of the pool named `pool`, so that it still counts if that pool is lost."""

    result: object
    error: Exception | None
    pool: str
    cpu_seconds: float
    software: str


class DaskPool:
    """An Executor. `workers` is how many jobs run at once; by default, as many as the cluster has room for."""

    def __init__(self, scheduler: str, workers: int | None, needs_gpu: bool) -> None:
        self.width = workers or 0
        self._address, self._gpu, self._run_id = scheduler, needs_gpu, uuid.uuid4().hex
        self._stopped = threading.Event()
        self._cpu_seconds: dict[str, float] = {}
        self._software: set[str] = set()

    def __enter__(self) -> Self:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("--scheduler needs Dask: pip install 'fusefuzz[dask]'") from None
        try:
            self._client: Any = Client(self._address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {self._address}: {error}") from None
        try:
            room = self._await_workers()
            self._check_software()
        except BaseException:
            self._client.close()
            raise
        self.width = self.width or room
        self._slots = threading.Semaphore(self.width)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        with contextlib.suppress(Exception):  # the pools of a cluster that is out of reach close when idle
            self._client.run(_close_pool, self._run_id, on_error="ignore", callback_timeout=CONNECT_SECONDS)
        self._client.close()

    def stop(self) -> None:
        self._stopped.set()

    def rest(self) -> None:
        """The workers are the cluster's."""

    def remote_cpu_seconds(self) -> float:
        return sum(list(self._cpu_seconds.values()))

    def run(self, job: Request[T], fresh: bool = False) -> T:
        packed = pickle.dumps(job)  # or Dask would search it for futures, and the scheduler rebuild it
        with self._slots:
            answer = self._answer(packed, fresh)
        if answer.error:
            raise answer.error
        return answer.result  # type: ignore[return-value]

    def _answer(self, packed: bytes, fresh: bool) -> _Answer:
        from distributed import KilledWorker

        resources = {GPU_RESOURCE: 1} if self._gpu else None
        for _ in range(ATTEMPTS):
            if self._stopped.is_set():
                raise Stopped
            if self._client.status != "running":
                break
            key = f"fusefuzz-{uuid.uuid4().hex}"
            try:
                future = self._client.submit(
                    _perform, self._run_id, self._gpu, packed, fresh, key=key, resources=resources
                )
                answer = self._result(future)
            except (KilledWorker, CancelledError, OSError):
                continue
            except ImportError as error:
                raise self._not_installed(error) from None
            self._cpu_seconds[answer.pool] = max(answer.cpu_seconds, self._cpu_seconds.get(answer.pool, 0.0))
            self._require_same({answer.software})
            if not isinstance(answer.error, Stopped):
                return answer
        raise InputError(f"lost the Dask cluster at {self._address}; `run --resume` goes on from the results so far")

    def _result(self, future: Any) -> _Answer:
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        counted = staffed = time.monotonic()
        while not self._stopped.is_set():
            if done.wait(POLL_SECONDS):
                # A result is computed again if its worker dies before it is fetched.
                with contextlib.suppress(TimeoutError):
                    return future.result(timeout=FETCH_SECONDS)  # type: ignore[no-any-return]
            if time.monotonic() - counted > CENSUS_SECONDS:
                counted = time.monotonic()
                if self._client.status != "running":
                    raise CancelledError
                if self._room():
                    staffed = counted
                elif counted - staffed > NO_WORKER_SECONDS:
                    raise self._no_workers()
        raise Stopped

    def _usable_workers(self) -> dict[str, int]:
        """How many jobs each worker can run at once, by address."""
        workers = self._client.scheduler_info(n_workers=-1).get("workers", {})
        room = {address: _room_of(w["nthreads"], w["resources"], self._gpu) for address, w in workers.items()}
        return {address: jobs for address, jobs in room.items() if jobs}

    def _room(self) -> int:
        return sum(self._usable_workers().values())

    def _await_workers(self) -> int:
        deadline = time.monotonic() + FIRST_WORKER_SECONDS
        while not (room := self._room()):
            if time.monotonic() > deadline:
                raise self._no_workers()
            time.sleep(POLL_SECONDS)
        return room

    def _check_software(self) -> None:
        """Asks with a function of Python's own first: a worker that cannot unpickle what it is sent shuts down."""
        workers, own = list(self._usable_workers()), f"{__name__}:GPU_RESOURCE"
        try:
            self._client.run_on_scheduler(pkgutil.resolve_name, own)
            found = self._client.run(pkgutil.resolve_name, own, workers=workers, on_error="return")
        except ImportError as error:
            raise self._not_installed(error) from None
        for value in found.values():
            if isinstance(value, ImportError):
                raise self._not_installed(value)
        self._require_same(set(self._client.run(_software, workers=workers, on_error="ignore").values()))

    def _require_same(self, software: set[str]) -> None:
        """A finding is attributed and shrunk by jobs on any worker, which must all behave alike."""
        self._software |= software
        if len(self._software) > 1:
            raise InputError(f"the Dask workers differ: {' and '.join(sorted(self._software))}")
        for other in (text for text in software if not text.startswith(f"fusefuzz {__version__} ")):
            raise InputError(f"the Dask workers have {other}, and this is fusefuzz {__version__}")

    def _no_workers(self) -> InputError:
        kind = f" with a GPU; start one with `dask worker --resources {GPU_RESOURCE}=1`" if self._gpu else ""
        return InputError(f"the Dask scheduler at {self._address} has no worker{kind}")

    def _not_installed(self, error: ImportError) -> InputError:
        return InputError(f"the scheduler at {self._address} and each of its workers need fusefuzz installed: {error}")


def _room_of(threads: int, resources: dict[str, float], gpu: bool) -> int:
    return min(threads, int(resources.get(GPU_RESOURCE, 0))) if gpu else threads


# The rest runs in Dask's workers.


@dataclass
class _Hosted:
    pool: LocalPool
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    jobs: int = 0
    last_used: float = 0.0


_hosted: dict[str, _Hosted] = {}
_hosting = threading.RLock()


@functools.cache
def _software() -> str:
    try:
        torch = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        torch = "of no known version"
    return f"fusefuzz {__version__} with torch {torch}"


def _perform(run_id: str, gpu: bool, packed: bytes, fresh: bool) -> _Answer:
    result, error = None, None
    with _pool_of(run_id, gpu) as hosted:
        try:
            result = hosted.pool.run(pickle.loads(packed), fresh)
        except (WorkerLost, WorkerBug, Stopped, InputError, OSError) as raised:
            error = raised
        return _Answer(result, error, hosted.name, hosted.pool.cpu_seconds(), _software())


@contextlib.contextmanager
def _pool_of(run_id: str, gpu: bool) -> Iterator[_Hosted]:
    from distributed import get_worker

    with _hosting:
        if run_id not in _hosted:
            state = get_worker().state
            _hosted[run_id] = _Hosted(LocalPool(_room_of(state.nthreads, state.total_resources, gpu), gpu))
            threading.Thread(target=_close_when_idle, args=(run_id, _hosted[run_id]), daemon=True).start()
        hosted = _hosted[run_id]
        hosted.jobs += 1
    try:
        yield hosted
    finally:
        with _hosting:
            hosted.jobs, hosted.last_used = hosted.jobs - 1, time.monotonic()


def _close_when_idle(run_id: str, hosted: _Hosted) -> None:
    while _hosted.get(run_id) is hosted:
        time.sleep(CENSUS_SECONDS)
        with _hosting:
            if _hosted.get(run_id) is hosted and not hosted.jobs and time.monotonic() - hosted.last_used > IDLE_SECONDS:
                _close_pool(run_id)


def _close_pool(run_id: str) -> None:
    with _hosting:
        hosted = _hosted.pop(run_id, None)
    if hosted:
        hosted.pool.close()
