"""What the local pool and a Dask cluster have in common."""

from typing import Protocol, TypeVar

from fuzzer.model.requests import Request

T = TypeVar("T")


class Executor(Protocol):
    """Runs jobs, `width` at a time, for any number of calling threads."""

    width: int

    def run(self, job: Request[T], fresh: bool = False) -> T:
        """The job's result, from a process that has run no other job if `fresh`.

        Raises WorkerLost or Stopped, and InputError or OSError if the machine is in no state to give a result.
        """

    def stop(self) -> None:
        """End all running jobs; they and every later one raise Stopped."""

    def rest(self) -> None:
        """Give back this machine's memory until the next job. None may be running."""

    def remote_cpu_seconds(self) -> float:
        """CPU time used by workers that are not this process's children."""
