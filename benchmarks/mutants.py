"""Mutation testing: the share of small regressions in torch's own passes that `fusefuzz diff` catches in time.

    python benchmarks/mutants.py [--seed S] [--count N] [--labels FILE] [--jobs N] [--time T] [--out DIR] [-- OPTIONS]

A mutant is one mechanical edit of the installed torch, given to `diff` as a patch. A pass is drawn first, from those
that cases on `--device` can reach, and then a place in the code that it runs. `--harmless` draws edits that change no
behaviour instead, all of which have to be green. With `--below`, a file below the passes is drawn in place of a pass,
and then a function that some case of the `kernels` family runs. `--show` prints the patches and runs nothing.

FILE is JSON, from the name of each mutant that can change no result here to the reason. Those are left out.
"""

import argparse
import ast
import functools
import json
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mutations import Mutant, harmless_edits, regressions
from reviewing import patch_between, review

from fuzzer.diff.owners import first_line
from fuzzer.model.requests import MapPasses
from fuzzer.model.routes import Route
from fuzzer.runner.pool import LocalPool, available_cores
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import Generator, Selection

PASSES = "torch/_inductor/fx_passes"
CASES_BELOW = 12


def code_of_passes(devices: tuple[str, ...]) -> tuple[Path, dict[str, set[tuple[str, int]]]]:
    """Where torch lies, and for each pass the file and first line of the functions that it may run."""
    with LocalPool(1, gpu=False) as pool:  # so a seed draws the same mutants on any machine
        catalog = Runner.open(pool).catalog
        home, generator = Path(catalog.home), Generator(catalog, Selection(devices))
        mapped = pool.run(MapPasses(tuple(str(path.relative_to(home)) for path in (home / PASSES).glob("*.py"))))
    functions = defaultdict(set)
    for rewrite, code in mapped.items():
        target = catalog.targets.get(rewrite.name)
        if target and not target.unreached and any(generator.can_run(target, device) for device in devices):
            functions[rewrite.name] |= code
    return home, functions


def code_below(devices: tuple[str, ...]) -> tuple[Path, dict[str, set[tuple[str, int]]]]:
    """The same for each file of lowering, the scheduler and code generation."""
    functions = defaultdict(set)
    with LocalPool(1, gpu=False) as pool:
        runner = Runner.open(pool)
        generator = Generator(runner.catalog, Selection(devices, families=("kernels",)))
        for case in (generator.case(0, number).case for number in range(CASES_BELOW)):
            for jump in runner.probe(case, Route.COMPILE, scouts=True, validates=False).branches:
                file, start, end = jump.split(":")
                if int(end) in _bodies_in(Path(runner.catalog.home, file)).get(int(start), ()):
                    functions[file].add((file, int(start)))
    return Path(runner.catalog.home), functions


@functools.cache
def _bodies_in(path: Path) -> dict[int, range]:
    """By each function's first line. A call jumps from there into the body, and an import jumps past it."""
    functions = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef))
    return {first_line(node): range(node.body[0].lineno, node.end_lineno + 1) for node in functions}


def drawn(home: Path, functions: dict[str, set[tuple[str, int]]], seed: int, harmless: bool) -> Iterator[Mutant]:
    edits = defaultdict(list)
    for file in sorted({file for own in functions.values() for file, _ in own}):
        text = (home / file).read_text()
        for function in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)):
            edits[file, first_line(function)] += (harmless_edits if harmless else regressions)(file, text, function)
    left = {name: [edit for place in sorted(own) for edit in edits[place]] for name, own in sorted(functions.items())}
    choice, seen = random.Random(seed), set()
    while names := [name for name, own in left.items() if own]:
        own = left[choice.choice(names)]
        kind = choice.choice(sorted({edit.kind for edit in own}))
        own.remove(mutant := choice.choice([edit for edit in own if edit.kind == kind]))
        if mutant.name not in seen:
            seen.add(mutant.name)
            yield mutant


def patch_of(mutant: Mutant, home: Path, context: int = 3) -> str:
    text = (home / mutant.file).read_text()
    return patch_between(text, mutant.applied(text), mutant.file, context)


def reviewed(mutant: Mutant, home: Path, out: Path, options: argparse.Namespace) -> str:
    """`caught`, `late` if that took overtime, `green`, or the exit status."""
    settings = [f"--time={options.time}s", f"--seed={options.seed}", f"--workers={available_cores() // options.jobs}"]
    settings += [f"--device={device}" for device in options.device] + options.rest
    status, seconds, account = review(patch_of(mutant, home), out / mutant.name.replace(" ", "-"), *settings)
    fate = {0: "green", 1: "caught" if seconds <= options.time else "late"}.get(status, f"exit {status}")
    if "does not load its passes" in account:
        fate, account = "caught", f"torch does not load: {account.splitlines()[-1]}"
    print(f"{mutant.name:48} {fate:7} {seconds:4.0f} s  {account}", flush=True)
    return fate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="how many to draw, the labelled ones included")
    parser.add_argument("--only", action="append", default=[], help="of those, the ones with this in their name")
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--harmless", action="store_true")
    parser.add_argument("--below", action="store_true")
    parser.add_argument("--show", type=int, metavar="CONTEXT")
    parser.add_argument("--device", action="append", default=[])
    parser.add_argument("--time", type=int, default=120)
    parser.add_argument("--jobs", type=int, default=1, help="mutants at a time, which share the cores")
    parser.add_argument("--out", type=Path)
    parser.add_argument("rest", nargs="*", metavar="OPTIONS", help="for diff")
    options = parser.parse_args()
    home, functions = (code_below if options.below else code_of_passes)(tuple(options.device) or ("cpu", "fake-cuda"))
    labels = json.loads(options.labels.read_text()) if options.labels else {}
    sample = zip(range(options.count), drawn(home, functions, options.seed, options.harmless), strict=False)
    mutants = [m for _, m in sample if m.name not in labels and any(part in m.name for part in options.only or [""])]
    if options.show is not None:
        for mutant in mutants:
            print(f"# {mutant.name}", patch_of(mutant, home, options.show), sep="\n")
        return 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as threads:
        fates = list(threads.map(lambda each: reviewed(each, home, options.out or Path(scratch), options), mutants))
    wanted = "green" if options.harmless else "caught"
    print(f"{fates.count(wanted)} of {len(fates)} {wanted}")
    return int(fates.count(wanted) < (1 if options.harmless else 0.85) * len(fates))


if __name__ == "__main__":
    sys.exit(main())
