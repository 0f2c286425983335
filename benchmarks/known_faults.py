"""Whether `known` hides a new fault, and whether it recognises the old ones.

    python benchmarks/known_faults.py planted [--tree FOLDER]    needs torch 2.13
    python benchmarks/known_faults.py corpus

`planted` makes ten gross mistakes, one at a time, in functions that have a corpus entry of wrong values. A campaign
on that pass has to report a new finding whose case the unchanged torch gets right. `--tree` tests another checkout.
`corpus` gives the case of each entry that fails on this torch to the look-up, as a campaign would.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from reviewing import patch_between

from fuzzer.corpus.replay import Replays
from fuzzer.diff import sides
from fuzzer.model import entries, files
from fuzzer.model.routes import Route, least_route
from fuzzer.runner.pool import LocalPool, machine_has_gpu
from fuzzer.runner.runner import Runner
from fuzzer.triage.faults import Failing
from fuzzer.triage.known import KnownFaults
from oracles import Status

ROOT = Path(__file__).parents[1]
PASSES = "torch/_inductor/fx_passes"


class Mistake(NamedTuple):
    """The first `old` after `anchor` in `file` becomes `new`."""

    pass_name: str
    file: str
    anchor: str
    old: str
    new: str
    cases: int = 30


MISTAKES = (
    Mistake("addmm", "post_grad", "def addmm(", "addmm(inp, mat1, mat2)", "addmm(inp, mat1, mat2, alpha=2)"),
    Mistake("decompose_mm_pass", "decompose_mem_bound_mm", "def decompose_addmm(", "+ mat1", "- mat1"),
    Mistake("unfuse_bias_add_to_pointwise", "post_grad", "def unfuse_bias_add_to_pointwise(", "inp + mm", "inp - mm"),
    Mistake("pointless_cumsum_replacement", "post_grad", "def pointless_cumsum_r", "(idx * f", "(-idx * f"),
    Mistake("div_softmax_pattern", "joint_graph", "def div_softmax_pattern(", "/ (sign * other)", "* (sign * other)"),
    Mistake("scatter_upon_const_tensor", "joint_graph", "def scatter_upon_const_t", "where(mask", "where(~mask"),
    Mistake("fuse_attention", "fuse_attention", "_replacement_1(", "1.0 / inv_scale", "2 / inv_scale", 150),
    Mistake("batch_aten_sub", "group_batch_fusion", "", "(stack_inputs, stack_others)", "(stack_others, stack_inputs)"),
    Mistake("batch_tanh", "group_batch_fusion", "class BatchPointwiseOpsPre", "_inputs,)", "_inputs[::-1],)"),
    Mistake("batch_dropout", "group_batch_fusion", "class BatchMathOpsPre", "(batch_inputs,)", "(batch_inputs[::-1],)"),
)  # fmt: skip


def patch_of(mistake: Mistake, home: Path) -> str:
    file = f"{PASSES}/{mistake.file}.py"
    text = (home / file).read_text()
    at = text.index(mistake.old, text.index(mistake.anchor))
    changed = text[:at] + mistake.new + text[at + len(mistake.old) :]
    return patch_between(text, changed, file)


def is_reported(mistake: Mistake, runner: Runner, tree: Path) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        head, out = (
            sides.of_patch(patch_of(mistake, Path(runner.catalog.home)), Path(scratch)).head,
            Path(scratch, "out"),
        )
        variables = head.installation.environment | {"PYTHONPATH": os.pathsep.join([str(head.home), str(tree)])}
        options = f"--pass {mistake.pass_name} --cases {mistake.cases} --seed 1 --workers 1 --level passes"
        command = [sys.executable, "-m", "fuzzer", "run", *options.split(), "--out", str(out)]
        status = subprocess.run(command, env=os.environ | variables, cwd=tree, capture_output=True).returncode
        summary = json.loads((out / "summary.json").read_text())
        new = {f["id"]: files.load(out / f["dir"] / "case.json") for f in summary["findings"] if f["status"] == "new"}
    outcomes = {name: runner.probe(case, max(Route.AOT, least_route(case))) for name, case in new.items()}
    planted = [name for name, outcome in outcomes.items() if outcome.status is Status.PASSED]
    verdict = f"new: {', '.join(planted)}" if planted else "HIDDEN" if summary["cases"]["failed"] else "NOT MET"
    failed = f"{summary['cases']['failed']} of {mistake.cases} cases fail"
    print(f"{mistake.pass_name:30} exit {status}, {failed}; {verdict}; {len(new) - len(planted)} other new", flush=True)
    return status == 1 and bool(planted)


def recognises_corpus(runner: Runner) -> bool:
    corpus, replays = entries.load_all([entries.shipped_folder()]), Replays(runner)
    known, costs, missed = KnownFaults(runner, corpus, replays.failure_of), Counter[int](), []
    for entry in (entry for entry in corpus if not entry.growth and entry.explains(runner.catalog.torch)):
        if (own := replays.failure_of(entry)) is None:
            continue
        raw = Failing(own.case, own.probe(runner, only=None), own.route)
        with mock.patch.object(Runner, "probe", autospec=True, side_effect=Runner.probe) as probe:
            found, _ = known.explain(raw)
        costs[probe.call_count] += 1
        if found is None:
            missed.append(entry.id)
    print(f"torch {runner.catalog.torch}: {costs.total() - len(missed)} of {costs.total()} failing entries are known")
    print("entries by the probes that it took:", dict(sorted(costs.items())))
    for name in missed:
        print("not known:", name)
    return not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["planted", "corpus"])
    parser.add_argument("--tree", type=Path, default=ROOT)
    parser.add_argument("--pass", dest="passes", action="append", help="only the mistake in this pass")
    options = parser.parse_args()
    with LocalPool(1, gpu=machine_has_gpu()) as pool:
        runner = Runner.open(pool)
        if options.part == "corpus":
            return int(not recognises_corpus(runner))
        chosen = [mistake for mistake in MISTAKES if not options.passes or mistake.pass_name in options.passes]
        reported = sum(is_reported(mistake, runner, options.tree.absolute()) for mistake in chosen)
    print(f"{reported} of {len(chosen)} are reported as new")
    return int(reported < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
