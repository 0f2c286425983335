"""Passes of the kinds that serving engines and quantization libraries ship.

    python benchmarks/engines.py planted | right | real [--only NAME]... [--jobs N] [--out DIR]

`planted` faults each get two minutes, and the finding has to name the pass. Their `right` twins share 5,000 cases.
Each `real` pass has to rewrite 100 cases in two minutes. Those whose packages are not installed fail to load.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzzer.runner.pool import available_cores

PARALLEL = Path(__file__).parents[1] / "tests" / "sources" / "planted_parallel.py"
QUANTIZATION = Path(__file__).with_name("planted_quantization.py")
PLANTED = {
    PARALLEL: ("any_reduction", "no_wait", "always_a_sum", "ranks_reversed", "by_rank", "two_ranks"),
    QUANTIZATION: ("no_zero_point", "clamp_off_by_one", "truncation", "first_axis", "symmetric"),
}
RIGHT = {
    PARALLEL: ("add_first", "shard_activation", "start_early", "mean_as_sum"),
    QUANTIZATION: ("stay_in_floats", "spell_out_channels"),
}
_TITAN = "torchtitan.experiments.graph_trainer"
# As `--custom-pass` takes them. None needs a line of glue.
REAL = (
    "torchao.quantization.pt2e.inductor_passes.x86:quant_lift_up@pre_grad",
    "zentorch._qop_replacement:replace_with_zentorch_qops",
    "zentorch._op_replacements_new:replace_with_zentorch_ops_new",
    "zentorch._graph_preprocess_matcher:preprocess_graph_pass",
    f"{_TITAN}.fsdp_passes:merge_all_all_reduces",
    f"{_TITAN}.passes:async_tensor_parallel_pass@post_grad_post",
    f"{_TITAN}.fsdp_passes:merge_all_all_gathers",
    f"{_TITAN}.fsdp_passes:merge_all_reduce_scatters",
)


def campaign(name: str, passes: list[str], options: argparse.Namespace, *more: str) -> dict:
    folder, began = options.out / name, time.monotonic()
    settings = ["--seed=0", f"--workers={available_cores() // options.jobs}", f"--out={folder}", *more]
    command = [sys.executable, "-m", "fuzzer", "run", *(f"--custom-pass={each}" for each in passes), *settings]
    result = subprocess.run(command, capture_output=True, text=True)
    if not (folder / "summary.json").exists():
        print(f"{name}: {result.stderr.strip()}")
        return {"cases": {"rewritten": 0}, "findings": []}
    summary = json.loads((folder / "summary.json").read_text())
    counts = f"{summary['cases']['rewritten']} of {summary['cases']['run']} cases rewritten"
    found = [finding["id"] for finding in summary["findings"]]
    print(f"{name:32} exit {result.returncode} {time.monotonic() - began:4.0f} s  {counts}", *found, flush=True)
    return summary


def is_caught(spec: str, options: argparse.Namespace) -> bool:
    name = spec.rpartition(":")[2]
    findings = campaign(name, [spec], options, "--time=2m", "--max-findings=1")["findings"]
    return any(finding["pass"] == name for finding in findings)


def is_quiet(file: Path, options: argparse.Namespace) -> bool:
    """A finding may also name a pass of torch's that mishandles what these have made."""
    specs, cases = [f"{file}:{name}" for name in RIGHT[file]], options.cases // len(RIGHT)
    summary = campaign(file.stem, specs, options, f"--cases={cases}")
    return summary["cases"]["rewritten"] > 0 and not any(f["pass"] in RIGHT[file] for f in summary["findings"])


def is_served(spec: str, options: argparse.Namespace) -> bool:
    name = spec.rpartition(":")[2].partition("@")[0]
    return campaign(name, [spec], options, f"--time={options.time}s")["cases"]["rewritten"] >= 100


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("planted", "right", "real"))
    parser.add_argument("--only", action="append", default=[])
    parser.add_argument("--jobs", type=int, default=1, help="campaigns at a time, which share the cores")
    parser.add_argument("--time", type=int, default=120, help="seconds for a real pass")
    parser.add_argument("--cases", type=int, default=5000, help="for the right passes")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    specs = REAL if options.kind == "real" else [f"{file}:{name}" for file, names in PLANTED.items() for name in names]
    specs = [spec for spec in specs if any(part in spec for part in options.only or [""])]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as threads:
        options.out = options.out or Path(scratch)
        if options.kind == "right":
            return int(not all(threads.map(lambda file: is_quiet(file, options), RIGHT)))
        judge = is_served if options.kind == "real" else is_caught
        good = sum(threads.map(lambda spec: judge(spec, options), specs))
    print(f"{good} of {len(specs)}")
    return int(good < len(specs))


if __name__ == "__main__":
    sys.exit(main())
