"""What a corpus's entries show on the installed torch. Each is tried when it first matters, and at most once."""

import threading
import time
from collections.abc import Callable, Iterable

from fuzzer.corpus.replay import Result, Trial, replay
from fuzzer.model.case import Case
from fuzzer.model.entries import Entry
from fuzzer.model.operators import name_of
from fuzzer.model.passes import KERNEL_PASSES
from fuzzer.model.routes import Level
from fuzzer.runner.runner import Runner
from fuzzer.triage.known import entry_explaining


class KnownCauses:
    """`on_trial` is told the seconds of each trial, by the thread that made it."""

    def __init__(self, runner: Runner, entries: Iterable[Entry], level: Level | None = None) -> None:
        self.on_trial: Callable[[float], None] = lambda seconds: None
        self.entries = {entry.id: entry for entry in entries}
        self._runner, self.level = runner, level
        self._trials: dict[str, Trial] = {}
        self._locks = {name: threading.Lock() for name in self.entries}

    def trial(self, entry: Entry) -> Trial:
        with self._locks[entry.id]:
            if entry.id not in self._trials:
                began = time.monotonic()
                self._trials[entry.id] = replay(self._runner, entry, level=self.level)
                self.on_trial(time.monotonic() - began)
            return self._trials[entry.id]

    def shown_by(self, entry: Entry) -> str | None:
        """The cause that the entry's case shows. Where it cannot be tried, its word has to be taken."""
        trial = self.trial(entry)
        return entry.cause if trial.result is Result.CANNOT_TELL else trial.cause.id if trial.cause else None

    def entry_of(self, cause: str, pass_name: str | None, case: Case | None = None) -> Entry | None:
        """The entry that makes a cause known. A release may have renamed its function, so neighbours are tried too."""
        neighbours = {entry.id for entry in self.neighbours(pass_name, case)}
        related = [e for e in self.entries.values() if not e.growth and (e.cause == cause or e.id in neighbours)]
        related.sort(key=lambda entry: entry.identity.pass_name != pass_name)
        return entry_explaining(cause, related, self._runner.catalog.torch, self.shown_by)

    def neighbours(self, pass_name: str | None, case: Case | None) -> list[Entry]:
        """The entries whose pass is in the same file. Where no graph pass is at fault, those that share an operator."""
        file, present = self._file(pass_name), set(map(name_of, case.nodes if case else ()))
        return [
            entry
            for entry in self.entries.values()
            if self._file(entry.identity.pass_name) == file
            and (file or not (case and entry.identity.operators) or present.intersection(entry.identity.operators))
        ]

    def _file(self, pass_name: str | None) -> str | None:
        if pass_name in KERNEL_PASSES:
            return None
        target = self._runner.catalog.targets.get(pass_name or "")
        return target.source.file if target and target.source else pass_name
