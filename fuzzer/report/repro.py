"""`repro.py`: a script that needs only torch, exits 1 while the fault is there, 0 once it is gone, 125 if it cannot tell."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from fuzzer.case.model import Case, Fill
from fuzzer.case.source import INDENT, scope_text
from fuzzer.case.vocabulary import FAKE_CUDA, OPTION_GROUPS, is_gpu
from fuzzer.execute.lab import DIED
from fuzzer.execute.protocol import COMPILE_SECONDS, Failure, Origin
from fuzzer.passes import CustomPass, Stage
from fuzzer.report.function_text import FunctionText, function_text
from oracles import Kind

CANNOT_TELL = 125
WIDTH = 118


@dataclass(frozen=True)
class PassForm:
    """A custom pass, with how its name becomes something that Inductor can call."""

    custom: CustomPass
    is_class: bool = False
    wants_inference: bool = False


def comment(text: str) -> list[str]:
    """Any text as comment lines. Nothing in it can end the comment."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return [f"# {line}" for line in textwrap.wrap(printable.replace("coding", "coding "), WIDTH)[:2]]


def repro_script(case: Case, failure: Failure, title: str, passes: Sequence[PassForm] = (), folded: bool = True) -> str:
    device = "cuda" if case.device == FAKE_CUDA else case.device
    text = function_text(case, device, folded)
    calls = [text.arguments] + [
        function_text(_as_first_call(case, call), device, folded).arguments
        for call in range(1, len(case.later_calls) + 1)
    ]
    main = [*_compiled(case, failure, passes), *_run(case, failure, text, device, len(calls) > 1)]
    blocks = [
        guard_lines(case, device, passes),
        _captured(case),
        text.lines,
        _inputs(case, calls),
        _as_program(main, failure),
    ]
    body = "\n\n".join("\n".join(block) for block in blocks if block)
    return "\n".join([*comment(title), *imports_for(body), "", body, ""])


def imports_for(body: str) -> list[str]:
    plain = ("base64", "faulthandler", "json", "operator", "os", "runpy", "subprocess", "sys")
    modules = [name for name in plain if re.search(rf"(?<![\w./]){name}\.", body)]
    functional = ["import torch.nn.functional as F"] * bool(re.search(r"\bF\.", body))
    return [f"import {', '.join([*modules, 'torch'])}", *functional]


def _as_first_call(case: Case, call: int) -> Case:
    return Case(case.inputs_of_call(call), case.nodes, case.outputs, later_calls=case.later_calls)


def guard_lines(case: Case, device: str, passes: Sequence[PassForm]) -> list[str]:
    """Leave with 125 where the device, a pass or a setting is absent: torch ignores some unknown names silently."""
    lines, absent = [], []
    if is_gpu(device):
        index = device.partition(":")[2]
        absent.append(f"torch.cuda.device_count() <= {index}" if index else "not torch.cuda.is_available()")
    absent += [f"not os.path.exists({form.custom.path!r})" for form in passes]
    for key in OPTION_GROUPS:
        if names := sorted(case.config.get(key, {})):
            stage = key.removesuffix("_fusion_options").upper()
            lines = ["from torch._inductor.fx_passes import group_batch_fusion as batch, split_cat"]
            registered = f"{{*batch.{stage}_FUSIONS, *split_cat.{stage}_PATTERNS}}"
            absent.append(f"{names[0]!r} not in {registered}" if len(names) == 1 else f"{set(names)} - {registered}")
    if settings := sorted(case.config.keys() - {*OPTION_GROUPS, "freezing"}):
        absent.append(f"not set({settings}) <= set(torch._inductor.list_options())")
    return [*lines, f"if {' or '.join(absent)}: sys.exit({CANNOT_TELL})"] if absent else []


def _captured(case: Case) -> list[str]:
    if not any(spec.data.fill is Fill.CAPTURED for spec in case.inputs):
        return []
    return [
        "def captured(i):  # the fault needs these very values, which are in case.json",
        INDENT + 'spec = json.load(open(os.path.join(os.path.dirname(__file__), "case.json")))["inputs"][i]',
        INDENT + 'data = bytearray(base64.b64decode(spec["data"]["captured"]))',
        INDENT + 'return torch.frombuffer(data, dtype=getattr(torch, spec.get("dtype", "float32"))).clone()',
    ]


def _inputs(case: Case, calls: list[dict[str, str]]) -> list[str]:
    seed = f"torch.manual_seed({case.seed})"
    named = any(spec.base or spec.dynamic_dims for spec in case.inputs)

    def body(arguments: dict[str, str]) -> list[str]:
        together = ", ".join(arguments.values())
        if not named and len(together) <= WIDTH - 12:
            return [f"return [{together}]"]
        lines = [f"{name} = {expression}" for name, expression in arguments.items()]
        for name, spec in zip(arguments, case.inputs if named else (), strict=False):
            lines += [f"torch._dynamo.maybe_mark_dynamic({name}, {dim})" for dim in spec.dynamic_dims]
        return [*lines, f"return [{', '.join(arguments)}]"]

    if len(calls) == 1:
        return ["def inputs():", *(INDENT + line for line in (seed, *body(calls[0])))]
    lines = ["def inputs(call):", INDENT + seed]
    for call, arguments in enumerate(calls):
        lines += [f"{INDENT}if call == {call}:", *(2 * INDENT + line for line in body(arguments))]
    return lines


def pass_lines(passes: Sequence[PassForm], checked: bool = False) -> list[str]:
    """Statements that install custom passes."""
    lines = []
    for stage in Stage:
        forms = [form for form in passes if form.custom.stage is stage]
        loads = [f"runpy.run_path({f.custom.path!r})[{f.custom.attribute!r}]{'()' * f.is_class}" for f in forms]
        if len(forms) == 1 and not checked:
            lines.append(f"torch._inductor.config.{stage.hook} = {loads[0]}")
        elif forms:
            calls = [f"{load}(graph{', True' * form.wants_inference})" for load, form in zip(loads, forms, strict=True)]
            lines += [f"def {stage}(graph):", *(INDENT + line for line in (*calls, *_GRAPH_CHECK * checked))]
            lines.append(f"torch._inductor.config.{stage.hook} = {stage}")
    # The cache cannot see that a pass's file has changed.
    return [*lines, "torch._inductor.config.force_disable_caches = True"] if lines else []


_GRAPH_CHECK = (
    "graph.lint()",
    'value = lambda node: node.meta.get("val", node.meta.get("example_value"))',
    "for node in graph.nodes:",
    '    if node.op == "call_function" and all(torch.is_tensor(value(n)) for n in (node, *node.all_input_nodes)):',
    "        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)",
    "        result = node.target(*args, **kwargs)",
    "        assert (result.dtype, result.shape) == (value(node).dtype, value(node).shape), node",
)


def _compiled(case: Case, failure: Failure, passes: Sequence[PassForm]) -> list[str]:
    lines = pass_lines(passes, failure.graph_check)
    if case.tf32:
        lines.append("torch.backends.cuda.matmul.allow_tf32 = True")
    options = dict(case.config)
    if options.pop("freezing", False):
        lines.append("torch._inductor.config.freezing = True")  # Dynamo reads it before `options` apply
    if failure.origin is Origin.EAGER:
        return lines
    arguments = ["f", *["dynamic=True"] * case.dynamic, *[f"options={options!r}"] * bool(options)]
    return [*lines, f"compiled = torch.compile({', '.join(arguments)})"]


def _run(case: Case, failure: Failure, text: FunctionText, device: str, several_calls: bool) -> list[str]:
    inputs = "inputs(call)" if several_calls else "inputs()"
    calls, checks = _comparison(case, failure, text, inputs)
    needs_no_grad = not case.training and any(spec.requires_grad or spec.parameter for spec in case.inputs)
    scopes = ["no_grad"] * bool(needs_no_grad or case.config.get("freezing"))
    scopes += [f"autocast:{case.autocast}"] * bool(case.autocast)
    if scopes:
        calls = [
            f"with {', '.join(scope_text(scope, device) for scope in scopes)}:",
            *(INDENT + line for line in calls),
        ]
    lines = calls + checks
    if several_calls:
        return [f"for call in range({len(case.later_calls) + 1}):", *(INDENT + line for line in lines)]
    return lines


def _comparison(case: Case, failure: Failure, text: FunctionText, inputs: str) -> tuple[list[str], list[str]]:
    """The lines that call the function, and those that check what it gave."""
    kind, leaves = failure.kind, "torch.utils._pytree.tree_leaves({})"
    outputs = "[{}]" if text.single else "{}"
    grouped = any(expression.startswith("[") for expression in text.arguments.values())
    flat = leaves if grouped else "{}"
    close = "" if failure.tolerance is None else f", rtol=0, atol={failure.tolerance:.2g}"
    close += ", equal_nan=True" * any(spec.data.poison or spec.data.fill is Fill.CAPTURED for spec in case.inputs)
    backward = [
        "def gradients(outputs, args):",
        f"    roots = [(i, y) for i, y in enumerate({outputs.format('outputs')}) if y.requires_grad]",
        "    sum((y * torch.arange(i, i + y.numel()).cos().view(y.shape).to(y)).sum() for i, y in roots).backward()",
        f"    return [torch.zeros_like(x) if x.grad is None else x.grad for x in {flat.format('args')} if x.requires_grad]",
    ]
    if failure.origin is Origin.EAGER and kind is not Kind.CRASH:
        wide = "lambda x: x.detach().cpu().double().clone().requires_grad_(x.requires_grad) if x.is_floating_point() else x.cpu()"
        calls = [
            f"ours, theirs = {inputs}, torch.utils._pytree.tree_map({wide}, {inputs})",
            "actual, expected = f(*ours), f(*theirs)",
        ]
        close += ", check_dtype=False, check_device=False"
    elif kind in (Kind.MUTATION, Kind.GRADIENT, Kind.ALIAS):
        calls = [f"ours, theirs = {inputs}, {inputs}", "actual, expected = compiled(*ours), f(*theirs)"]
    elif kind is Kind.ACCEPTS_INVALID:
        return [
            "try:",
            f"    compiled(*{inputs})",
            "except Exception:",
            "    sys.exit(0)",
            f"f(*{inputs})  # raises, so the compiled function should have",
        ], []
    elif kind in (Kind.CRASH, Kind.RECURSION, Kind.TIMEOUT) or failure.graph_check:
        call = f"{'f' if failure.origin is Origin.EAGER else 'compiled'}(*{inputs})"
        if not case.training:
            return [call], []
        return [f"actual = {call}"], [f"sum(y.sum() for y in {outputs.format('actual')} if y.requires_grad).backward()"]
    else:
        calls = [f"actual, expected = compiled(*{inputs}), f(*{inputs})"]
    if kind is Kind.GRADIENT:
        return calls, [
            *backward,
            f"torch.testing.assert_close(gradients(actual, ours), gradients(expected, theirs){close})",
        ]
    if kind is Kind.MUTATION:
        return calls, [f"torch.testing.assert_close(ours, theirs{close})"]
    if kind is Kind.ALIAS:
        return calls, [
            "def overlaps(*tensors):",
            "    cells = [{t.data_ptr() + t.element_size() * sum(i * s for i, s in zip(index, t.stride()))",
            "              for index in torch.ones(t.shape).nonzero().tolist()} for t in tensors]",
            "    return {(i, j) for i, a in enumerate(cells) for j, b in enumerate(cells[:i]) if a & b}",
            f"assert overlaps(*{flat.format('ours')}, {'*' * (not text.single)}actual) <= "
            f"overlaps(*{flat.format('theirs')}, {'*' * (not text.single)}expected), 'an output shares memory'",
        ]
    property_ = {
        Kind.DTYPE: "y.dtype",
        Kind.SHAPE: "y.shape",
        Kind.STRIDE: "[s for n, s in zip(y.shape, y.stride()) if n > 1]",
    }
    if kind in property_:
        listing = f"[{property_[kind]} for y in {outputs.format('out')}]"
        return calls, [f"got, want = ({listing} for out in (actual, expected))", "assert got == want, (got, want)"]
    return calls, [f"torch.testing.assert_close(actual, expected{close})"]


def _as_program(main: list[str], failure: Failure) -> list[str]:
    """A hang or a dead process must still end in exit status 1."""
    if failure.kind is Kind.TIMEOUT:
        return [f"faulthandler.dump_traceback_later({COMPILE_SECONDS:.0f}, exit=True)", *main]
    if failure.signature == DIED:
        child = "sys.exit(subprocess.run([sys.executable, __file__, 'child']).returncode != 0)"
        return ["if sys.argv[1:] != ['child']:  # the process dies, so run it apart", INDENT + child, *main]
    return main
