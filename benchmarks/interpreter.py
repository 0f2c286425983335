"""Whether `fake-cuda` at the compile level says what a real GPU says, with one release of torch.

    python benchmarks/interpreter.py record FILE [--count 2000] [--seed 0]    on a machine with a GPU
    python benchmarks/interpreter.py compare FILE [--cases FIRST:END] [--out FILE]    anywhere

Half of the cases are of the `kernels` family, and half from a default campaign's other sources. A kernel's text is its
function, without the name. A failure that only the interpreter sees is listed. It is a false alarm, unless it is an
overrun, a race or the like in a line that the GPU's code has too. Run the repro of such a one on a GPU.
"""

import argparse
import gzip
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fuzzer.campaign.compile_sample import MAX_NODES
from fuzzer.model import files
from fuzzer.model.case import Case
from fuzzer.model.outcomes import GAP, Origin
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import FAKE_CUDA
from fuzzer.runner.pool import LocalPool
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import Selection
from fuzzer.sources.kernel_settings import for_compiling
from fuzzer.sources.mixer import Mixer
from oracles import Status

Row = dict[str, Any]
KERNEL = re.compile(r"^@triton\.jit\ndef triton_\w+(\(.*?)^''', ", re.MULTILINE | re.DOTALL)


def judged(runner: Runner, case: Case) -> Row:
    outcome = runner.probe(case, Route.COMPILE, validates=False, keeps_code=True)
    failure = outcome.failure
    return {
        "status": outcome.status,
        "kind": failure and failure.kind,
        "in_eager": bool(failure and failure.origin is Origin.EAGER),
        "line": failure.in_kernel.place.text if failure and failure.in_kernel else "",
        "detail": failure.detail if failure else outcome.detail,
        "code": outcome.code,
    }


def write(rows: Iterable[Row], path: Path) -> Iterator[Row]:
    with gzip.open(path, "wt") as file:
        for row in rows:
            print(json.dumps(row), file=file, flush=True)
            yield row


def record(runner: Runner, threads: ThreadPoolExecutor, options: argparse.Namespace) -> int:
    mixers = [Mixer(runner, Selection(("cuda",), families=families)) for families in (("kernels",), ())]

    def row(number: int) -> Row:
        drawn = (mixers[number % 2].case(options.seed + attempt, number).case for attempt in range(100))
        case = for_compiling(next(case for case in drawn if len(case.nodes) <= MAX_NODES), runner.catalog.settings)
        return {"number": number, "torch": runner.catalog.torch, "case": files.dumps(case), **judged(runner, case)}

    print(dict(Counter(row["status"] for row in write(threads.map(row, range(options.count)), options.file))))
    return 0


def kernels_of(row: Row) -> Counter[str]:
    return Counter(text for code in row["code"] for text in KERNEL.findall(code))


def agreement(real: Row, here: Row) -> str:
    if here["detail"].startswith(GAP):
        return "GAP"
    if real["kind"] and not real["in_eager"]:
        return "both fail" if here["kind"] else "MISSED"
    if real["status"] != Status.PASSED and not real["in_eager"]:
        return "no verdict on the GPU"
    if here["kind"] and not here["in_eager"]:
        return "ONLY THE CHECKS OF KERNELS" if here["line"] and here["line"] in "".join(real["code"]) else "FALSE ALARM"
    return "both pass" if here["status"] == Status.PASSED else "no verdict here"


def compare(runner: Runner, threads: ThreadPoolExecutor, options: argparse.Namespace) -> int:
    with gzip.open(options.file, "rt") as file:
        rows = [json.loads(line) for line in file][slice(*map(int, options.cases.split(":")))]
    if (theirs := rows[0]["torch"].partition("+")[0]) != runner.catalog.torch.partition("+")[0]:
        raise SystemExit(f"the record is of torch {theirs}, and this is {runner.catalog.torch}")

    def row(real: Row) -> Row:
        case = files.from_document(json.loads(real["case"]), options.file)
        return {"number": real["number"], **judged(runner, replace(case, device=FAKE_CUDA))}

    counts, same, total = Counter[str](), 0, 0
    for real, here in zip(rows, write(threads.map(row, rows), options.out), strict=True):
        counts[kind := agreement(real, here)] += 1
        same, total = same + (kernels_of(real) & kernels_of(here)).total(), total + kernels_of(real).total()
        if kind.isupper():
            print(f"{real['number']}: {kind}: {(real if kind == 'MISSED' else here)['detail'][:200]!r}", flush=True)
    print(dict(counts), f"{same} of the GPU's {total} kernels ({same / total:.1%}) have the same text here", sep="\n")
    return int(bool(counts["FALSE ALARM"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", default="0:1000000")
    parser.add_argument("--out", type=Path, default=Path(os.devnull), help="keep what was seen here")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    records = options.action == "record"
    with LocalPool(options.workers, gpu=records) as pool, ThreadPoolExecutor(options.workers) as threads:
        return (record if records else compare)(Runner.open(pool), threads, options)


if __name__ == "__main__":
    raise SystemExit(main())
