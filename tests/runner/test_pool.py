import itertools
import math
import os
import signal
import tempfile
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from fuzzer.model.errors import InputError, Stopped, WorkerBug, WorkerLost
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import FLOATS
from fuzzer.runner import container
from fuzzer.runner import pool as pools
from fuzzer.runner.installation import Installation, own_path
from fuzzer.runner.pool import LocalPool
from fuzzer.runner.runner import Runner
from oracles import Status
from tests.cases import relu_of_addmm
from tests.jobs import Call

HOARDING = Call(exec, ("import time; held = b'x' * (200 << 20); time.sleep(60)",))


def test_workers_stay_warm_unless_a_fresh_one_is_asked_for(pool):
    first = pool.run(Call(os.getpid))
    assert pool.run(Call(os.getpid)) == first
    assert pool.run(Call(os.getpid), fresh=True) != first


def test_a_worker_killed_while_idle_is_no_jobs_fault(pool):
    process = psutil.Process(pool.run(Call(os.getpid)))
    process.send_signal(signal.SIGKILL)
    while process.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert pool.run(Call(os.getpid)) != process.pid


def test_a_worker_that_has_grown_is_replaced():
    with LocalPool(1, gpu=False) as own:
        first = own.run(Call(os.getpid))
        own.run(Call(exec, (f"import sys; sys.leak = b'x' * {pools.GROWTH_BYTES + (50 << 20)}",)))
        assert own.run(Call(os.getpid)) != first


@pytest.mark.gpu
def test_loading_a_gpus_kernels_does_not_cost_a_worker():
    with LocalPool(1, gpu=True) as own:
        first = own.run(Call(os.getpid))
        for dtype, route in itertools.product(FLOATS, (Route.AOT, Route.COMPILE)):
            own.run(Probe(replace(relu_of_addmm(dtype, training=True), device="cuda"), route))
        assert own.run(Call(os.getpid)) == first


@pytest.mark.parametrize(
    ("gpu", "host_gib", "container_gib", "quota", "width"),
    [
        (False, 128, math.inf, math.inf, 16),
        (False, 128, math.inf, 2.5, 3),
        (False, 128, 4, math.inf, 5),
        (False, 4, 128, math.inf, 5),
        (False, 128, 0, 0.1, 1),
        (True, 128, math.inf, math.inf, 16),
        (True, 10, math.inf, math.inf, 4),
        (True, 128, 10, 8, 4),
    ],
)
def test_by_default_no_more_workers_start_than_fit(monkeypatch, gpu, host_gib, container_gib, quota, width):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=host_gib << 30))
    monkeypatch.setattr(container, "free_bytes", lambda: container_gib * 2**30)
    monkeypatch.setattr(container, "cores", lambda: quota)
    assert pools.default_width(gpu) == width


def test_a_job_that_takes_too_much_memory_is_ended(pool, monkeypatch):
    monkeypatch.setattr(pools, "JOB_MEMORY_BYTES", 50 << 20)
    with pytest.raises(WorkerLost, match="memory") as raised:
        pool.run(HOARDING)
    assert not raised.value.from_outside


def test_a_job_that_fills_a_small_container_is_ended_without_a_verdict(pool, monkeypatch):
    monkeypatch.setattr(pools, "MARGIN_BYTES", 50 << 20)
    monkeypatch.setattr(container, "free_bytes", lambda: 10 << 20)
    with pytest.raises(WorkerLost, match="the container ran out of memory") as raised:
        pool.run(HOARDING)
    assert raised.value.from_outside


def test_our_own_exception_is_not_a_failure_of_the_case(pool):
    with pytest.raises(WorkerBug, match="ZeroDivisionError"):
        pool.run(Call(divmod, (1, 0)))


def test_stopping_ends_a_running_job_and_closing_ends_the_worker():
    with LocalPool(1, gpu=False) as own:
        worker = own.run(Call(os.getpid))
        threading.Timer(0.2, own.stop).start()
        with pytest.raises(Stopped):
            own.run(Call(time.sleep, (600,)))
    assert not psutil.pid_exists(worker)


def signalled(marker, number, target="os.getpid()"):
    """A job that has a signal sent, as if from outside, the first time that it runs."""
    code = f"import os, time\nif not os.path.exists({str(marker)!r}):\n"
    return Call(exec, (code + f"    os.mkdir({str(marker)!r}); os.kill({target}, {int(number)}); time.sleep(60)",))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_job_whose_worker_is_killed_or_stopped_from_outside_runs_again(pool, monkeypatch, tmp_path, number):
    monkeypatch.setattr(pools, "STOPPED_SECONDS", 0.3)
    first = pool.run(Call(os.getpid))
    assert pool.run(signalled(tmp_path / "sent", number)) is None
    assert (tmp_path / "sent").exists()
    assert not psutil.pid_exists(first)


def test_a_worker_that_is_always_stopped_gives_no_verdict(pool, monkeypatch):
    monkeypatch.setattr(pools, "STOPPED_SECONDS", 0.2)
    source = "import signal\ndef stops(graph):\n    signal.raise_signal(signal.SIGSTOP)\n"
    runner = Runner.open(pool, (CustomPass("stops", Stage.PRE_GRAD, "stops.py", source, "stops"),))
    outcome = runner.probe(replace(relu_of_addmm(), extra_passes=("stops",)), Route.PRE_GRAD)
    assert (outcome.status, outcome.failure, outcome.detail) == (Status.INCONCLUSIVE, None, "the process was stopped")


def test_a_job_that_is_killed_at_the_same_place_each_time_has_brought_it_on_itself(pool):
    with pytest.raises(WorkerLost, match="SIGKILL") as raised:
        pool.run(Call(signal.raise_signal, (signal.SIGKILL,)))
    assert not raised.value.from_outside


def test_a_stopped_forking_process_holds_up_nothing_and_a_killed_one_is_replaced(pool, tmp_path):
    zygote, scratch = pool.run(Call(os.getppid)), pool.run(Call(tempfile.gettempdir))
    os.kill(zygote, signal.SIGSTOP)
    assert pool.run(Call(os.getppid), fresh=True) == zygote
    assert pool.run(signalled(tmp_path / "sent", signal.SIGKILL, "os.getppid()")) is None
    assert pool.run(Call(os.getppid)) != zygote
    assert not os.path.exists(scratch)


def test_a_forking_process_that_is_killed_again_and_again_is_a_clear_error(tmp_path):
    (tmp_path / "torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGKILL)")
    own = LocalPool(1, False, Installation(path=(str(tmp_path), *own_path())))
    with own, pytest.raises(InputError, match="forks the workers was killed by SIGKILL"):
        own.run(Call(os.getpid))


@pytest.mark.parametrize(
    ("driver", "variables", "seen"),
    [
        ("/dev/nvidiactl", {}, True),
        ("/dev/nvidiactl", {"CUDA": ""}, False),
        ("/dev/nvidiactl", {"HIP": "-1", "ROCR": ""}, True),
        ("/dev/kfd", {"ROCR": "1"}, True),
        ("/dev/kfd", {"ROCR": ""}, False),
        ("/dev/kfd", {"HIP": "-1"}, False),
        ("/dev/kfd", {"CUDA": "-1"}, False),
        ("/dev/kfd", {"CUDA": "", "HIP": "0"}, True),
    ],
)
def test_each_drivers_own_variables_hide_its_gpus(monkeypatch, driver, variables, seen):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {f"{name}_VISIBLE_DEVICES": value for name, value in variables.items()})
        patch.setattr(os.path, "exists", driver.__eq__)
        found = pools.machine_has_gpu()
    assert found is seen
