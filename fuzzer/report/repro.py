"""`repro.py`: it needs only torch, and exits 1 while the fault is there, 0 once it is gone, 125 if it cannot tell."""

from collections.abc import Sequence

from msgspec.structs import replace

from fuzzer.model.case import Case
from fuzzer.model.collectives import ALONE, WITHOUT_SHARED_MEMORY
from fuzzer.model.operators import draws_alike, is_custom, mutates
from fuzzer.model.outcomes import Failure, Origin
from fuzzer.model.own_operators import OWN_OPERATORS, spelled
from fuzzer.model.passes import CustomPass, PassForm, Stage
from fuzzer.model.private import FOLDER, HOW_TO_GET, needs_values
from fuzzer.model.requests import COMPILE_SECONDS
from fuzzer.model.source import GUARD_BYTE, GUARDING, INDENT, scope_text
from fuzzer.model.vocabulary import torch_device
from fuzzer.report.function_text import function_text
from fuzzer.report.pass_files import copy_home, copy_path, users_own
from fuzzer.report.repro_checks import comparison
from fuzzer.report.repro_guards import guarded
from fuzzer.report.repro_kernels import as_shown, kernel_lines
from oracles import Kind

LONG_LINE = 150


def repro_script(case: Case, failure: Failure, title: str, passes: Sequence[PassForm] = (), folded: bool = True) -> str:
    passes = () if failure.origin is Origin.EAGER and not any(map(is_custom, case.nodes)) else passes
    blocks = core_blocks(case, failure, passes, folded)
    return guarded(title, blocks, case, torch_device(case.device), as_shown(failure), passes)


def core_blocks(
    case: Case, failure: Failure, passes: Sequence[PassForm], folded: bool, prints: bool = True
) -> list[list[str]]:
    """The paragraphs that raise while the fault is there. They take the case's config from `options`."""
    device, kernel = torch_device(case.device), kernel_lines(failure.in_kernel, failure.kind is Kind.RACE)
    failure = as_shown(failure)
    firsts = (_as_first_call(case, call) for call in range(len(case.later_calls) + 1))
    texts = [function_text(first, device, folded, failure.guarded) for first in firsts]
    inputs, expression = _inputs(case, failure, [text.arguments for text in texts])
    calls, checks = comparison(case, failure, texts[0], expression, prints)
    main = [*_compiled(case, failure), *_in_context(case, device, calls, checks)]
    if failure.kind is Kind.TIMEOUT:
        main.insert(0, f"faulthandler.dump_traceback_later({COMPILE_SECONDS:.0f}, exit=True)")
    if failure.guarded:
        inputs = ["guards = []", *GUARDING, "", *inputs]
        main.append(f"assert all((guard == {GUARD_BYTE}).all() for guard in guards), 'a write outside an input'")
    if failure.kind is Kind.OUT_OF_BOUNDS:
        main.append("torch.cuda.synchronize()")
    installing = [*pass_lines(passes, failure.graph_check), *_joining(case, passes)]
    called = {node.op for node in case.nodes}
    defined = [
        line for name, own in OWN_OPERATORS.items() if spelled(name) in called for line in own.source.split("\n")
    ]
    return [private_lines(case, passes), defined, texts[0].lines, installing, kernel, [*inputs, *main]]


def _joining(case: Case, passes: Sequence[PassForm]) -> list[str]:
    """Each rank is a process."""
    if not case.ranks:
        return []
    fuses = case.config.get("_micro_pipeline_tp") or any("symm_mem" in form.custom.source for form in passes)
    return [
        f'rank, ranks = int(os.environ["RANK"]), {case.ranks}  # as with torchrun --nproc-per-node {case.ranks}',
        *["if dist.is_initialized(): dist.destroy_process_group()  # that of a pass's file"] * bool(passes),
        'dist.init_process_group("gloo", os.environ.get("STORE"), datetime.timedelta(minutes=2), ranks, rank)',
        *(WITHOUT_SHARED_MEMORY if fuses else ()),
    ]


def _as_first_call(case: Case, call: int) -> Case:
    numbers = tuple((value,) for value in case.numbers_of_call(call))
    return Case(case.inputs_of_call(call), case.nodes, case.outputs, later_calls=case.later_calls, numbers=numbers)


def private_lines(case: Case, passes: Sequence[PassForm]) -> list[str]:
    """The functions that read the finding's private part."""
    if needs_values(case):
        return [*_PRIVATE, "", *_CAPTURED]
    return list(_PRIVATE) if users_own(passes) else []


def _inputs(case: Case, failure: Failure, calls: list[dict[str, str]]) -> tuple[list[str], str]:
    """The lines that define the inputs, and the expression that gives them. It is a call if each side needs its own."""
    seed = f"torch.manual_seed({case.seed})"
    named = any(spec.base or spec.dynamic_dims for spec in case.inputs)

    def body(arguments: dict[str, str], lead: str) -> list[str]:
        together = ", ".join(arguments.values())
        if not named and len(together) <= LONG_LINE:
            return [f"{lead} [{together}]"]
        lines = [f"{name} = {expression}" for name, expression in arguments.items()]
        for name, spec in zip(arguments, case.inputs if named else (), strict=False):
            lines += [f"torch._dynamo.maybe_mark_dynamic({name}, {dim})" for dim in spec.dynamic_dims]
        return [*lines, f"{lead} [{', '.join(arguments)}]"]

    if len(calls) > 1:
        lines = ["def inputs(call):", INDENT + seed]
        for call, arguments in enumerate(calls):
            lines += [f"{INDENT}if call == {call}:", *(2 * INDENT + line for line in body(arguments, "return"))]
        return [*lines, ""], "inputs(call)"
    random = failure.by_draws or draws_alike(case)  # making the inputs seeds each call
    changed = failure.kind in (Kind.MUTATION, Kind.GRADIENT) or any(map(mutates, case.nodes))
    if random or changed or failure.output is not None:
        return ["def inputs():", *(INDENT + line for line in (seed, *body(calls[0], "return"))), ""], "inputs()"
    return [seed, *body(calls[0], "args =")], "args"


def pass_lines(passes: Sequence[PassForm], checked: bool = False) -> list[str]:
    """Statements that install custom passes. They need `private_lines`."""
    if not passes:
        return []
    own = users_own(passes)
    compiles = any("torch.compile" in custom.source for custom in own)
    joins = any(custom.joins_a_group for custom in own)
    lines = ["from fuzzer import AddmmActivation"] * (len(own) < len(passes))
    if any(form.is_adapted for form in passes):
        lines.append("from fuzzer import graph_pass")
    lines += [*ALONE, ""] * joins
    for *head, load in dict.fromkeys(_IMPORT_PASS if custom.module else _LOAD_PASS for custom in own):
        lines += [*["@alone()"] * joins, *head, *([_IDLE_COMPILE, INDENT + load] if compiles else [load]), ""]
    lines += _CHECK_GRAPH * checked
    lines += [f"{_names_of(form.custom)}  # for its operators" for form in passes if not form.is_installed]
    for stage in Stage:
        forms = [form for form in passes if form.is_installed and form.custom.stage is stage]
        loads = [_loaded(form.custom) + "()" * form.is_class for form in forms]
        loads = [f"graph_pass({load})" if form.is_adapted else load for form, load in zip(forms, loads, strict=True)]
        if len(forms) == 1 and not checked:
            lines.append(f"torch._inductor.config.{stage.hook} = {loads[0]}")
        elif forms:
            calls = [f"{stage}_{i}(graph{', True' * form.wants_inference})" for i, form in enumerate(forms)]
            lines += [f"{stage}_{i} = {load}" for i, load in enumerate(loads)]
            lines += [f"def {stage}(graph):", *(INDENT + line for line in (*calls, *["check_graph(graph)"] * checked))]
            lines.append(f"torch._inductor.config.{stage.hook} = {stage}")
    return [*lines, "torch._inductor.config.fx_graph_cache = False  # it cannot see that a pass's file has changed"]


def _loaded(custom: CustomPass) -> str:
    return custom.attribute if custom.is_built_in else f"{_names_of(custom)}[{custom.attribute!r}]"


def _names_of(custom: CustomPass) -> str:
    if custom.module:
        return f"import_pass({custom.module!r}, {str(custom.home)!r}, {str(copy_home(custom))!r})"
    return f"load_pass({custom.path!r}, {str(copy_path(custom))!r})"


_PRIVATE = (
    "def private(name):  # a file that is not shared: in the run's folder, or else beside this script",
    "    here = os.path.dirname(os.path.realpath(__file__))",
    f'    kept = os.path.normpath(os.path.join(here, "../../{FOLDER}", os.path.basename(here), name))',
    f'    found = [path for path in (kept, os.path.join(here, "{FOLDER}", name)) if os.path.exists(path)]',
    "    if not found:",
    f'        print(f"{{kept}} is missing. Values and sources are private; {HOW_TO_GET}", file=sys.stderr)',
    "    return found[0] if found else kept",
)
_CAPTURED = (
    "def captured(i):  # the fault needs these very values",
    '    spec = json.load(open(private("case.json")))["inputs"][i]',
    '    data = bytearray(base64.b64decode(spec["data"]["captured"]))',
    '    return torch.frombuffer(data, dtype=getattr(torch, spec.get("dtype", "float32"))).clone()',
)
_IDLE_COMPILE = (
    '    with mock.patch("torch.compile", lambda f=None, **_: f or (lambda f: f)):  # the file may be a script too'
)
_IMPORT_PASS = (
    "def import_pass(name, home, copy):  # as installed, or from where it was, or else its copy",
    "    sys.path += [home, private(copy)]",
    "    return vars(importlib.import_module(name))",
)
_LOAD_PASS = (
    "def load_pass(path, copy):  # the file as it is now or, on another machine, its copy",
    "    path = path if os.path.exists(path) else private(copy)",
    "    sys.path.append(os.path.dirname(path))",
    "    return runpy.run_path(path)",
)
_CHECK_GRAPH = (
    "def check_graph(graph):",
    "    graph.lint()",
    "    def value(node):",
    '        return node.meta.get("val", node.meta.get("example_value"))',
    "    for node in graph.nodes:",
    "        are_tensors = all(torch.is_tensor(value(n)) for n in (node, *node.all_input_nodes))",
    '        if node.op in ("call_function", "call_method") and are_tensors:',
    "            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)",
    "            function = node.target if callable(node.target) else getattr(torch.Tensor, node.target)",
    "            result = function(*args, **kwargs)",
    "            assert (result.dtype, result.shape) == (value(node).dtype, value(node).shape), node",
    "",
)


def settings_of(case: Case) -> list[str]:
    """What `options` cannot set. Dynamo reads `freezing` before they apply."""
    lines = ["torch.backends.cuda.matmul.allow_tf32 = True"] * case.tf32
    return lines + ["torch._inductor.config.freezing = True"] * bool(case.config.get("freezing"))


def _compiled(case: Case, failure: Failure) -> list[str]:
    if failure.origin is Origin.EAGER:
        return settings_of(replace(case, config={}))
    # A graph break would leave a part to eager, and the fault would seem to be gone.
    arguments = ["f", "fullgraph=True", *["dynamic=True"] * case.dynamic]
    arguments += ["options=options"] * bool(case.config.keys() - {"freezing"})
    return [*settings_of(case), f"compiled = torch.compile({', '.join(arguments)})"]


def _in_context(case: Case, device: str, calls: list[str], checks: list[str]) -> list[str]:
    needs_no_grad = not case.training and any(spec.requires_grad or spec.parameter for spec in case.inputs)
    scopes = ["no_grad"] * bool(needs_no_grad or case.config.get("freezing"))
    scopes += [f"autocast:{case.autocast}"] * bool(case.autocast)
    if scopes:
        header = f"with {', '.join(scope_text(scope, device) for scope in scopes)}:"
        calls = [header, *(INDENT + line for line in calls)]
    lines = calls + checks
    if case.later_calls:
        return [f"for call in range({len(case.later_calls) + 1}):", *(INDENT + line for line in lines)]
    return lines
