"""Our minimizer beside torch._functorch.fx_minifier: the same graphs, the same planted faults, the same test.

Both run in this process and ask the same question of each candidate (run the pass, compare with eager), so the
difference is in the search alone. A third figure gives the minifier its usual test, plain torch.compile.

python benchmarks/minifier.py
"""

import argparse
import contextlib
import copy
import io
import operator
import tempfile

import torch
from torch import fx
from torch._functorch.fx_minifier import minifier

from fuzzer.model.case import Case, Input, Layout, Node, Ref
from fuzzer.model.summary import cpu_seconds
from fuzzer.torch_internals.running.fx_graph import build_module
from fuzzer.torch_internals.running.program import describe_values, input_maker
from fuzzer.triage.minimize.problem import Problem
from fuzzer.triage.minimize.reducer import reduce
from oracles import compare


def wrong_erf(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.erf):
        node.target = torch.tanh


def drops_alpha(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.addmm):
        node.kwargs = {}


def wrong_last_of_five(graph: fx.Graph) -> None:
    """Like a batch fusion, it needs a group."""
    group = graph.find_nodes(op="call_function", target=torch.addmm)
    if len(group) >= 5:
        group[-1].kwargs = {"beta": 0}


def towers(width: int, odd: int) -> Case:
    inputs, nodes = [], []
    for i in range(width):
        operands = [
            Input(f"{role}{i}", Layout(shape)) for role, shape in (("b", (24,)), ("x", (16, 48)), ("w", (48, 24)))
        ]
        inputs += operands
        nodes.append(
            Node(f"y{i}", "torch.addmm", tuple(Ref(s.name) for s in operands), {"alpha": 3} if i == odd else {})
        )
        nodes.append(Node(f"r{i}", "torch.relu", (Ref(f"y{i}"),)))
        nodes.append(Node(f"z{i}", "operator.mul", (Ref(f"r{i}"), i + 2)))
    return Case(tuple(inputs), tuple(nodes), tuple(Ref(f"z{i}") for i in range(width)))


def chain(depth: int, odd: int) -> Case:
    nodes = [Node(f"v{i + 1}", "torch.erf" if i == odd else "torch.neg", (Ref(f"v{i}"),)) for i in range(depth)]
    return Case((Input("v0", Layout((32, 48))),), tuple(nodes), (Ref(f"v{depth}"),))


FAULTS = {
    "one bad member of 16 towers": (towers(16, 11), drops_alpha),
    "one bad member of 128 towers": (towers(128, 77), drops_alpha),
    "a group of five, in 16 towers": (towers(16, -1), wrong_last_of_five),
    "one bad link in a chain of 300": (chain(300, 170), wrong_erf),
}


def fails(module: fx.GraphModule, args: list[torch.Tensor], fault, compiles: bool = False) -> bool:
    if compiles:
        torch.compiler.reset()
        other = torch.compile(module.forward, options={"pre_grad_custom_pass": fault, "fx_graph_cache": False})
    else:
        other = copy.deepcopy(module)
        fault(other.graph)
        other = fx.Interpreter(other).run
    return compare(
        fx.Interpreter(module).run if not compiles else module, other, lambda: [t.clone() for t in args]
    ).failed


def ours(case: Case, fault) -> tuple[int, int]:
    def shows_fault(candidate: Case) -> bool:
        return fails(build_module(candidate, None), input_maker(candidate)(), fault)

    small, _ = reduce(Problem(case, shows_fault, describe_values))
    return len(small.nodes), sum(t.numel() for t in input_maker(small)())


def theirs(case: Case, fault, compiles: bool) -> tuple[int, int]:
    module = fx.GraphModule(torch.nn.Module(), build_module(case, None).graph)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        small, args = minifier(
            module, input_maker(case)(), lambda m, a: fails(m, a, fault, compiles), lambda *_: None, save_dir=scratch
        )
    calls = [node for node in small.graph.nodes if node.op.startswith("call") and node.target is not operator.getitem]
    return len(calls), sum(t.numel() for t in args)


def timed(function, *args) -> tuple[str, float]:
    start = cpu_seconds()
    nodes, elements = function(*args)
    seconds = cpu_seconds() - start
    return f"{nodes} operators, {elements} elements, {seconds:.1f} s", seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--with-compile", action="store_true", help="also the third figure, which takes minutes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ours(towers(2, 1), drops_alpha), theirs(towers(2, 1), drops_alpha, options.with_compile)  # warm both up
    for name, (case, fault) in FAULTS.items():
        text, seconds = timed(ours, case, fault)
        print(f"{name}\n  fusefuzz: {text}")
        for compiles in (False, True)[: 1 + options.with_compile]:
            text, other = timed(theirs, case, fault, compiles)
            print(
                f"  minifier{' with torch.compile' * compiles}: {text} ({other / seconds:.1f} times ours)", flush=True
            )


if __name__ == "__main__":
    main()
