"""Run folders as input. They come from CI artifacts and other people, so no path in them is trusted."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fuzzer.model.errors import InputError
from fuzzer.model.findings import Finding
from fuzzer.model.summary import FILE, Summary

REPORT = "report"
VERSION_SEPARATOR = ", "
HARDWARE_SEPARATOR = PATH_SEPARATOR = "; "


@dataclass(frozen=True)
class Run:
    root: Path
    summary: Summary

    @classmethod
    def read(cls, root: Path) -> Self:
        if not root.is_dir():
            raise InputError(f"{root}: no such run folder")
        run = cls(root, Summary.read(root))
        for finding in run.summary.findings:
            if not re.fullmatch(r"[\w-]{1,200}", finding.id):
                raise InputError(f"{root / FILE}: {finding.id!r} cannot be the id of a finding")
            if "\0" in finding.dir or root.resolve() not in run.folder_of(finding).parents:
                raise InputError(f"{root / FILE}: the folder of {finding.id} is not inside the run's")
        return run

    def folder_of(self, finding: Finding) -> Path:
        return (self.root / finding.dir).resolve()


def torch_versions(summary: Summary) -> list[str]:
    """One for a run, and perhaps several for a merged report."""
    return summary.torch.split(VERSION_SEPARATOR)


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """Each path is a run folder, or a folder with some below it. No run is taken twice."""
    runs: dict[Path, Run] = {}
    for path in paths:
        if (path / FILE).exists() or not path.is_dir():
            found = [Run.read(path)]
        else:
            # A report that lies among runs has most likely counted them already.
            below = (Run.read(file.parent) for file in sorted(path.rglob(FILE)))
            found = [run for run in below if run.summary.command != REPORT]
        if not found:
            raise InputError(f"{path}: not a run folder, and there is none below it: no {FILE} of a run")
        runs |= {run.root.resolve(): run for run in found}
    return list(runs.values())
