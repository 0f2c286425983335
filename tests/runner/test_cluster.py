"""Against a real scheduler and two worker processes on 127.0.0.1."""

import contextlib
import json
import os
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from msgspec.structs import replace

from fuzzer.model.case import Case, Input, Layout, Node, Ref
from fuzzer.model.errors import InputError, Stopped
from fuzzer.model.outcomes import DIED
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import ReadCatalog
from fuzzer.model.routes import Route
from fuzzer.model.summary import Visit
from fuzzer.runner import cluster
from fuzzer.runner.cluster import DaskPool
from fuzzer.runner.runner import Runner
from oracles import Status

pytest.importorskip("distributed")
CASES = 30

# It changes nothing, but holds up the first case after the file `arm` appears, and says which Dask worker has it.
WAITING_PASS = """
import os, pathlib, time

def waiting(graph):
    folder = pathlib.Path({folder!r})
    try:
        (folder / "arm").rename(folder / "fired")
    except FileNotFoundError:
        return
    (folder / "holder").write_text(os.environ["WORKER_NUMBER"])
    time.sleep(60)
"""


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """The scheduler's address, and the workers' processes."""
    folder = tmp_path_factory.mktemp("dask")
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:

        def start(module, *arguments, **variables):
            command = [sys.executable, "-m", f"distributed.cli.{module}", *local, *arguments]
            environment = {**os.environ, "DASK_TEMPORARY_DIRECTORY": str(folder), **variables}
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment))
            stack.callback(process.kill)
            return process

        def address():
            with contextlib.suppress(OSError, ValueError):
                return json.loads((folder / "scheduler.json").read_text())["address"]

        start("dask_scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        options = (wait_for(address), "--no-nanny", "--nthreads", "1")
        yield address(), [start("dask_worker", *options, WORKER_NUMBER=str(number)) for number in range(2)]


def visits(folder):
    if not (folder / "run.sqlite").exists():
        return []
    with contextlib.closing(sqlite3.connect(folder / "run.sqlite")) as database:
        with contextlib.suppress(sqlite3.OperationalError):
            rows = database.execute("SELECT number, visit FROM visits ORDER BY number")
            return [(number, replace(msgspec.json.decode(visit, type=Visit), seconds=0.0)) for number, visit in rows]
        return []


def test_a_pass_travels_and_its_crash_spares_the_dask_worker(dask):
    address, workers = dask
    before = [worker.poll() for worker in workers]
    source = "import os\ndef aborting(graph):\n    os.abort()\n"
    aborting = CustomPass("aborting", Stage.PRE_GRAD, "/on/no/machine.py", source, "aborting")
    program = (Input("x", Layout((2,))),), (Node("y", "torch.relu", (Ref("x"),)),), (Ref("y"),)
    with DaskPool(address, 1, needs_gpu=False) as pool:
        runner = Runner.open(pool, (aborting,))
        failure = runner.probe(Case(*program, extra_passes=("aborting",)), Route.PRE_GRAD).failure
        assert (failure.signature, failure.inside.name) == (DIED, "aborting")
        assert runner.probe(Case(*program), Route.PRE_GRAD).status is Status.PASSED
        assert pool.remote_cpu_seconds() > 0
        pool.stop()
        with pytest.raises(Stopped):
            pool.run(ReadCatalog())
    assert [worker.poll() for worker in workers] == before


def test_gpu_work_needs_a_worker_with_a_gpu(dask, monkeypatch):
    monkeypatch.setattr(cluster, "FIRST_WORKER_SECONDS", 0)
    with pytest.raises(InputError, match="--resources GPU"), DaskPool(dask[0], None, needs_gpu=True):
        pass


def test_losing_a_worker_in_mid_case_changes_nothing(dask, fusefuzz, tmp_path):
    address, workers = dask
    (tmp_path / "waiting.py").write_text(WAITING_PASS.format(folder=str(tmp_path)))
    options = ["run", "--cases", CASES, "--seed", 5, "--level", "passes", "--device", "cpu", "--no-corpus"]
    options += ["--family", "addmm", "--custom-pass", "waiting.py:waiting@pre_grad", "--no-strict"]
    local = fusefuzz(*options, "--workers", 1, "--out", "local")
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(fusefuzz, *options, "--workers", 2, "--scheduler", address, "--out", "remote")
        wait_for(lambda: running.done() or len(visits(tmp_path / "remote")) >= 2)
        (tmp_path / "arm").touch()
        holder = tmp_path / "holder"
        wait_for(lambda: running.done() or (holder.exists() and holder.read_text()))
        assert holder.exists(), running.result().stderr
        workers[int(holder.read_text())].kill()
        remote = running.result()
    assert (remote.returncode, remote.summary["findings"]) == (0, []), remote.stderr
    assert remote.summary["cases"]["run"] == CASES
    assert visits(tmp_path / "remote") == visits(tmp_path / "local")
    assert remote.summary["passes"] == local.summary["passes"]


def test_an_unreachable_scheduler_is_bad_input(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{closed.getsockname()[1]}", "pigeon://127.0.0.1:1"):
            with pytest.raises(InputError, match="cannot reach"), DaskPool(address, 1, needs_gpu=False):
                pass


def test_a_missing_extra_is_bad_input(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"fusefuzz\[dask\]"), DaskPool("unused", 1, needs_gpu=False):
        pass
