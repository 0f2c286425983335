"""Tells an exception that shows a fault of the compiler from one that the program has to expect."""

import traceback

import torch
from torch._dynamo import exc

from fuzzer.worker import crashes
from oracles import Kind, Status, Verdict
from oracles.differential import describe, root_cause

_OF_THE_MACHINE = ("InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton", "OutOfMemoryError", "MemoryError")
_FAULTS_OF_DYNAMO = (exc.BackendCompilerFailed, exc.InternalTorchDynamoError, exc.TorchRuntimeError)
# torch says so when the program breaks one of its rules.
_RULES = (
    "CUDAGraphs",
    "donated buffer",
    "double backward",
    "fake impl",
    "GuardOnDataDependent",
    "Constraints violated",
)


def of_exception(error: Exception) -> Verdict | None:
    """For one that a compiled call raised and eager does not. None if torch declines the program, as it may."""
    cause, name = root_cause(error), type(error).__name__
    if type(cause).__name__ in _OF_THE_MACHINE or crashes.is_out_of_disk(error):
        return Verdict(Status.INCONCLUSIVE, detail=f"this machine cannot run it: {describe(error)}")
    if name == "_StopRecomputationError" or isinstance(cause, Warning):
        return None
    if crashes.is_deliberate(error) or any(rule in describe(error) for rule in _RULES):
        return None
    if isinstance(error, exc.TorchDynamoException | exc.FailOnRecompileLimitHit) and not is_compilers(error):
        return None
    kind = Kind.RECURSION if isinstance(cause, RecursionError) else Kind.CRASH
    outline = f"it raises {type(cause).__name__}"
    return Verdict(Status.FAILED, kind, f"it raises {describe(error)}", outline=outline)


def is_compilers(error: BaseException) -> bool:
    """Whether it was raised while a graph was compiled, or by generated code."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    inductor = getattr(torch._inductor.exc, "InductorError", ())
    return isinstance(error, (*_FAULTS_OF_DYNAMO, inductor)) or any(m.startswith("torch._inductor.") for m in modules)
