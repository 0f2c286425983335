"""What surrounds the core of a repro script, so that `git bisect run` can trust its exit status.

The status is 1 only if the core ends in the way that was seen, 0 only if it runs to its end, and otherwise 125.
"""

import re
import textwrap
from collections.abc import Sequence

from fuzzer.model.case import Case
from fuzzer.model.operators import COLLECTIVES, FLEX, QUANTIZED
from fuzzer.model.outcomes import DIED, Failure, Origin
from fuzzer.model.passes import PassForm
from fuzzer.model.requests import CANNOT_TELL
from fuzzer.model.source import INDENT
from fuzzer.model.vocabulary import OPTION_GROUPS, is_gpu
from oracles import Kind

WIDTH = 120
_CORE = "\ndef repro():\n"
_GUARDS = f"\n\n# For `git bisect run`: exit 1 while the fault is there, 0 once it is gone, else {CANNOT_TELL}.\n"
_ERROR_TYPE = re.compile(r"(?:eager raises )?(\w+)(?::|$)")
_APART = (
    'if "torch" in sys.modules: sys.exit(verdict())',
    "if not os.fork(): sys.exit(100 + verdict())  # apart, so that dying or leaving early is never taken for a fix",
    "status = os.waitstatus_to_exitcode(os.wait()[1])",
)
_MOVED = """\
from torch._inductor.fx_passes import group_batch_fusion as batch, split_cat
known = {"pre_grad_fusion_options": {*batch.PRE_GRAD_FUSIONS, *split_cat.PRE_GRAD_PATTERNS},
         "post_grad_fusion_options": {*batch.POST_GRAD_FUSIONS, *split_cat.POST_GRAD_PATTERNS}}
for group, other in zip(known, reversed(known)):  # passes move, and torch ignores names that it lacks
    for name in options.get(group, {}).keys() - known[group]:
        assert name in known[other], f"this torch has no {name}"
        options.setdefault(other, {})[name] = options[group].pop(name)"""


def guarded(
    title: str, blocks: Sequence[Sequence[str]], case: Case, device: str, failure: Failure, passes: Sequence[PassForm]
) -> str:
    """The whole script. `blocks` are the paragraphs of its core, in which `options` is the case's config."""
    body = "\n\n".join("\n".join(block).rstrip() for block in blocks if block)
    options = {key: value for key, value in case.config.items() if key != "freezing"}
    eager = failure.origin is Origin.EAGER
    head = [*comment(title), *[f"options = {options!r}"] * bool(options and not eager), ""]
    core = textwrap.indent("\n".join([*imports_for(body), "", body]), INDENT)
    gone, shows, on_death = _verdicts(failure, "True" if eager else "compiles()")
    gone, shows, on_death = (text.replace(" and True", "") for text in (gone, shows, on_death))
    attempt = ["import torch", *_requirements(device, {} if eager else options), "repro()", f"return {gone}"]
    lines = [
        "import os, sys, traceback",
        "",
        *(_control(device, passes) if "compiles()" in gone + shows + on_death else ()),
        "def verdict():",
        "    try:",
        *(2 * INDENT + line for line in attempt),
        "    except BaseException as error:",
        "        print(trace := traceback.format_exc(), file=sys.stderr)",
        "        frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]",
        f"        return 1 if {shows} else {CANNOT_TELL}",
        "",
        *(_as_ranks(case.ranks) if case.ranks else _APART),
        f"sys.exit(status - 100 if status in (100, 101, {100 + CANNOT_TELL}) else {on_death})",
    ]
    return "\n".join(head) + _CORE + core + "\n" + _GUARDS + "\n".join(lines) + "\n"


def _as_ranks(ranks: int) -> list[str]:
    """One rank that shows the fault is enough. With `DETAIL`, torch raises where ranks disagree on a collective."""
    return [
        'if "STORE" in os.environ: sys.exit(100 + verdict())',
        "import subprocess, tempfile",
        "with tempfile.TemporaryDirectory() as folder:",
        '    shared = dict(STORE=f"file://{folder}/store", GLOO_SOCKET_IFNAME="lo", TORCH_DISTRIBUTED_DEBUG="DETAIL")',
        f"    variables = (dict(os.environ, **shared, RANK=str(rank)) for rank in range({ranks}))",
        "    ranks = [subprocess.Popen([sys.executable, __file__], env=own) for own in variables]",
        "    status = max((rank.wait() for rank in ranks), key=lambda status: (status == 101, status != 100))",
    ]


def core_of(script: str) -> str:
    """The short script within a guarded one."""
    head, found, rest = script.partition(_CORE)
    if not found:
        return script
    imports, _, body = textwrap.dedent(rest.partition(_GUARDS)[0]).partition("\n\n")
    settings = [line for line in head.split("\n") if line and not line.startswith("#")]
    return "\n\n".join([imports, *settings, body])


def comment(text: str, width: int = WIDTH) -> list[str]:
    """Any text as comment lines. Nothing in it can end the comment."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return [f"# {line}" for line in textwrap.wrap(printable.replace("coding", "coding "), width - 2)[:2]]


def imports_for(body: str) -> list[str]:
    plain = ("ast", "base64", "contextlib", "datetime", "faulthandler", "importlib", "json", "operator", "os", "re")
    modules = [name for name in (*plain, "runpy", "sys") if re.search(rf"(?<![\w./]){name}\.", body)]
    others = {r"\bF\.": "import torch.nn.functional as F", r"\bmock\.patch": "from unittest import mock"}
    others[re.escape(FLEX)] = f"import {FLEX}"
    others[r"\bdist\."] = "import torch.distributed as dist"
    others[rf"\.{COLLECTIVES}\."] = "import torch.distributed._functional_collectives  # noqa: F401"
    others[rf"\.{QUANTIZED}\."] = "import torch.ao.quantization.fx._decomposed  # noqa: F401"
    return [f"import {', '.join([*modules, 'torch'])}", *(line for use, line in others.items() if re.search(use, body))]


def _requirements(device: str, options: dict[str, object]) -> list[str]:
    """torch itself refuses a setting that it lacks."""
    lines = []
    if is_gpu(device):
        lines.append(f'assert torch.cuda.device_count() > {device.partition(":")[2] or 0}, "no such GPU"')
    return lines + _MOVED.split("\n") * any(key in options for key in OPTION_GROUPS)


def _control(device: str, passes: Sequence[PassForm]) -> list[str]:
    return [
        "def compiles():  # anything at all: if not, the toolchain or the disk is at fault",
        "    try:",
        "        import torch._inductor.config",
        *dict.fromkeys(f"        torch._inductor.config.{form.custom.stage.hook} = None" for form in passes),
        f"        return torch.compile(lambda x: x.sin())(torch.ones(9, device={device!r})) is not None",
        "    except Exception:",
        "        traceback.print_exc()",
        "",
    ]


def _verdicts(failure: Failure, control: str) -> tuple[str, str, str]:
    """Expressions: the status if the core ends, whether what it raised is the fault, and the status if it dies."""
    unknown = str(CANNOT_TELL)
    in_core = '"repro" in frames and not {"captured", "load_pass", "import_pass"} & set(frames)'
    if failure.kind is Kind.TIMEOUT:
        return "0", "False", f"1 if status == 1 and {control} else {unknown}"
    if failure.signature == DIED:
        return "0", f"isinstance(error, SystemExit) and {in_core}", f"1 if {control} else {unknown}"
    if failure.graph_check:
        return "0", '"in check_graph" in trace', unknown
    if failure.kind is Kind.ACCEPTS_INVALID:
        return f"0 if {control} else {unknown}", 'frames[2:3] in (["f"], ["backward"])', unknown
    if failure.kind is Kind.OUT_OF_BOUNDS:
        return "0", '"device-side assert" in trace', unknown
    if failure.kind is Kind.RECURSION:
        return "0", f'{in_core} and "recursion" in repr(error).lower()', unknown
    if failure.kind is Kind.CRASH:
        return "0", f'{in_core} and {_same_error(failure)} and "No space left" not in trace and {control}', unknown
    return "0", 'type(error) is AssertionError and frames[-1] in ("repro", "assert_close")', unknown


def _same_error(failure: Failure) -> str:
    """A bad graph that was seen without generating code may trip any later step, with any error."""
    named = _ERROR_TYPE.match(failure.detail)
    if named and named[1] == "RanksDisagree":
        return '("mismatch between collectives" in trace or "monitoredBarrier" in trace)'
    if named and (failure.inside or failure.origin is not Origin.DECOMPOSITION):
        return f'"{named[1]}" in trace'
    return '"ModuleNotFoundError" not in trace'
