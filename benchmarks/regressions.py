"""How many real regressions `fusefuzz diff` catches, given only the reversed fix.

    python benchmarks/regressions.py --release 2.11=DIR --release 2.12=DIR [--set-aside] [--only NAME]... [--time T]

The options are those of locating.py. No source of cases may be written from a witness that is set aside.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from locating import add_options, chosen, releases_of
from reviewing import patch_between, review
from taking_out import MENDED, RealFault, reversed_fix

from fuzzer.runner.pool import available_cores


def patch_of(fault: RealFault, releases: dict[str, Path]) -> str:
    texts = reversed_fix(fault, releases).items()
    return "".join(patch_between((releases[MENDED] / file).read_text(), text, file) for file, text in texts)


def is_caught(name: str, fault: RealFault, options: argparse.Namespace, out: Path) -> bool:
    settings = [f"--time={options.time}s", "--seed=0", f"--workers={available_cores() // options.jobs}"]
    status, seconds, account = review(patch_of(fault, releases_of(options.release)), out / name, *settings)
    print(f"{name:34} exit {status} {seconds:4.0f} s  {account}", flush=True)
    return status == 1 and seconds <= options.time


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_options(parser)
    parser.add_argument("--time", type=int, default=300)
    options = parser.parse_args()
    faults = chosen(options)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as threads:
        out = options.out or Path(scratch)
        caught = sum(threads.map(lambda name: is_caught(name, faults[name], options, out), faults))
    print(f"{caught} of {len(faults)} caught")
    return int(caught < 0.7 * len(faults))


if __name__ == "__main__":
    sys.exit(main())
