"""A corpus entry as a pytest item: what each result means, given what the records lead one to expect."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from fuzzer.case import vocabulary
from fuzzer.corpus import entries
from fuzzer.corpus.entries import Entry, Expectation
from fuzzer.corpus.plugin import NOTE
from fuzzer.corpus.replay import Result, Trial, replay
from fuzzer.errors import InputError
from fuzzer.execute.lab import Lab
from fuzzer.execute.protocol import Level
from fuzzer.passes import CustomPass
from fuzzer.workers.pool import LocalPool, machine_has_gpu

_LAB = pytest.StashKey[Lab | InputError]()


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
        lab = _lab_of(self.config)
        if isinstance(lab, InputError):
            pytest.fail(str(lab), pytrace=False)
        level = Level(options.fusefuzz_level) if options.fusefuzz_level else None
        self._conclude(replay(lab, self.entry, options.fusefuzz_device, level), lab.catalog.torch)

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
        elif expected is Expectation.PASSES:
            pytest.fail(f"the fault is back on {where}: {entry.title}: {trial.detail}", pytrace=False)
        else:
            standing = "known" if expected is Expectation.FAILS else "no record"
            pytest.xfail(f"{standing} on {where}: {entry.title}" + f" ({entry.upstream})" * bool(entry.upstream))

    def _note(self, text: str) -> None:
        self.user_properties.append((NOTE, f"{self.entry.id} {text}"))


def _lab_of(config: pytest.Config) -> Lab | InputError:
    """One warm worker for each pytest process, started by the first entry that runs there."""
    if _LAB not in config.stash:
        try:
            config.stash[_LAB] = _open_lab(config)
        except InputError as error:
            config.stash[_LAB] = error
    return config.stash[_LAB]


def _open_lab(config: pytest.Config) -> Lab:
    configured = [str(config.rootpath / spec) for spec in config.getini("fusefuzz_custom_passes")]
    given = [str(config.invocation_params.dir / spec) for spec in config.option.fusefuzz_custom_pass]
    custom = {custom.name: custom for custom in map(CustomPass.parse, (*configured, *given))}
    device = config.option.fusefuzz_device and vocabulary.device_name(config.option.fusefuzz_device)
    pool = LocalPool(1, gpu=machine_has_gpu() and device != "cpu")
    config.add_cleanup(pool.close)
    lab = Lab.open(pool, tuple(custom.values()))
    if device:
        lab.catalog.require_device(device)
    return lab
