"""Takes a case through torch.compile with a meter on each of Inductor's stages, and stops before code is generated."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx
from torch._inductor.graph import GraphLowering

from fuzzer.model.events import Rewrite
from fuzzer.model.measurements import Ending, Measure, Measurement, Nesting, Site
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import FAKE_CUDA
from fuzzer.torch_internals.hooking.recording import Recording
from fuzzer.torch_internals.hooking.work_meter import Meter, OverBudget, repeated_functions
from fuzzer.torch_internals.running import program, routes
from oracles.differential import describe, root_cause

_STAGES = {
    "pre_grad": (compile_fx, "_recursive_pre_grad_passes"),
    "joint": (compile_fx, "_recursive_joint_graph_passes"),
    "post_grad": (compile_fx, "_recursive_post_grad_passes"),
    "lowering": (GraphLowering, "run"),
    "scheduler": (GraphLowering, "_update_scheduler"),
}


class _Enough(BaseException):
    """Everything that is measured has run."""


class _MeteredRecording(Recording):
    """Tells the meter which pass is running, and remembers the stage that raised."""

    meter: Meter
    failed_stage = ""

    def running(self, rewrite: Rewrite) -> Any:
        self.meter.enter_pass(rewrite.name, sys._getframe(1))
        return super().running(rewrite)


def measure(job: Measure) -> Measurement:
    case, files = job.case, {custom.path for custom in job.custom}
    recording = _MeteredRecording(lowers=case.device != FAKE_CUDA)
    meter = recording.meter = Meter(job.calls, files)
    function, inputs = program.function_of(case), program.input_maker(case)()
    backend: Any = _without_code
    # Lowering would ask the driver about a GPU that is only pretended.
    probe = Probe(case, Route.DYNAMO if case.device == FAKE_CUDA else Route.COMPILE, job.custom, backend=backend)
    ending, detail, overflow = Ending.FINISHED, "", None
    try:
        with (
            _metered(job, recording),
            functorch_config.patch(force_non_lazy_backward_lowering=True),
            torch.set_grad_enabled(case.training),
            program.precision_of(case),
            routes.compiler(probe, function, recording) as compiled,
        ):
            program.under_autocast(case, compiled)(*inputs)
    except _Enough:
        pass
    except OverBudget:
        ending = Ending.OVER_BUDGET
    except Exception as error:
        cause = root_cause(error)
        ending, detail = Ending.OVER_LIMIT if isinstance(cause, MemoryError) else Ending.RAISED, describe(cause)
        if isinstance(cause, RecursionError):
            ending, overflow = Ending.OVERFLOWED, _overflowing(cause, recording, files)
    fired = tuple(dict.fromkeys(rewrite.name for rewrite in recording.fired))
    return Measurement(
        ending,
        meter.tallies(),
        meter.nestings() if overflow is None else overflow,
        fired,
        detail,
        sources=meter.sources,
    )


@contextlib.contextmanager
def _metered(job: Measure, recording: _MeteredRecording) -> Iterator[None]:
    def wrapped(stage: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def run_stage(*args: Any, **kwargs: Any) -> Any:
            if stage == "lowering" and not job.lowers:
                raise _Enough
            try:
                with recording.meter.stage(stage, sys._getframe()) if job.counts else contextlib.nullcontext():
                    result = original(*args, **kwargs)
            except Exception:
                recording.failed_stage = stage
                raise
            if stage == "scheduler":
                raise _Enough
            return result

        return run_stage

    with contextlib.ExitStack() as stack:
        for stage, (owner, name) in _STAGES.items():
            stack.enter_context(mock.patch.object(owner, name, wrapped(stage, getattr(owner, name))))
        yield


def _without_code(module: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
    """Inductor as torch.compile calls it. The forward graph gets a stand-in, so that the backward one is reached."""

    def inner_compile(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(_Enough):
            compile_fx.compile_fx_inner(*args, **kwargs)

        def never_run(_: list[Any]) -> None:
            raise _Enough

        never_run._boxed_call = True  # type: ignore[attr-defined]
        return never_run

    compile_fx.compile_fx(module, examples, inner_compile=inner_compile)
    raise _Enough


def _overflowing(error: RecursionError, recording: _MeteredRecording, files: set[str]) -> dict[Site, Nesting]:
    # Describing the nodes of a failed lowering can overflow again, which hides the first overflow.
    earlier = error.__context__
    while earlier is not None:
        error, earlier = earlier if isinstance(earlier, RecursionError) else error, earlier.__context__
    stack = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    pass_name = recording.inside.name if recording.inside else None
    return {
        Site(recording.failed_stage, pass_name, name): Nesting(frames, len(stack), len(stack), rank == 0)
        for rank, (name, frames) in enumerate(repeated_functions(stack, files))
    }
