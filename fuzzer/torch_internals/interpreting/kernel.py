"""One of Inductor's Triton kernels, with the `run` that the generated wrapper calls."""

import ast
import contextlib
import ctypes
import functools
import hashlib
import itertools
import linecache
import sys
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from unittest import mock

import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from fuzzer.model.outcomes import InKernel, KernelLine
from fuzzer.torch_internals.capturing.eager_state import unobserved
from fuzzer.torch_internals.finding.code_lines import remember_source
from fuzzer.torch_internals.interpreting import blocks, conditions, language
from fuzzer.torch_internals.interpreting.conditions import Conditions, DeviceAssertion, Gap, OutOfBounds
from fuzzer.torch_internals.interpreting.memory import Buffer, Memory, Site

# Launches of up to so many bytes are remembered, and so many of them.
REMEMBERED_BYTES, REMEMBERED_LAUNCHES = 1 << 18, 256
Block = tuple[int, ...]
TARGET = GPUTarget("cuda", 90, 32)


class _Launch(NamedTuple):
    """All that comes of one. `contents` are those of the arguments that it wrote."""

    written: dict[int, Site]
    loads_of_fill: tuple[Site, ...]
    conflicts: tuple[Site, ...]
    contents: dict[int, bytes]


_launches: OrderedDict[object, _Launch] = OrderedDict()
_lock = threading.RLock()  # the interpreter's state is global


class Kernel:
    """With `whole_storage`, the graph takes views of its own, which may reach beyond the tensors that it is given."""

    def __init__(self, name: str, source: str, whole_storage: bool, deadline: float) -> None:
        self._name, self._source, self._whole_storage, self._deadline = name, source, whole_storage, deadline
        self._tuner = _loaded(name, source)
        self._meta, self._signature = self._tuner.inductor_meta, self._tuner.triton_meta["signature"]

    def run(self, *args: Any, stream: Any = None) -> None:
        """An error of any other kind is the kernel's only if Triton's compiler refuses it too."""
        try:
            return self._run(args, sys._getframe(1))
        except (Gap, OutOfBounds, DeviceAssertion, MemoryError):
            raise
        except Exception as error:
            stumble = Gap(f"{type(error).__name__}: {str(error).partition(chr(10))[0][:80]}")
            stumble.add_note(traceback.format_exc())
        self._compile()
        raise stumble

    def _run(self, args: tuple[Any, ...], caller: FrameType) -> None:
        run = conditions.current()
        wanted, arguments = run.conditions.of_kernel(self._name), self._bound(args)
        sizes = blocks.chosen(self._tuner, arguments, wanted.config)
        place = functools.partial(self._place, caller, args)
        with _lock, unobserved():
            pointers = [i for i, name in enumerate(arguments) if self._signature.get(name, "").startswith("*")]
            buffers = {i: Buffer.of(args[i], self._whole_storage) for i in pointers}
            try:
                launch = self._remembered(arguments, buffers, sizes, wanted)
            except OutOfBounds as overrun:
                where, name = place(Site(overrun.line, overrun.argument)), list(arguments)[overrun.argument]
                overrun.seen = InKernel(where, _tunable(sizes), argument=name, bounds=overrun.bounds)
                raise
        run.configs = max(run.configs, len(self._tuner.configs))
        run.blocks[self._name] = place(next(iter(launch.written.values()), Site(0, 0))), _tunable(sizes)
        run.conflicts |= dict.fromkeys(map(place, launch.conflicts))
        run.unwritten |= dict.fromkeys(map(place, launch.loads_of_fill))
        if run.seeks_unwritten:
            run.writers |= {args[i].untyped_storage().data_ptr(): place(site) for i, site in launch.written.items()}

    def _bound(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """The wrapper leaves out what the config gives, and may add the grid."""
        names = [name for name in self._tuner.fn.arg_names if name not in self._tuner.configs[0].kwargs]
        extra = self._meta.get("extra_launcher_args", [])
        if len(names) + len(extra) > len(args):
            names = [name for name in names if self._signature.get(name) != "constexpr"]
        return dict(zip([*names, *extra], args, strict=True))

    def _remembered(
        self, arguments: dict[str, Any], buffers: dict[int, Buffer], sizes: dict[str, int], wanted: Conditions
    ) -> _Launch:
        if sum(buffer.end - buffer.start for buffer in buffers.values()) > REMEMBERED_BYTES:
            return self._launch(arguments, buffers, sizes, wanted)
        scalars = repr([value for i, value in enumerate(arguments.values()) if i not in buffers])
        key = (self._source, scalars, *sizes.items(), wanted.backwards, wanted.fill, _digest(buffers))
        if (launch := _launches.pop(key, None)) is None:
            launch = self._launch(arguments, buffers, sizes, wanted)
            launch.contents.update({i: _contents(buffers[i]) for i in launch.written})
        for i, data in launch.contents.items():
            ctypes.memmove(buffers[i].start, data, len(data))
        _launches[key] = launch
        if len(_launches) > REMEMBERED_LAUNCHES:
            _launches.popitem(last=False)
        return launch

    def _launch(
        self, arguments: dict[str, Any], buffers: dict[int, Buffer], sizes: dict[str, int], wanted: Conditions
    ) -> _Launch:
        function = language.rewritten(self._tuner.fn)
        outputs = [i for i, name in enumerate(arguments) if i in buffers and not name.startswith("in_ptr")]
        memory = Memory(buffers, function.__code__, wanted.fill, outputs)
        typed = {
            name: self._typed(name, memory.pointer(i) if i in buffers else value, buffers.get(i))
            for i, (name, value) in enumerate(arguments.items())
            if name in self._signature
        }
        grid = triton_heuristics.GridExpr.from_meta(self._meta, sizes).eval_slow(arguments)
        with language.interpreting(memory):
            body = functools.partial(function, **typed | self._constants(sizes))
            self._run_blocks(body, grid, memory, wanted.backwards)
        return _Launch(memory.written, tuple(memory.loads_of_fill), tuple(memory.conflicts()), {})

    def _constants(self, sizes: dict[str, int]) -> dict[str, Any]:
        given = {**self._tuner.triton_meta["constants"], **sizes}
        return {name: value for name, value in given.items() if name in self._tuner.fn.arg_names}

    def _typed(self, name: str, value: Any, buffer: Buffer | None) -> Any:
        """By the signature, as a GPU's launcher does. The interpreter would go by the value."""
        if (kind := self._signature[name]) == "constexpr":
            return value
        if buffer and mangle_type(buffer.tensor).replace("u1", "i1") != kind.replace("u1", "i1"):
            raise Gap("a library call whose result has another dtype on the CPU")
        if not (buffer or isinstance(value, int | float)):
            raise Gap(f"an argument of type {kind}")
        return language.scalar(value, tl.str_to_ty(kind, None))

    def _run_blocks(self, body: Callable[[], None], grid: Block, memory: Memory, backwards: bool) -> None:
        language.builder.set_grid_dim(*grid)

        def enter(block: Block) -> None:
            if time.process_time() > self._deadline:
                raise Gap("kernels that take too long to interpret")
            language.builder.set_grid_idx(*block)
            memory.enter_block(block[0] + grid[0] * (block[1] + grid[1] * block[2]))

        order = [block[::-1] for block in itertools.product(*map(range, grid[::-1]))]
        if self._meta["grid_type"] == "CooperativeReductionGrid":
            for first in range(0, len(order), grid[0]):
                _run_together(body, order[first : first + grid[0]], enter)
            return
        # The blocks of a split scan wait for those before them, and a GPU starts them in order.
        for block in order[:: -1 if backwards and self._meta["grid_type"] != "SplitScanGrid" else 1]:
            enter(block)
            body()

    def _compile(self) -> None:
        """Raises what Triton's compiler would raise for a GPU, which needs none."""
        signature = {name: self._signature.get(name, "constexpr") for name in self._tuner.fn.arg_names}
        constants = self._constants(self._tuner.configs[0].kwargs)
        triton.compile(ASTSource(self._tuner.fn, signature, constants), TARGET)

    def _place(self, caller: FrameType, args: tuple[Any, ...], site: Site) -> KernelLine:
        code = language.rewritten(self._tuner.fn).__code__
        line = max(site.line, code.co_firstlineno)
        names = _argument_names(linecache.getline(caller.f_code.co_filename, caller.f_lineno))
        buffer = names[site.argument] if len(names) == len(args) else self._tuner.fn.arg_names[site.argument]
        text = self._source.splitlines()[line - 1].strip()
        return KernelLine(self._name, line - code.co_firstlineno + 1, text, buffer)


def unlaunched() -> contextlib.AbstractContextManager[Any]:
    """Around compilations of which no result is wanted. A kernel writes zeros, which are valid as indices too."""

    def blank(kernel: Kernel, args: tuple[Any, ...], caller: FrameType) -> None:
        with unobserved():
            for name, arg in kernel._bound(args).items():
                if kernel._signature.get(name, "").startswith("*") and not name.startswith("in_ptr"):
                    arg.untyped_storage().fill_(0)

    return mock.patch.object(Kernel, "_run", blank)


@functools.lru_cache(maxsize=256)
def _loaded(name: str, source: str) -> Any:
    module = ModuleType("fusefuzz_kernel")
    module.__file__ = f"kernel-{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    remember_source(module.__file__, source)
    exec(compile(source, module.__file__, "exec"), vars(module))
    return getattr(module, name)


def _run_together(body: Callable[[], None], group: list[Block], enter: Callable[[Block], None]) -> None:
    """Blocks that meet at barriers each get a thread, and one runs at a time."""
    turn, meeting = threading.Lock(), threading.Barrier(len(group))

    def wait(_: Any) -> None:
        block = language.builder.grid_idx
        turn.release()
        try:
            meeting.wait()
        finally:
            turn.acquire()
        enter(block)

    def run(block: Block) -> None:
        with turn, language.quietly(), contextlib.suppress(threading.BrokenBarrierError):
            enter(block)
            try:
                body()
            except Exception:
                meeting.abort()
                raise

    with mock.patch.object(triton_helpers, "x_grid_barrier", wait), ThreadPoolExecutor(len(group)) as threads:
        for future in [threads.submit(run, block) for block in group]:
            future.result()


def _tunable(config: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in config.items() if blocks.BLOCK.fullmatch(name)}


def _contents(buffer: Buffer) -> bytes:
    return ctypes.string_at(buffer.start, buffer.end - buffer.start)


def _digest(buffers: dict[int, Buffer]) -> bytes:
    """Of their bytes, and of how they lie to each other."""
    digest, firsts = hashlib.sha256(), dict[int, int]()
    for i, buffer in buffers.items():
        first = firsts.setdefault(buffer.tensor.untyped_storage().data_ptr(), i)
        lie = first, buffer.start - buffers[first].start, buffer.tensor.data_ptr() - buffer.start, buffer.tensor.dtype
        digest.update(repr((*lie, buffer.end - buffer.start)).encode())
        digest.update(_contents(buffer))
    return digest.digest()


@functools.lru_cache(maxsize=256)
def _argument_names(call: str) -> list[str]:
    """As the wrapper has them. A view goes by the name of its buffer."""
    with contextlib.suppress(SyntaxError):
        if isinstance(parsed := ast.parse(call.strip(), mode="eval").body, ast.Call):
            bases = (arg.args[0] if isinstance(arg, ast.Call) and arg.args else arg for arg in parsed.args)
            return list(map(ast.unparse, bases))
    return []
