"""Whether `fusefuzz diff` catches a planted fault in patches that cannot be applied as they are, or are no Python.

    python benchmarks/pull_requests.py [--time T] [--out DIR]

The patches are made for torch 2.13.0.
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

from reviewing import patch_between, review

HOME = Path(importlib.util.find_spec("torch").origin).parents[1]


def edit(file: str, old: str, new: str, drift: tuple[str, str] | None = None) -> str:
    """`drift` is what the pull request's base has in place of some text of the installed file."""
    text = (HOME / "torch/_inductor" / file).read_text()
    for part in (old, *(drift or ())[:1]):
        if text.count(part) != 1:
            raise SystemExit(f"{file} of this torch does not have {part!r} exactly once")
    text = text.replace(*drift) if drift else text
    return patch_between(text, text.replace(old, new), f"torch/_inductor/{file}")


def patches() -> dict[str, str]:
    built = patch_between("int lanes = 4;\n", "int lanes = 8;\n", "aten/src/ATen/native/UnaryOps.cpp")
    mirrored = "(sizes[dim] - 1) - idx[dim]"
    drift = ("assert len(idx) == len(sizes)\n        for dim in dims", "# one for each size\n        for dim in dims")
    unmasked = "b_mask = offs_k[:, None] < (K - k_idx * BLOCK_K)"
    return {
        "cpp_beside_python": built + edit("codegen/cpp.py", '"{x}.erfc()"', '"{x}.erf()"'),
        "drifted_context": edit("lowering.py", mirrored, mirrored.replace("sizes[dim]", "sizes[dims[0]]"), drift),
        "template": edit("kernel/templates/triton_mm.py.jinja", unmasked, unmasked.replace("(K", "(K - 1")),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--time", type=int, default=120)
    parser.add_argument("--out", type=Path)
    options, missed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as scratch:
        for name, patch in patches().items():
            out = (options.out or Path(scratch)) / name
            status, seconds, account = review(patch, out, f"--time={options.time}s", "--seed=0")
            print(f"{name:20} exit {status} {seconds:4.0f} s  {account}", flush=True)
            missed += status != 1
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
