"""Corpus entries, one JSON file each, and what they lead one to expect of a given torch."""

import re
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from fuzzer.model import files, storage
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError
from fuzzer.model.events import Source
from fuzzer.model.faults import Fault
from fuzzer.model.findings import Growth, Identity

FORMAT = 1


class Record(Struct, frozen=True, omit_defaults=True):
    """One trial. `confirmed` says that plain torch.compile was what failed.

    `source` is a digest of that torch's compiler. A run on the very same source need not repeat the trial.
    """

    torch: str
    device: str
    fails: bool
    confirmed: bool = False
    hardware: str = ""
    source: str = ""


class Expectation(StrEnum):
    FAILS = "fails"
    PASSES = "passes"
    UNKNOWN = "unknown"


class Entry(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """`route` names the Route by which the fault was seen to show. It is a hint, so an unknown name is ignored.

    `faults` are aliases of one fault, and `digests` those of its site's source wherever it was seen. Entries with the
    same `cause` are reported together. Those of the first release have no `faults` until they are recorded again.
    """

    id: str
    title: str
    identity: Identity
    cause: str = ""
    faults: tuple[Fault, ...] = ()
    digests: tuple[str, ...] = ()
    source: Source | None = None
    forgot: str = ""
    records: tuple[Record, ...]
    upstream: str | None = None
    growth: Growth | None = None
    route: str | None = None
    case: Case

    @property
    def needs_compiling(self) -> bool:
        return self.route == "compile"

    def seen_as(self, fault: Fault, digest: str) -> "Entry":
        faults, digests = dict.fromkeys((*self.faults, fault)), sorted({*self.digests, digest} - {""})
        return msgspec.structs.replace(self, faults=tuple(faults), digests=tuple(digests))

    def with_record(self, record: Record, supersedes: bool = False) -> "Entry":
        """With one more trial. If it `supersedes`, the opposite result of the same torch and device is dropped."""
        kept = []
        for old in self.records:
            if (old.torch, old.device, old.hardware) != (record.torch, record.device, record.hardware):
                kept.append(old)
            elif old.fails == record.fails:
                confirmed, source = record.confirmed or old.confirmed, record.source or old.source
                record = msgspec.structs.replace(record, confirmed=confirmed, source=source)
            elif not supersedes:
                kept.append(old)
        records = sorted((*kept, record), key=lambda r: (release(r.torch), r.torch, r.device, r.hardware, r.fails))
        return msgspec.structs.replace(self, records=tuple(records))

    def _results(self, device: str | None) -> dict[tuple[int, ...], bool]:
        """Whether it fails, by release, on this kind of device or else on any."""
        kind = device and device.partition(":")[0]
        records = [record for record in self.records if record.device.partition(":")[0] == kind] or self.records
        results: dict[tuple[int, ...], bool] = {}
        for record in records:
            results[release(record.torch)] = results.get(release(record.torch), False) or record.fails
        return results

    def expectation(self, torch: str, device: str | None = None) -> Expectation:
        """FAILS or PASSES on a release with a record, and PASSES on any release after the fix."""
        results, current = self._results(device), release(torch)
        if current in results:
            return Expectation.FAILS if results[current] else Expectation.PASSES
        failing = [version for version, fails in results.items() if fails]
        fixed = failing and any(max(failing) < version < current for version in results)
        return Expectation.PASSES if fixed else Expectation.UNKNOWN

    def explains(self, torch: str) -> bool:
        """Whether it may make its cause `known`, on any device. One that was fixed and has come back does not."""
        return self.expectation(torch) is not Expectation.PASSES

    def was_tried_on(self, source: str) -> bool:
        """Whether its case has a record from a compiler with this digest."""
        return any((record.source, record.device) == (source, self.case.device) for record in self.records)

    def is_confirmed(self, torch: str) -> bool:
        own = (record for record in self.records if release(record.torch) == release(torch))
        return any(record.confirmed and record.device == self.case.device for record in own)


def release(version: str) -> tuple[int, ...]:
    """Orders versions. A nightly or source build comes before the release of its number."""
    numbers = [int(part) for part in re.findall(r"\d+", version.partition("+")[0])[:3]]
    return (*numbers, *[0] * (3 - len(numbers)), not re.search(r"dev|a\d|b\d|rc", version.partition("+")[0]))


def shipped_folder() -> Path:
    """The corpus that comes with fusefuzz: inside the package when installed, beside it in a checkout."""
    packaged = Path(__file__).parents[1] / "corpus" / "shipped"
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "corpus"


def load(path: Path) -> Entry:
    return from_document(storage.read_document(path, "corpus entry", FORMAT), path)


def from_document(document: dict[str, Any], path: Path) -> Entry:
    try:
        entry = msgspec.convert(document, Entry)
        return msgspec.structs.replace(entry, case=files.checked(entry.case))
    except (msgspec.ValidationError, InputError) as error:
        raise InputError(f"{path}: not a valid corpus entry: {error}") from None


def load_all(folders: Iterable[Path]) -> list[Entry]:
    """The entries of all `folders`. Where two have an id, the later folder's counts."""
    found: dict[str, Entry] = {}
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder}: no such corpus folder")
        found |= {entry.id: entry for entry in map(load, sorted(folder.glob("*.json")))}
    return list(found.values())


def save(entry: Entry, folder: Path) -> Path:
    if not re.fullmatch(r"[\w-]+", entry.id):
        raise InputError(f"{entry.id!r} cannot be the id of a corpus entry")
    path = folder / f"{entry.id}.json"
    write(entry, path)
    return path


def write(entry: Entry, path: Path) -> None:
    storage.write_text(
        path, storage.by_lines({"format": FORMAT, **msgspec.to_builtins(entry), "case": files.to_document(entry.case)})
    )
