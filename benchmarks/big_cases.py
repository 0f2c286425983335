"""CPU seconds that fusefuzz's own code takes on deep and wide cases. Ten times the nodes should cost about ten times.

    python benchmarks/big_cases.py [SMALL LARGE]

Nothing is compiled. Judging compares the case with a twin whose results are off by 0.01, so the float64
envelope is built. Minimizing looks for one marked node in the middle. The recursion limit stays at Python's default.
"""

import gc
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from msgspec.structs import replace

from fuzzer.model import files
from fuzzer.model.case import Case, Input, Layout, ListOf, Node, Ref
from fuzzer.model.motif import Motif
from fuzzer.model.outcomes import Failure
from fuzzer.report.repro import repro_script
from fuzzer.torch_internals.running import program
from fuzzer.triage.minimize.problem import Problem
from fuzzer.triage.minimize.reducer import reduce
from oracles import Kind, Status
from oracles.differential import compare

SIZES = (2_000, 20_000)
MARK = "torch.atan"
_INPUTS = (Input("x", Layout((4, 4))), Input("w", Layout((4, 4))))
_BODY = (Node("p", "operator.mul", (Ref("x"), Ref("w"))), Node("y", "torch.tanh", (Ref("p"),)))
_JOIN = Node("out", "torch.cat", (ListOf((Ref("y"),)),))
MOTIFS = (
    Motif("deep", Case(_INPUTS, _BODY, (Ref("x"),)), 0, 2, carried={"x": Ref("y")}),
    Motif("wide", Case(_INPUTS, (*_BODY, _JOIN), (Ref("out"),)), 0, 2, own=("w",)),
)


def generated(motif: Motif, nodes: int) -> Case:
    case = motif.grown(nodes // len(motif.body))
    marked = f"y.{nodes // len(motif.body) // 2}"
    return replace(case, nodes=tuple(replace(node, op=MARK) if node.name == marked else node for node in case.nodes))


def judge(case: Case) -> None:
    eager = program.function_of(case)

    def twin(*args: torch.Tensor) -> list[torch.Tensor]:
        return [result + 0.01 for result in eager(*args)]

    verdict = compare(eager, twin, program.input_maker(case), gradients=False)
    assert verdict.status is Status.FAILED, verdict


def minimize(case: Case) -> None:
    problem = Problem(case, lambda candidate: any(n.op == MARK for n in candidate.nodes), program.describe_values)
    smallest, _ = reduce(problem)
    assert len(smallest.nodes) == 1, len(smallest.nodes)


def steps(motif: Motif, nodes: int, folder: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    case, path = generated(motif, nodes), folder / "case.json"
    yield "generating", lambda: generated(motif, nodes)
    yield "saving", lambda: files.save(case, path)
    yield "loading", lambda: files.load(path)
    yield "judging", lambda: judge(case)
    yield "minimizing", lambda: minimize(case)
    yield "printing", lambda: repro_script(case, Failure(Kind.VALUES, ""), motif.name)


def cpu_seconds(step: Callable[[], object]) -> float:
    gc.collect()
    gc.freeze()  # as in a worker: otherwise one pass over torch's own objects outweighs a short step
    began = time.process_time()
    step()
    return time.process_time() - began


def main(small: int, large: int) -> None:
    torch.set_num_threads(1)
    print(f"| Shape | Step | {small:,} nodes | {large:,} nodes | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for _, step in steps(MOTIFS[0], 20, folder):  # imports and tables are built at first use
            step()
        for motif in MOTIFS:
            pairs = zip(steps(motif, small, folder / "small"), steps(motif, large, folder / "large"), strict=True)
            for (label, first), (_, second) in pairs:
                a, b = cpu_seconds(first), cpu_seconds(second)
                print(f"| {motif.name} | {label} | {a:.3f} | {b:.3f} | {b / a:.1f} |", flush=True)


if __name__ == "__main__":
    main(*(map(int, sys.argv[1:]) if sys.argv[1:] else SIZES))
