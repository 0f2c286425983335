"""The branches of lowering, the scheduler and code generation that so many cases take, beside an earlier commit's.

    python benchmarks/branches.py [--against COMMIT_OR_FOLDER] [--cases N] [--seed S]

Each side's default sources make the cases. This tree generates their code, and steers only its own side.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random

from throughput import checked_out

from fuzzer.campaign.frontier import Frontier
from fuzzer.campaign.referee import FRONTIER_SHARE
from fuzzer.model import files
from fuzzer.model.arcs import Branches
from fuzzer.model.case import Case
from fuzzer.model.decisions import generates_code
from fuzzer.model.events import jumps_in
from fuzzer.model.passes import BELOW_THE_PASSES
from fuzzer.runner.pool import LocalPool
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import LARGE, Selection
from fuzzer.sources.kernel_settings import for_compiling
from fuzzer.sources.mixer import Made, Mixer

DEVICES = ("cpu", "fake-cuda")
PARTS = {
    "Lowering": ("lowering.py", "ir.py"),
    "The scheduler": ("scheduler.py", "dependencies.py"),
    "C++": ("codegen/cpp.py",),
    "Triton": ("codegen/triton.py", "codegen/simd.py"),
}
# Both sides pass over the first cases of a run, which go through the patterns.
FIRST = 1000
_WRITING = f"""
import sys
from pathlib import Path
from fuzzer.model import files
from fuzzer.runner.pool import LocalPool
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import Selection
from fuzzer.sources.mixer import Mixer
folder, seed, count = sys.argv[1:]
with LocalPool(1, gpu=False) as pool:
    mixer = Mixer(Runner.open(pool), Selection({DEVICES}))
    made = (mixer.case(int(seed), number) for number in range({FIRST}, 10**6))
    for number, each in zip(range(int(count)), (each for each in made if each.source != {LARGE!r})):
        files.save(each.case, Path(folder, f"{{number}}.json"))
"""


def steered(runner: Runner, seed: int, frontier: Frontier) -> Iterator[Case]:
    mixer, choice = Mixer(runner, Selection(DEVICES)), Random(seed)
    for number in range(FIRST, 10**6):
        made = mixer.case(seed, number)
        if made.aims & BELOW_THE_PASSES and choice.random() < FRONTIER_SHARE and (kept := frontier.parent(choice)):
            made = mixer.relative_of(Made(kept, made.genome, made.source, made.aims), number, choice)
        if made.source != LARGE:
            yield made.case


def shares(runner: Runner, cases: Iterator[Case], count: int, frontier: Frontier) -> list[str]:
    """A worker reports each jump once, so each side gets a new one."""
    runner.executor.rest()
    seen = set()
    for _, case in zip(range(count), cases, strict=False):
        outcome = runner.rehearse(for_compiling(case, runner.catalog.settings), launches=False, scouts=True)
        frontier.learn(case, outcome)
        seen |= outcome.branches
    cells = []
    for names in PARTS.values():
        taken = total = 0
        for file in filter(generates_code, (f"torch/_inductor/{name}" for name in names)):
            branches = Branches(path := Path(runner.catalog.home, file))
            every = branches.from_lines(range(1, path.read_text().count("\n")))
            taken, total = taken + len(every & branches.taken_by(jumps_in(file, seen))), total + len(every)
        cells.append(f"{taken} of {total}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", default="99a5322")
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as tree,
        tempfile.TemporaryDirectory() as folder,
        LocalPool(1, gpu=False) as pool,
    ):
        writing = [sys.executable, "-c", _WRITING, folder, str(options.seed), str(options.cases)]
        subprocess.run(writing, cwd=checked_out(options.against, Path(tree)), check=True)
        runner, frontier = Runner.open(pool), Frontier()
        earlier = map(files.load, Path(folder).iterdir())
        print("", *PARTS, sep=" | ")
        print(options.against, *shares(runner, earlier, options.cases, Frontier()), sep=" | ", flush=True)
        print("This tree", *shares(runner, steered(runner, options.seed, frontier), options.cases, frontier), sep=" | ")


if __name__ == "__main__":
    main()
