"""Says where an exception came from, in words that stay the same while a case shrinks."""

import re
import traceback
from collections import Counter

from fuzzer.model.events import Aspect, Event, Rewrite
from fuzzer.model.outcomes import Origin
from fuzzer.torch_internals.finding import code_lines
from fuzzer.torch_internals.interpreting.conditions import Gap
from oracles.differential import root_cause

_BAD_ACCESS = re.compile(r"misaligned address|illegal memory access")
_GPU_FAULT = re.compile(rf"CUDA error|CUBLAS_STATUS|{_BAD_ACCESS.pattern}")
_NO_GPU = re.compile(
    r"not linked with support for cuda|not compiled with CUDA|No CUDA GPUs|NVIDIA driver|CUDA driver"
    r"|with arguments from the 'CUDA' backend|re-initialize CUDA|hasPrimaryContext|libcuda|active drivers"
    r"|cannot be accessed from Triton"
)
_NOT_ON_CPU = re.compile(r"""Could not run '([\w:.]+)' with arguments from the 'CPU'|"(\w+)" not implemented for""")
_NOT_YET = re.compile(
    r"\b(do(es)?( not|n't) (yet|currently) (handle|support)|not (yet|currently) (supported|implemented))"
    r"|No choices to select|this is banned|NYI: "
)
TRACEBACK_FRAMES, TRACEBACK_CHARACTERS = 8, 6000
_LOWERING_FILES = ("_inductor/graph.py", "_inductor/lowering.py", "_inductor/scheduler.py", "_inductor/ir.py")


def signature(error: BaseException, inside_pass: bool, custom_files: tuple[str, ...]) -> str:
    """For a pass that raises, its own line. A pass that leaves a bad graph has none: any later step may trip."""
    cause = root_cause(error)
    frames = traceback.extract_tb(cause.__traceback__)
    if isinstance(cause, RecursionError):
        return Counter(frame.name for frame in frames).most_common(1)[0][0] if frames else ""
    own = [frame for frame in frames if "/fx_passes/" in frame.filename or frame.filename in custom_files]
    if inside_pass and (own := [frame for frame in own if not frame.name.startswith("<")]):
        # The line's text outlives its number, and the exception's type differs between real and fake tensors.
        return f"{own[-1].name}: {code_of(own[-1].line or '')[:80]}"
    if frames and "/triton/" in frames[-1].filename:  # it refuses a kernel, whichever operators that was made for
        return f"{frames[-1].name}: {type(cause).__name__}"
    return ""


def code_of(line: str) -> str:
    """Without what linters and formatters change from one release to the next."""
    return line.partition("  #")[0].rstrip(", ")


def origin(error: BaseException | None, generates_code: bool) -> Origin:
    """Where a failure lies, supposing that no pass is at fault."""
    if not generates_code:
        return Origin.DECOMPOSITION
    if error is None:
        return Origin.GENERATED_CODE
    files = [frame.filename for frame in traceback.extract_tb(root_cause(error).__traceback__)]
    if any(part in file for file in files for part in ("_inductor/codegen/", "output_code", "codecache", "/triton/")):
        return Origin.GENERATED_CODE
    return Origin.LOWERING if any(file.endswith(_LOWERING_FILES) for file in files) else Origin.DECOMPOSITION


def raised_in_torch(error: BaseException) -> Event | None:
    """The innermost line of torch's own, as the event of no pass."""
    if (raised := code_lines.raised_at(root_cause(error), in_pass=False)) is None:
        return None
    line, what = raised
    return Event(Rewrite(""), line.source, line.excerpt, aspect=Aspect.RAISES, raised=what, site=line.source.function)


def traceback_text(error: BaseException) -> str:
    """The innermost frames, without our own and without the folders of this machine."""
    cause = root_cause(error)
    frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if not code_lines.is_ours(frame.filename)]
    lines = [*traceback.format_list(frames[-TRACEBACK_FRAMES:]), *traceback.format_exception_only(cause)]
    return re.sub(r'File "[^"]*/(?=(torch|triton)/)', 'File "', "".join(lines))[:TRACEBACK_CHARACTERS]


def is_deliberate(error: BaseException) -> bool:
    """Whether torch itself says that it lacks a feature."""
    return bool(_NOT_YET.search(str(root_cause(error))))


def is_gpu_fault(error: BaseException) -> bool:
    return bool(_GPU_FAULT.search(str(root_cause(error))))


def is_bad_access(error: BaseException) -> bool:
    return bool(_BAD_ACCESS.search(str(root_cause(error))))


def is_refusal_on_gpu(error: BaseException) -> bool:
    """How a kernel refuses an index that is out of range."""
    return "device-side assert" in str(root_cause(error))


def gap_of(error: BaseException) -> str | None:
    """What `fake-cuda` lacks, if that is why this was raised."""
    if isinstance(cause := root_cause(error), Gap):
        return str(cause)
    if lacking := _NOT_ON_CPU.search(str(cause)):
        return f"the CPU has no {lacking[1] or lacking[2]}"
    return "code that needs a real GPU" if _NO_GPU.search(str(cause)) else None


def needs_lowering(error: BaseException) -> bool:
    """A pass may write a symbolic size into a call, which only generated code can evaluate."""
    frames = traceback.extract_tb(error.__traceback__)
    return "only concrete integers" in str(error) and any(frame.name == "boxed" for frame in frames)


def is_out_of_disk(error: BaseException) -> bool:
    return "No space left on device" in str(root_cause(error))
