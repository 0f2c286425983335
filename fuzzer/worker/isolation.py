"""Runs each measurement from the same state, so that no count depends on what was compiled before it."""

import contextlib
import dataclasses
import functools
import gc
import math
import os
import resource
import signal
import sys
import time
import traceback
from multiprocessing import Pipe

import psutil
import torch

from fuzzer.model.case import Case, Input, Layout, Node, Ref
from fuzzer.model.errors import InputError, WorkerBug
from fuzzer.model.measurements import MEMORY_BYTES, Ending, Measure, Measurement
from fuzzer.model.vocabulary import OPTION_GROUPS
from fuzzer.torch_internals.hooking import custom
from fuzzer.torch_internals.running.measured_compile import measure

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def isolated(job: Measure) -> Measurement:
    """CUDA does not survive a fork. There, a first compilation fills the caches and the second is measured."""
    _warm_up(job.case.device, job.lowers)
    for custom_pass in job.custom:
        custom.load(custom_pass)
    if not torch.cuda.is_initialized():
        return _in_child(job)
    if job.counts:
        measure(job)
    return _with_costs(job)


@functools.cache
def _warm_up(device: str, lowers: bool) -> None:
    """Import and register what a first compilation would, once and not in every child."""
    inputs = tuple(Input(name, Layout((32, 32))) for name in "abc")
    nodes = (
        Node("x", "torch.addmm", (Ref("a"), Ref("b"), Ref("c"))),
        Node("y", "torch.relu", (Ref("x"),)),
        Node("z", "torch.sum", (Ref("y"),)),
    )
    config = {OPTION_GROUPS[0]: {"normalization_pass": {}}}  # type: ignore[var-annotated]
    measure(Measure(Case(inputs, nodes, (Ref("y"), Ref("z")), device, config), lowers=lowers, counts=False))


def _with_costs(job: Measure) -> Measurement:
    began, resident = time.process_time(), _peak_bytes()
    gc.disable()  # finalizers would run, and be counted, at moments that depend on earlier allocations
    try:
        result = measure(job)
    finally:
        gc.enable()
    return dataclasses.replace(result, seconds=time.process_time() - began, peak_bytes=_peak_bytes() - resident)


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def _in_child(job: Measure) -> Measurement:
    ours, theirs = Pipe(duplex=False)
    if not (pid := os.fork()):
        try:
            _lower_limit(resource.RLIMIT_CPU, math.ceil(job.own_seconds))
            _lower_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + MEMORY_BYTES)
            theirs.send(_with_costs(job))
        except InputError as error:
            theirs.send(error)
        except Exception:
            theirs.send(WorkerBug(traceback.format_exc()))
        finally:
            os._exit(0)
    theirs.close()
    answer = None
    with ours, contextlib.suppress(EOFError):
        answer = ours.recv()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if isinstance(answer, Exception):
        raise answer
    ending = Ending.OVER_LIMIT if -code in (signal.SIGXCPU, signal.SIGKILL) else Ending.RAISED
    return answer or Measurement(ending, detail=f"the process ended with status {code}")


def _lower_limit(kind: int, amount: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # the hard limit is lower already
        resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1]))
