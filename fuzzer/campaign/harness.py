"""What every command that runs cases does around its own work: claim a folder, start workers, write the summary."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from fuzzer.campaign import run_folder
from fuzzer.model.passes import CustomPass
from fuzzer.model.summary import Summary, cpu_seconds
from fuzzer.model.vocabulary import is_gpu
from fuzzer.report.folder import write_issues
from fuzzer.runner.executor import Executor
from fuzzer.runner.pool import LocalPool, default_width, machine_has_gpu
from fuzzer.runner.runner import Runner


@dataclass
class Harness:
    """Set `summary` as soon as there is one: it is written however the command ends."""

    runner: Runner
    root: Path
    summary: Summary | None = None
    devices: Sequence[str] = field(default_factory=tuple)
    torch_path: str = ""


def workers_for(workers: int | None, devices: Sequence[str] | None, pools: int = 1) -> tuple[int, bool]:
    """The width of each local pool, and whether it sees the GPUs."""
    gpu = machine_has_gpu() and (devices is None or any(device != "cpu" for device in devices))
    return workers or default_width(gpu, pools), gpu


@contextlib.contextmanager
def executor_for(
    workers: int | None, devices: Sequence[str] | None, scheduler: str | None = None
) -> Iterator[Executor]:
    """Workers for these devices. None means whatever the machine has."""
    if scheduler:
        from fuzzer.runner.cluster import DaskPool

        with DaskPool(scheduler, workers, needs_gpu=any(map(is_gpu, devices or ()))) as cluster:
            yield cluster
    else:
        with LocalPool(*workers_for(workers, devices)) as pool:
            yield pool


@contextlib.contextmanager
def harnessed(
    command: str,
    out: Path | None,
    workers: int | None,
    devices: Sequence[str] | None,
    custom: tuple[CustomPass, ...] = (),
    scheduler: str | None = None,
    resume: bool = False,
    workers_of: Callable[[], contextlib.AbstractContextManager[Executor]] | None = None,
) -> Iterator[Harness]:
    """`workers_of` starts the workers, if they are not the usual ones."""
    workers_of = workers_of or functools.partial(executor_for, workers, devices, scheduler)
    began, stamp, cpu_before = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds"), _cpu_before()
    with run_folder.claimed(out or run_folder.default_folder(command), resume) as root:
        harness, remote = None, 0.0
        try:
            with run_folder.space_reserved(root), workers_of() as executor:
                runner = Runner.open(executor, custom)
                harness = Harness(runner, root, None, devices or (), str(Path(runner.catalog.home, "torch")))
                for device in devices or ():
                    runner.catalog.require_device(device)
                try:
                    yield harness
                finally:
                    remote = executor.remote_cpu_seconds()
        finally:
            if harness and (summary := harness.summary):
                summary.command, summary.started = command, summary.started or stamp
                summary.torch_path = harness.torch_path
                summary.seconds = round(summary.seconds + time.monotonic() - began, 1)
                summary.cpu_seconds = round(summary.cpu_seconds + cpu_seconds() - cpu_before + remote, 1)
                summary.devices = {device: harness.runner.catalog.hardware(device) for device in harness.devices}
                summary.write(root)
                write_issues(root, summary.findings)


def _cpu_before() -> float:
    """What a host program used before it called us. For the command itself that is its start-up, which counts."""
    used = cpu_seconds()
    return used if used > 2.0 else 0.0
