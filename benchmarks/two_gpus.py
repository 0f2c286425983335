"""Compiles the same cases on two machines, and reports those whose results differ by more than rounding.

python benchmarks/two_gpus.py record FILE [--count 600] [--seed 0]    on each machine
python benchmarks/two_gpus.py compare FILE FILE
"""

import argparse
import functools
import hashlib
import json
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from fuzzer.model.operators import may_draw
from fuzzer.model.passes import Catalog
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route
from fuzzer.sources.generator import Generator, Selection
from fuzzer.sources.kernel_settings import for_compiling
from fuzzer.torch_internals.finding import catalog
from fuzzer.torch_internals.hooking.recording import Recording
from fuzzer.torch_internals.running import program, routes
from oracles import Kind, Status, compare
from oracles.observation import observe

SAME, ROUNDING, OTHER_INPUTS, BEYOND = "the same bits", "within rounding", "other inputs", "BEYOND ROUNDING"


@functools.cache
def sources(device: str) -> tuple[Catalog, Generator]:
    found = catalog.read_catalog()
    return found, Generator(found, Selection((device,), families=("kernels", "addmm", "misaligned", "matmul")))


def digest(tensors: list[torch.Tensor]) -> str:
    return hashlib.sha256(repr([tensor.detach().cpu().tolist() for tensor in tensors]).encode()).hexdigest()[:16]


def judged(device: str, seed: int, number: int) -> dict[str, str] | None:
    """The verdict, and digests of what went in and of what the compiled function gave."""
    found, generator = sources(device)
    case = for_compiling(generator.case(seed, number)[0], found.settings)
    if program.would_trip_a_gpu(case) or any(map(may_draw, case.nodes)):
        return None
    function, inputs = program.function_of(case), program.input_maker(case)
    recording = Recording(lowers=True)
    with program.precision_of(case), routes.compiler(Probe(case, Route.COMPILE), function, recording) as compiled:
        eager, compiled = program.under_autocast(case, function), program.under_autocast(case, compiled)
        verdict = compare(eager, compiled, inputs, gradients=case.training)
        if verdict.status is Status.INVALID:
            return None
        seen = [] if verdict.error else observe(compiled, inputs(), case.training).numbers()
    results = digest([tensor for _, _, tensor in seen])
    return {"verdict": str(verdict.kind or verdict.status), "inputs": digest(inputs()), "results": results}


def difference(first: dict[str, str], second: dict[str, str]) -> str:
    """Both sides are held to one float64 reference. Strides and aliases are judged only if the numbers hold."""
    if first == second:
        return SAME
    if first["inputs"] != second["inputs"]:
        return OTHER_INPUTS
    numbers_hold = first["verdict"] in (Status.PASSED, Kind.STRIDE, Kind.ALIAS)
    return ROUNDING if numbers_hold and first["verdict"] == second["verdict"] else BEYOND


def record(options: argparse.Namespace) -> None:
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        cases = list(pool.map(functools.partial(judged, options.device, options.seed), range(options.count)))
    name = "cpu" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    options.file.write_text(json.dumps({"device": name, "seed": options.seed, "cases": cases}))


def report(options: argparse.Namespace) -> None:
    first, second = (json.loads(file.read_text()) for file in options.files)
    if (first["seed"], len(first["cases"])) != (second["seed"], len(second["cases"])):
        raise SystemExit("these records are of other cases: give both the same --seed and --count")
    counts = Counter[str]()
    for number, pair in enumerate(zip(first["cases"], second["cases"], strict=True)):
        kind = difference(*pair) if all(pair) else BEYOND if any(pair) else "left out"
        counts[kind] += 1
        if kind == BEYOND:
            print(f"case {number}: {' against '.join(side['verdict'] if side else 'invalid' for side in pair)}")
    print(f"{first['device']} against {second['device']}: {dict(counts)}")
    raise SystemExit(bool(counts[BEYOND]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("file", type=Path)
    recording.add_argument("--device", default="cuda")
    recording.add_argument("--count", type=int, default=600)
    recording.add_argument("--seed", type=int, default=0)
    recording.add_argument("--workers", type=int)
    recording.set_defaults(action=record)
    comparing.add_argument("files", type=Path, nargs=2)
    comparing.set_defaults(action=report)
    options = parser.parse_args()
    options.action(options)


if __name__ == "__main__":
    main()
