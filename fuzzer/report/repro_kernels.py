"""The lines of a repro script that make a GPU run one kernel as the interpreter did when it saw the fault."""

import dataclasses

from fuzzer.model.outcomes import Failure, InKernel
from fuzzer.model.source import INDENT

# Longer than a small block takes.
DELAY_NANOSECONDS = 200_000
_BLOCK = "tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))"
_LAST = "tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2) - 1"


def as_shown(failure: Failure) -> Failure:
    """With the kind that a comparison of results can see."""
    kind = failure.in_kernel and failure.in_kernel.shown_as
    return dataclasses.replace(failure, kind=kind) if kind else failure


def kernel_lines(seen: InKernel | None, is_race: bool) -> list[str]:
    if seen is None:
        return []
    edits = [*(_bounded(seen) if seen.argument else ()), *(_in_order(seen) if is_race else ()), *_with_blocks(seen)]
    return [*_edited(seen, edits) * bool(edits), *(_filled(seen.fill) if seen.fill is not None else ())]


def _edited(seen: InKernel, edits: list[str]) -> list[str]:
    return [
        "from torch._inductor.async_compile import AsyncCompile",
        "load = AsyncCompile.triton",
        "def edited(self, name, source, *args, **kwargs):",
        f"    if name == {seen.place.kernel!r}:",
        *(2 * INDENT + line for line in edits),
        "    return load(self, name, source, *args, **kwargs)",
        'mock.patch.object(AsyncCompile, "triton", edited).start()',
        'mock.patch.object(torch._inductor.config, "force_disable_caches", True).start()',
    ]


def _with_blocks(seen: InKernel) -> list[str]:
    edit = f'source += f"\\ndel {{name}}.configs[1:]; {{name}}.configs[0].kwargs.update(" + {f"{seen.blocks})"!r}'
    return ["# sizes that the autotuner may choose", edit] * bool(seen.blocks)


def _in_order(seen: InKernel) -> list[str]:
    turn = f"{_LAST} - ({_BLOCK})" if seen.backwards else _BLOCK
    return [
        "# each block waits its turn, as it might have to on a busy GPU",
        f'turn = "({turn})"',
        f'wait = f"    until = tl.extra.cuda.globaltimer() + {DELAY_NANOSECONDS} * {{turn}}.to(tl.int64)\\n"',
        'wait += "    now = until - 1\\n    while now < until: now = tl.extra.cuda.globaltimer()\\n"',
        'source = re.sub(rf"^def {name}\\(.*\\n", lambda head: head[0] + wait, source, flags=re.M)',
    ]


def _bounded(seen: InKernel) -> list[str]:
    first, end = seen.bounds
    return [
        "def checked(line):  # the hardware lets such an access pass, so the kernel asserts",
        "    nodes = ast.walk(ast.parse(line[0].strip()))",
        '    call = next(n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == f"tl.{line[2]}")',
        "    offset = ast.unparse(call.args[0].right)",
        '    mask = [*map(ast.unparse, call.args[1 if line[2] == "load" else 2 :]), "None"][0].replace("None", "True")',
        f'    inside = f"(({{offset}}) >= {first}) & (({{offset}}) < {end})"',
        """    return f"{line[1]}tl.device_assert(tl.where({mask}, {inside}, True), 'out of bounds')\\n{line[0]}\"""",
        f'access = r"^( +).*?tl\\.(load|store|atomic_\\w+)\\({seen.argument} \\+ .*"',
        "source = re.sub(access, checked, source, flags=re.M)",
    ]


def _filled(byte: int) -> list[str]:
    return [
        "allocate = torch._C._dynamo.guards._empty_strided_cuda",
        "def filled(*args):  # fresh memory may hold anything",
        f"    (buffer := allocate(*args)).untyped_storage().fill_({byte})",
        "    return buffer",
        'mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cuda", filled).start()',
    ]
