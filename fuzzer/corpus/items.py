"""A corpus entry as a pytest item: what each result means, given what the records lead one to expect."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from fuzzer.corpus.plugin import NOTE, is_entry
from fuzzer.corpus.replay import Replays, Result, Trial, replay
from fuzzer.model import entries, vocabulary
from fuzzer.model.entries import Entry, Expectation
from fuzzer.model.errors import InputError
from fuzzer.model.passes import CustomPass
from fuzzer.model.routes import Level
from fuzzer.runner.pool import LocalPool, machine_has_gpu
from fuzzer.runner.runner import Runner
from fuzzer.triage.faults import Failing
from fuzzer.triage.known import KnownFaults

_RUNNER = pytest.StashKey[Runner | InputError]()


class EntryFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            entry = entries.load(self.path)
        except InputError as error:
            raise self.CollectError(str(error)) from None
        yield EntryItem.from_parent(self, name=entry.id, entry=entry)


class EntryItem(pytest.Item):
    def __init__(self, *, entry: Entry, **node: Any) -> None:
        super().__init__(**node)
        self.entry = entry

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.entry.id

    def runtest(self) -> None:
        options = self.config.option
        if self.entry.growth and not options.fusefuzz_growth:
            pytest.skip("measuring growth is slow; add --fusefuzz-growth")
        runner = _runner_of(self.config)
        if isinstance(runner, InputError):
            pytest.fail(str(runner), pytrace=False)
        level = Level(options.fusefuzz_level) if options.fusefuzz_level else None
        trial = replay(runner, self.entry, options.fusefuzz_device, level)
        is_other = trial.result is Result.DIFFERS
        if is_other and trial.failing and (other := self._entry_of(trial.failing, runner, level)):
            pytest.xfail(f"it shows the known cause of {other.id} on torch {runner.catalog.torch}, {trial.device}")
        self._conclude(trial, runner.catalog.torch)

    def _entry_of(self, failing: Failing, runner: Runner, level: Level | None) -> Entry | None:
        """The entry beside this one that makes a failure known, as it would in a campaign."""
        neighbours = []
        for path in filter(is_entry, sorted(self.path.parent.iterdir())):
            with contextlib.suppress(InputError):  # a damaged one is an error of its own
                neighbours.append(entries.load(path))
        known, _ = KnownFaults(runner, neighbours, Replays(runner, level).failure_of).explain(failing)
        return known.entry if known else None

    def _conclude(self, trial: Trial, torch: str) -> None:
        entry, where = self.entry, f"torch {torch}, {trial.device}"
        expected = entry.expectation(torch, trial.device)
        tried_on = {device.partition(":")[0] for device in (entry.case.device, *(r.device for r in entry.records))}
        if trial.device.partition(":")[0] not in tried_on:
            expected = Expectation.UNKNOWN
        if trial.result is Result.CANNOT_TELL:
            pytest.skip(f"cannot tell: {trial.detail}")
        if trial.result is Result.DIFFERS:
            message = f"fails in another way on {where}: {trial.detail}. Try `fusefuzz minimize` on it"
            if expected is not Expectation.UNKNOWN:
                pytest.fail(f"{entry.id} {message}", pytrace=False)
            self._note(f"has no record, and {message}")
            pytest.skip(message)
        if expected is Expectation.UNKNOWN:
            self._note(f"has no record on {where}, and {trial.result}")
        if trial.result is Result.PASSES:
            if expected is Expectation.FAILS:
                self._note(f"no longer fails on {where}")
                self.add_marker(pytest.mark.xfail(reason=f"no longer fails on {where}", strict=False))
        elif not entry.explains(torch):
            pytest.fail(f"the fault is back on {where}: {entry.title}: {trial.detail}", pytrace=False)
        else:
            standing = "no record" if expected is Expectation.UNKNOWN else "known"
            pytest.xfail(f"{standing} on {where}: {entry.title}" + f" ({entry.upstream})" * bool(entry.upstream))

    def _note(self, text: str) -> None:
        self.user_properties.append((NOTE, f"{self.entry.id} {text}"))


def _runner_of(config: pytest.Config) -> Runner | InputError:
    """One warm worker for each pytest process, started by the first entry that runs there."""
    if _RUNNER not in config.stash:
        try:
            config.stash[_RUNNER] = _open_runner(config)
        except InputError as error:
            config.stash[_RUNNER] = error
    return config.stash[_RUNNER]


def _open_runner(config: pytest.Config) -> Runner:
    configured = [CustomPass.parse(spec, config.rootpath) for spec in config.getini("fusefuzz_custom_passes")]
    given = [CustomPass.parse(spec, config.invocation_params.dir) for spec in config.option.fusefuzz_custom_pass]
    custom = {custom.name: custom for custom in (*configured, *given)}
    device = config.option.fusefuzz_device and vocabulary.device_name(config.option.fusefuzz_device)
    pool = LocalPool(1, gpu=machine_has_gpu() and device != "cpu")
    config.add_cleanup(pool.close)
    runner = Runner.open(pool, tuple(custom.values()))
    if device:
        runner.catalog.require_device(device)
    return runner
