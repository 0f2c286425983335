"""Gives a patch to `fusefuzz diff`, up to its first finding."""

import difflib
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from fuzzer.cli.arguments import NO_VERDICT


class Reviewed(NamedTuple):
    status: int
    seconds: float
    account: str


def patch_between(before: str, after: str, file: str, context: int = 3) -> str:
    sides = (text.splitlines(keepends=True) for text in (before, after))
    return "".join(difflib.unified_diff(*sides, f"a/{file}", f"b/{file}", n=context))


def review(patch: str, out: Path, *options: str) -> Reviewed:
    command = [sys.executable, "-m", "fuzzer", "diff", "--patch=-", "--max-findings=1", f"--out={out}", *options]
    began = time.monotonic()
    result = subprocess.run(command, input=patch, capture_output=True, text=True)
    seconds, account = time.monotonic() - began, result.stderr.strip()
    if result.returncode in (0, 1, NO_VERDICT) and (path := out / "summary.json").exists():
        counts = (summary := json.loads(path.read_text()))["diff"]
        red = [finding["id"] for finding in summary["findings"] if finding["change"] == "introduced"]
        account = "; ".join([f"{counts['compared']} cases, {counts['altered']} altered", *red, *summary["no_verdict"]])
    return Reviewed(result.returncode, seconds, account)
