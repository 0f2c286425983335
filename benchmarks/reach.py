"""Which of the rewrites that every user runs fired in a campaign, and why the others did not.

    python benchmarks/reach.py RUN_FOLDER

A rewrite is a pass or, where a pass has several, one of its patterns. Run it with the torch that made the run.
"""

import sys
from pathlib import Path

from fuzzer.model.decisions import STAGES
from fuzzer.model.summary import PassCounts, Summary
from fuzzer.runner.pool import LocalPool
from fuzzer.runner.runner import Runner


def main(folder: Path) -> None:
    summary = Summary.read(folder)
    with LocalPool(1, gpu=False) as pool:
        targets = Runner.open(pool).catalog.targets
    fired = {}
    for name, target in targets.items():
        # pad_mm is on by default, and a campaign only spares it the timing of kernels.
        if not (target.stage or name in STAGES or target.extra or (target.switch and name != "pad_mm")):
            counts = summary.passes.get(name, PassCounts())
            fired |= {(name, p): counts.patterns.get(p, 0) for p in target.patterns} or {(name, ""): counts.rewrote}
    for name, pattern in (rewrite for rewrite, count in fired.items() if not count):
        print(f"not reached: {name} {pattern}: {targets[name].out_of_reach or targets[name].unreached or '?'}")
    print(f"{sum(map(bool, fired.values()))} of {len(fired)} default rewrites fired in {summary.cases.run} cases")
    seconds = sum(source.seconds for source in summary.sources.values())
    for name, source in summary.sources.items():
        print(f"{name}: {source.cases} cases, {source.no_verdict} with no verdict, {source.seconds / seconds:.0%}")
    print(f"default config: {sum(source.default_seconds for source in summary.sources.values()) / seconds:.0%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
