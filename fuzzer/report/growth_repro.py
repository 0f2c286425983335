"""`repro.py` for growth and recursion: a loop with a size parameter, which counts work and never times it."""

import re
from collections.abc import Sequence

from fuzzer.model import curves
from fuzzer.model.case import Arg, Ref
from fuzzer.model.curves import Rate
from fuzzer.model.findings import Growth
from fuzzer.model.motif import Motif
from fuzzer.model.outcomes import Failure
from fuzzer.model.passes import PassForm
from fuzzer.model.source import INDENT, Speller, indexed, input_expressions, plain_names, scope_text
from fuzzer.model.vocabulary import torch_device
from fuzzer.report.repro import pass_lines, private_lines, settings_of
from fuzzer.report.repro_guards import guarded
from oracles import Kind

# Names of a motif's own that can stand in the script: `i` and `n` are the loop's.
_HARMLESS_NAME = re.compile(r"(?![in]$)[a-z][0-9]*|out|row")
# Inductor's recursion limit is 2,000 in some releases and 3,000 in others, which is no fix.
PAST_ONSET = 1.6


def growth_script(growth: Growth, title: str, passes: Sequence[PassForm] = (), lowers: bool = True) -> str:
    """The script stops the compiler before code generation or, without `lowers`, before lowering.

    Later stages can have blowups of their own on the same graph. Only a backward graph needs the whole compilation.
    """
    motif = growth.motif
    assert motif is not None
    device = torch_device(motif.case.device)
    main = _overflow(growth.onset) if growth.onset else _count(growth, bool(passes))
    setup = [private_lines(motif.case, passes), *_loop(motif, device), pass_lines(passes)]
    blocks = [*setup, _compile(motif, device, not growth.onset, lowers), main]
    failure = Failure(Kind.RECURSION if growth.onset else Kind.GROWTH, "")
    return guarded(title, blocks, motif.case, device, failure, passes)


class _LoopSpeller(Speller):
    """After the loop, a node of the body stands for the list of its values."""

    def __init__(self, motif: Motif, names: dict[str, str], device: str) -> None:
        super().__init__(self._ref, device)
        self._motif, self._names = motif, names
        self.in_loop = False
        self.gathered: dict[Ref, str] = {}

    def _ref(self, ref: Ref) -> str:
        if self.in_loop and (ref.name in self._motif.own or ref.name == self._motif.pieces):
            return f"{self._names[ref.name]}[i]"
        return indexed(self._names[ref.name], ref)

    def items(self, items: Sequence[Arg]) -> str:
        inner = set() if self.in_loop else {node.name for node in self._motif.body}
        texts = [
            "*" + self.gathered.setdefault(item, f"ys{len(self.gathered) or ''}")
            if isinstance(item, Ref) and item.name in inner
            else self.arg(item)
            for item in items
        ]
        return texts[0][1:] if len(texts) == 1 and texts[0].startswith("*") else f"[{', '.join(texts)}]"


def _loop(motif: Motif, device: str) -> tuple[list[str], list[str]]:
    """The function of `n`, and the one that makes its inputs."""
    case, names = motif.case, plain_names(motif.case)
    if all(map(_HARMLESS_NAME.fullmatch, names)):
        names = {name: name for name in names}
    speller = _LoopSpeller(motif, names, device)
    before, after = (
        [f"{names[node.name]} = {speller.call(node)}" for node in nodes]
        for nodes in (case.nodes[: motif.start], case.nodes[motif.stop :])
    )
    after.append(f"return {speller.items(case.outputs)}")
    speller.in_loop = True
    body = [f"{names[node.name]} = {speller.call(node)}" for node in motif.body]
    body += [f"{variable}.append({speller.arg(ref)})" for ref, variable in speller.gathered.items()]
    if motif.carried:
        variables = ", ".join(names[name] for name in motif.carried)
        body.append(f"{variables} = {', '.join(map(speller.arg, motif.carried.values()))}")
    lists = [f"{variable} = []" for variable in speller.gathered.values()]
    lines = [*before, *lists, "for i in range(n):", *(INDENT + line for line in body), *after]
    inputs = []
    for spec, text in zip(case.inputs, input_expressions(case.inputs, names, device), strict=True):
        if spec.name in motif.own:
            text = f"[{text} for _ in range(n)]"
        inputs.append(f"torch.cat([{text}] * n)" if spec.name == motif.stretched else text)
    header = f"def f({', '.join(['n', *(names[spec.name] for spec in case.inputs)])}):"
    return [header, *(INDENT + line for line in lines)], ["def inputs(n):", f"{INDENT}return [{', '.join(inputs)}]"]


def _compile(motif: Motif, device: str, counted: bool, lowers: bool) -> list[str]:
    case = motif.case
    options = "{" + "**options, " * bool(case.config.keys() - {"freezing"}) + "'fx_graph_cache': False}"
    scopes = [scope_text(scope, device) for scope in (f"autocast:{case.autocast}",) if case.autocast]
    scopes += ["torch.no_grad()"] * (not case.training and any(s.requires_grad or s.parameter for s in case.inputs))
    if not case.training:
        later = "scheduler.Scheduler.codegen" if lowers else "graph.GraphLowering.run"
        scopes += ["contextlib.suppress(Enough)", f'mock.patch("torch._inductor.{later}", side_effect=Enough)']
    call = f"torch.compile(f, {'backend=inductor, ' * counted}options={options})(n, *inputs(n))"
    lines = [f"with {', '.join(scopes)}:", INDENT + call] if scopes else [call]
    backward = ["torch._functorch.config.force_non_lazy_backward_lowering = True"] * case.training
    body = ["torch._dynamo.reset()", *backward, *lines]
    stop = ["class Enough(BaseException): ...  # what comes later does not matter here"] * (not case.training)
    return [*settings_of(case), *stop, "def compile_at(n):", *(INDENT + line for line in body)]


def _overflow(onset: int) -> list[str]:
    return [f"compile_at({round(onset * PAST_ONSET)})  # overflows from about {onset}"]


def _count(growth: Growth, by_line: bool) -> list[str]:
    file, _, name = growth.function.partition(".")
    sizes = growth.sizes[-3:]
    if growth.rate == Rate.EXPONENTIAL:
        steps = "equal steps"
        verdict = f"assert not c - b > {curves.EXPONENTIAL_RATIO} * (b - a) > 0  # a cubic would give less than 2"
    else:
        steps, factor = "each twice the last", 2 ** curves.still_growing(growth.exponent)
        verdict = f"assert not c - b > {factor:.2f} * (b - a) > 0  # linear work would give 2"
    return f"""\
def count(frame, event, arg):  # the {"lines and calls" if by_line else "Python calls"} under one function
    global work, inside
    code = frame.f_code
    if not inside and code.co_qualname.replace("<locals>.", "") == {name!r} and {file!r} in code.co_filename:
        inside = frame
    if inside:
        work += {"1" if by_line else 'event == "call"'}
        inside = None if event == "return" and frame is inside else inside
        return count{"" if by_line else " if frame is inside else None"}

def inductor(graph, example_inputs, options):
    from torch._inductor.compile_fx import compile_fx
    sys.settrace(count)
    try:
        return compile_fx(graph, example_inputs, config_patches=options)
    finally:
        sys.settrace(None)

def work_at(n):
    global work, inside
    work, inside = 0, None
    compile_at(n)
    print(f"n = {{n}}: {{work}}")
    return work

sizes = {list(sizes)}  # three sizes, {steps}
_, a, b, c = map(work_at, [sizes[0], *sizes])  # the first run fills caches
if not c: raise LookupError("the function did not run")
{verdict}""".split("\n")
