"""Branch coverage of the passes: the jumps from line to line that their code takes while it runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from torch._inductor import fx_passes

from fuzzer.model.passes import CustomPass
from fuzzer.torch_internals.recording import Recording

FILES = ("group_batch_fusion", "split_cat", "decompose_mem_bound_mm", "pad_mm", "post_grad", "pre_grad")


@functools.cache
def pass_files() -> dict[str, str]:
    return {str(Path(fx_passes.__file__).with_name(f"{name}.py")): name for name in FILES}


@contextlib.contextmanager
def traced(recording: Recording, custom: Sequence[CustomPass]) -> Iterator[None]:
    """Fills `recording.branches` with `file:from:to`, where 0 stands for leaving the function.

    Tracing is on only inside passes, since it slows every call that is made while it is on.
    """
    files = pass_files() | {custom_pass.code.path: custom_pass.name for custom_pass in custom}
    arcs: set[tuple[str, int, int]] = set()

    def on_call(frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        name = files.get(frame.f_code.co_filename)
        if name is None:
            return None
        last = frame.f_lineno

        def on_line(frame: FrameType, event: str, _: Any) -> Callable[..., Any]:
            nonlocal last
            line = frame.f_lineno if event == "line" else 0
            arcs.add((name, last, line))
            last = frame.f_lineno
            return on_line

        return on_line

    recording.tracer = on_call
    try:
        yield
    finally:
        recording.branches.update(f"{name}:{start}:{end}" for name, start, end in arcs)
