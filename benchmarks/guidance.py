"""What guidance buys: campaigns of equal CPU time without it, with it, and with branch coverage as well.

python benchmarks/guidance.py [--seeds 3] [--seconds 180] [OPTION OF fusefuzz run]...
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor

from throughput import campaign

from fuzzer.runner.pool import available_cores

MODES = {"unguided": ["--no-guidance"], "guided": [], "with coverage": ["--coverage"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=180)
    options, others = parser.parse_known_args()

    def trial(mode: str, seed: int) -> dict:
        return campaign("passes", 1, options.seconds, seed, "--no-corpus", *MODES[mode], *others)

    trials = [(mode, seed) for seed, mode in itertools.product(range(options.seeds), MODES)]
    print("| Search | Seed | CPU seconds | Cases | Rewritten | Findings |\n|---|---|---|---|---|---|")
    with ThreadPoolExecutor(available_cores()) as threads:
        for (mode, seed), summary in zip(trials, threads.map(lambda pair: trial(*pair), trials), strict=True):
            cases = summary["cases"]
            cells = (mode, seed, summary["cpu_seconds"], cases["run"], cases["rewritten"], len(summary["findings"]))
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
