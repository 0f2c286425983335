"""What passes between the parent and its workers, and how a job can end other than with a result."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from fuzzer.passes import Catalog, CustomPass

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")


class Job(Protocol[T_co]):
    """Picklable work. `seconds` is its limit of CPU time, and `perform` runs in a worker."""

    @property
    def seconds(self) -> float: ...

    def perform(self) -> T_co: ...


class Executor(Protocol):
    """Runs jobs, `width` at a time, for any number of calling threads."""

    width: int

    def run(self, job: Job[T], fresh: bool = False) -> T:
        """The job's result, from a process that has run no other job if `fresh`. Raises WorkerLost or Stopped."""

    def stop(self) -> None:
        """End all running jobs; they and every later one raise Stopped."""

    def remote_cpu_seconds(self) -> float:
        """CPU time used by workers that are not this process's children."""


class WorkerLost(Exception):
    """The job killed its worker, or ran past a limit. A new worker has taken its place. `note` is its last beacon."""

    def __init__(self, reason: str, timed_out: bool, note: str = "") -> None:
        super().__init__(reason, timed_out, note)
        self.reason, self.timed_out, self.note = reason, timed_out, note


class Stopped(Exception):
    """Time is up, or the user pressed Ctrl-C."""


class WorkerBug(Exception):
    """fusefuzz's own code raised in a worker. The message is that traceback."""


@dataclass(frozen=True)
class Reply:
    """`spent` asks for the worker to be replaced, as after a CUDA fault that poisons its context."""

    result: object = None
    error: BaseException | None = None
    spent: bool = False


@dataclass(frozen=True)
class ReadCatalog:
    """A job: what torch offers where the workers are. It also loads `custom`, to fail early if one is broken."""

    custom: tuple[CustomPass, ...] = ()
    seconds: float = 120.0

    def perform(self) -> Catalog:
        from fuzzer.torch_internals import catalog, custom

        for custom_pass in self.custom:
            custom.load(custom_pass)
        return catalog.read_catalog().with_extra(self.custom)
