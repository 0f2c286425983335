"""Rewritten cases per CPU second of a campaign, beside that of an earlier commit on the same families.

python benchmarks/throughput.py [--against COMMIT_OR_FOLDER] [--levels passes default] [--device cuda]

With --whole, each side runs all of its own families, and minimizes what it finds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "90b608e"
ITS_FAMILIES = ("addmm", "pointwise", "linear3d", "misaligned", "fanout", "siblings", "split_cat", "matmul", "frozen")
# Runs the command line of either side, and writes down when each case was judged, how, and how large it was.
_WATCHED = """
import json, sys, time
began = time.monotonic()
from fuzzer.campaign.campaign import Campaign
from fuzzer.cli.main import main
record, log = Campaign._record, open(sys.argv.pop(1), "w", buffering=1)
def watched(self, number, case, outcome, route, last):
    result = record(self, number, case, outcome, route, last)
    row = time.monotonic() - began, route.name.lower(), len(case.nodes), (result or last).newly_rewritten
    log.write(json.dumps(row) + "\\n")
    return result
Campaign._record = watched
main()
"""


def campaign(level: str, workers: int, seconds: int, seed: int, *options: str, root: Path = ROOT, whole=False) -> dict:
    """Its summary, with a row for each judging under `visits`. At one level, only a `whole` run minimizes."""
    with tempfile.TemporaryDirectory() as folder:
        log, out = Path(folder, "visits"), Path(folder, "run")
        narrowed = [] if level == "default" else ["--level", level]
        narrowed += ["--no-minimize"] if narrowed and not whole else []
        limits = f"run --exit-zero --seed {seed} --workers {workers} --time {seconds}".split()
        command = [sys.executable, "-c", _WATCHED, str(log), *limits, "--out", str(out), *narrowed, *options]
        paths = os.pathsep.join([str(root), *filter(None, [os.environ.get("PYTHONPATH")])])
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=root, env=os.environ | {"PYTHONPATH": paths})
        visits = [json.loads(line) for line in log.read_text().splitlines()]
        return json.loads((out / "summary.json").read_text()) | {"visits": visits}


def checked_out(against: str, folder: Path) -> Path:
    if Path(against).is_dir():
        return Path(against).absolute()
    archive = subprocess.run(["git", "archive", against], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


def report(name: str, summary: dict) -> float:
    sizes, spent = defaultdict(list), summary["cpu_seconds"]
    for _, route, nodes, rewritten in summary["visits"]:
        sizes[route] += [nodes] * rewritten
    rate = summary["cases"]["rewritten"] / spent
    print(
        f"  {name}: {rate:.2f} rewritten and {summary['cases']['run'] / spent:.2f} in all per CPU second, "
        f"the first after {summary['visits'][0][0]:.1f} s"
    )
    work = summary.get("work", {})
    print("    " + ", ".join(f"{kind} {seconds / sum(work.values()):.0%}" for kind, seconds in work.items()))
    for route, counts in sorted(sizes.items()):
        if counts:
            print(f"    {route}: {len(counts) / spent:.2f}, with a mean of {statistics.mean(counts):.1f} nodes")
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=FIRST_RELEASE)
    parser.add_argument("--levels", nargs="+", default=["passes", "default"], choices=["passes", "default", "compile"])
    parser.add_argument("--device", help="by default, whichever a campaign chooses")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--whole", action="store_true")
    options = parser.parse_args()
    asked = [f"--family={family}" for family in ITS_FAMILIES if not options.whole]
    asked += [f"--device={options.device}"] if options.device else []
    with tempfile.TemporaryDirectory() as folder:
        sides = {options.against: checked_out(options.against, Path(folder)), "this tree": ROOT}
        for level in options.levels:
            print(f"{level}:")
            settings = level, options.workers, options.seconds, options.seed, *asked
            before, now = (
                report(name, campaign(*settings, root=root, whole=options.whole)) for name, root in sides.items()
            )
            print(f"  ratio: {now / before:.2f}", flush=True)


if __name__ == "__main__":
    main()
