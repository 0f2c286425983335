"""The branches of a Python file, and which of them a run took."""

from collections.abc import Iterable
from pathlib import Path

import coverage
from coverage.python import PythonFileReporter

from fuzzer.model.events import Arc


class Branches:
    """A statement of several lines goes by its first."""

    def __init__(self, path: Path) -> None:
        self._reporter = PythonFileReporter(str(path), coverage.Coverage(data_file=None, config_file=False))
        forks = {line for line, exits in self._reporter.exit_counts().items() if exits > 1}
        self._all = {(start, max(end, 0)) for start, end in self._reporter.arcs() if start in forks}

    def from_lines(self, lines: Iterable[int]) -> set[Arc]:
        starts = self._reporter.translate_lines(lines)
        return {branch for branch in self._all if branch[0] in starts}

    def taken_by(self, jumps: Iterable[Arc]) -> set[Arc]:
        return {(start, max(end, 0)) for start, end in self._reporter.translate_arcs(jumps)}
