"""Runs repro scripts in new processes, with this torch or with others."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from fuzzer.campaign.investigation import Investigator
from fuzzer.model.errors import InputError
from fuzzer.model.findings import Finding, Novelty
from fuzzer.model.requests import COMPILE_SECONDS
from fuzzer.model.vocabulary import is_real
from fuzzer.runner.environment import script_environment


def run_repro(script: Path, python: str = sys.executable) -> str:
    """What a repro script says in a new process of the given interpreter."""
    if not script.is_file():
        return "cannot tell"
    try:
        with script_environment() as variables:
            result = subprocess.run(
                [python, script.name],
                cwd=script.parent,
                env=variables,
                capture_output=True,
                timeout=4 * COMPILE_SECONDS,
            )
    except subprocess.TimeoutExpired:
        return "cannot tell"  # a script for a hang has a watchdog of its own
    return {0: "passes", 1: "fails"}.get(result.returncode, "cannot tell")


def torches_of(pythons: Iterable[str]) -> dict[str, str]:
    """Each one's version of torch. Scripts run in their own folder, so relative paths are settled here."""
    return {os.path.abspath(python) if os.sep in python else python: torch_of(python) for python in pythons}


def torch_of(python: str) -> str:
    try:
        result = subprocess.run(
            [python, "-c", "import torch; print(torch.__version__)"], capture_output=True, text=True
        )
    except OSError as error:
        raise InputError(f"{python}: cannot run this interpreter: {error.strerror}") from None
    if result.returncode or not result.stdout.strip():
        raise InputError(f"{python}: this interpreter cannot import torch")
    return result.stdout.split()[-1]


def verify(investigator: Investigator) -> None:
    """A result that a new process does not reproduce depended on something that it does not hold."""
    for name, finding in investigator.findings.items():
        if finding.confirmed and is_real(finding.device):
            result = run_repro(investigator.root / finding.dir / "repro.py")
            status = finding.status if result == "fails" else Novelty.FLAKY
            investigator.findings[name] = replace(
                finding, status=status, versions={investigator.runner.catalog.torch: result}
            )


def tried_on(finding: Finding, folder: Path, pythons: dict[str, str]) -> Finding:
    """With what its script says under each interpreter, given with its version of torch."""
    results = {version: run_repro(folder / "repro.py", python) for python, version in pythons.items()}
    return replace(finding, versions=finding.versions | results)
