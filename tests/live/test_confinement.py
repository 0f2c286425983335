"""What a second run of the user's function may call."""

import functools
import gc
import multiprocessing
import sys
import time

import pytest

from fuzzer.worker.live.confinement import Guard
from fuzzer.worker.live.snapshot import Unrepeatable


class ProgressBar:
    def __init__(self, acquire, closed):
        self.acquire, self.closed, self.cycle = acquire, closed, self

    def __del__(self):
        self.closed.append(self.acquire(False))


def test_a_finalizer_that_happens_to_run_is_not_the_functions_doing():
    acquire, closed, collect = multiprocessing.RLock().acquire, [], functools.partial(gc.collect)
    guard = Guard(lambda frame: None, lambda operands: None)
    ProgressBar(acquire, closed)
    with guard.watching():
        collect()
    assert closed == [True]
    with pytest.raises(Unrepeatable, match="acquire"), guard.watching():
        acquire(False)


def test_nor_is_what_the_garbage_collector_calls(request):
    def timer(phase, _):
        times.append(time.perf_counter())

    times, count = [], 10 * gc.get_threshold()[0]
    gc.callbacks.append(timer)
    request.addfinalizer(lambda: gc.callbacks.remove(timer))
    with Guard(lambda frame: None, lambda operands: None).watching():
        kept = [[] for _ in range(count)]
        is_still_watched = sys.getprofile() is not None
    kept += [[] for _ in kept]
    assert is_still_watched
    assert times


def test_a_progress_bar_is_harmless_only_if_torch_makes_it():
    bars = {"__name__": "tqdm.std", "lock": multiprocessing.RLock()}
    exec("def tqdm(): return lock.acquire(False)", bars)
    interpreter = {"__name__": "torch.fx.interpreter", "tqdm": bars["tqdm"]}
    exec("def run(): return tqdm()", interpreter)
    with Guard(lambda frame: None, lambda operands: None).watching():
        assert interpreter["run"]()
    with pytest.raises(Unrepeatable, match="acquire"), Guard(lambda frame: None, lambda operands: None).watching():
        bars["tqdm"]()
