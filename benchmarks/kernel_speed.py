"""Compiled cases per CPU second, under the interpreter and through C++, beside plain torch.compile on the same cases.

    python benchmarks/kernel_speed.py [--count 96] [--seed 0]

Plain is torch.compile for the CPU, one call (with backward, for training) beside one of eager, in a process that has
compiled before, with a fresh cache. CPU time includes the compilers'. The cases are those that a campaign would
compile: half of the `kernels` family and half from its other sources, each of which has passed at the passes level.
"""

import argparse
import contextlib
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import psutil
from msgspec.structs import replace

from fuzzer.campaign.compile_sample import MAX_NODES
from fuzzer.campaign.schedule import MAX_BATCH
from fuzzer.model.case import Case
from fuzzer.model.routes import Route, screening_route
from fuzzer.model.vocabulary import FAKE_CUDA
from fuzzer.runner.pool import LocalPool
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import Selection
from fuzzer.sources.mixer import Mixer
from oracles import Status

WARM_UP = 4


def cpu_seconds() -> float:
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (me, *me.children(recursive=True)))


def drawn(runner: Runner, seed: int) -> Iterator[Case]:
    mixers = [Mixer(runner, Selection(("cpu",), families=families)) for families in (("kernels",), ())]
    for number in itertools.count():
        case = mixers[number % 2].case(seed, number).case
        is_usual = len(case.nodes) <= MAX_NODES and not (case.extra_passes or case.config.get("freezing"))
        if is_usual and runner.probe(case, screening_route(case, runner.catalog)).status is Status.PASSED:
            yield case


def plain(cases: list[Case]) -> Iterator[str]:
    import torch

    from fuzzer.torch_internals.running import program
    from oracles.observation import observe

    for case in cases:
        torch.compiler.reset()
        function, status = program.function_of(case), "raised"
        with contextlib.suppress(Exception), torch._inductor.config.patch(case.config):
            for each in (torch.compile(function, dynamic=case.dynamic or None), function):
                for call in range(len(case.later_calls) + 1):
                    observe(program.under_autocast(case, each), program.input_maker(case, call)(), case.training)
            status = "ran"
        yield status


def ours(runner: Runner, device: str, cases: list[Case]) -> Iterator[str]:
    for first in range(0, len(cases), MAX_BATCH):
        batch = [replace(case, device=device) for case in cases[first : first + MAX_BATCH]]
        probes = [runner.probe_for(case, Route.COMPILE, screening=True) for case in batch]
        yield from (outcome.status.value for outcome in runner.outcomes_of(probes))


def cost(name: str, run: Callable[[list[Case]], Iterable[str]], cases: list[Case]) -> float:
    list(run(cases[:WARM_UP]))
    began = cpu_seconds()
    counts = Counter(run(cases[WARM_UP:]))
    seconds = (cpu_seconds() - began) / counts.total()
    print(f"{name}: {seconds:.2f} CPU seconds a case, {dict(counts)}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with LocalPool(1, gpu=False) as pool, tempfile.TemporaryDirectory() as cache:
        runner = Runner.open(pool)
        cases = list(itertools.islice(drawn(runner, options.seed), WARM_UP + options.count))
        costs = {
            device: cost(device, lambda some, d=device: ours(runner, d, some), cases) for device in (FAKE_CUDA, "cpu")
        }
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
        yardstick = cost("plain torch.compile", plain, cases)
    for device, seconds in costs.items():
        print(f"{device}: {yardstick / seconds:.2f} times the cases per CPU second")


if __name__ == "__main__":
    main()
