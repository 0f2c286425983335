"""A run's state in SQLite. A case, or the triage of a failure, is recorded whole or not at all."""

import contextlib
import errno
import math
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fuzzer.model import files
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError
from fuzzer.model.findings import Finding
from fuzzer.model.routes import Route
from fuzzer.model.summary import Visit

T = TypeVar("T")
Statement = tuple[str, tuple[Any, ...]]
FORMAT = 2
BATCH_SECONDS = 0.5
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE visits (number INTEGER, first INTEGER, visit TEXT NOT NULL, PRIMARY KEY (number, first));
    CREATE TABLE failures (number INTEGER PRIMARY KEY, route INTEGER NOT NULL, verdict TEXT, "case" TEXT);
    CREATE TABLE findings (id TEXT PRIMARY KEY, finding TEXT NOT NULL);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
# Format 1 had a third column of findings, for a way of recognising failures that is gone.
_FROM_FORMAT_1 = """
    BEGIN;
    ALTER TABLE findings RENAME TO old_findings;
    CREATE TABLE findings (id TEXT PRIMARY KEY, finding TEXT NOT NULL);
    INSERT INTO findings SELECT id, finding FROM old_findings;
    DROP TABLE old_findings;
    PRAGMA user_version = 2;
    COMMIT;
"""
ELSEWHERE = "elsewhere"


def failure_key(number: int, visit: Visit) -> int:
    """A case can fail at both levels, so its second failure is stored under a negative number."""
    return number if visit.first else -1 - number


class Store:
    """A failure's `verdict` is null until it is triaged, and then a finding's id or `elsewhere`.

    It uses a rollback journal, since WAL needs shared memory, which a network filesystem lacks. A commit then waits for
    the disk, so records are committed in batches, in order: a killed run is one that was killed a moment earlier.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._pending: list[Statement] = []
        self._committed = -math.inf
        with self._explained():
            self._database = sqlite3.connect(path, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._database.close()
                raise

    def _prepare(self) -> None:
        database = self._database
        # The first release wrote WAL. Under an exclusive lock, SQLite reads that without shared memory.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT:
            raise InputError(f"{self._path}: format {version} is newer than this release reads ({FORMAT})")
        if (report := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise self._damaged(report.splitlines()[-1])
        database.executescript("PRAGMA journal_mode = DELETE; PRAGMA locking_mode = NORMAL;")
        if version < FORMAT:
            database.executescript(_FROM_FORMAT_1 if version == 1 else _SCHEMA)
        database.execute("SELECT 1 FROM facts, visits, failures, findings LIMIT 0").fetchall()  # and drops the lock

    def close(self) -> None:
        with self._lock, self._explained(), contextlib.closing(self._database):
            self._commit()

    def fact(self, name: str, kind: type[T]) -> T | None:
        rows = self._rows("SELECT value FROM facts WHERE name = ?", name)
        return next((self._decoded(value, kind) for (value,) in rows), None)

    def set_fact(self, name: str, value: Any) -> None:
        with self._transaction() as database:
            database.execute("REPLACE INTO facts VALUES (?, ?)", (name, _json(value)))

    def add_visit(self, number: int, visit: Visit, failed: tuple[Case, Route] | None) -> None:
        record: list[Statement] = [("INSERT INTO visits VALUES (?, ?, ?)", (number, visit.first, _json(visit)))]
        if failed:
            failure = (failure_key(number, visit), int(failed[1]), _json(failed[0]))
            record.append(("INSERT INTO failures VALUES (?, ?, NULL, ?)", failure))
        self._write(record)

    def settle(self, number: int | None, finding: Finding | None) -> None:
        """Record what failure `number` turned out to be, together with that finding's new state."""
        verdict = finding.id if finding else ELSEWHERE
        record: list[Statement] = [
            ('UPDATE failures SET verdict = ?, "case" = NULL WHERE number = ?', (verdict, number))
        ]
        if finding:
            record.append(("REPLACE INTO findings VALUES (?, ?)", (finding.id, _json(finding))))
        self._write(record)

    def visits(self) -> Iterator[tuple[int, Visit]]:
        for number, visit in self._rows("SELECT number, visit FROM visits ORDER BY number, first DESC"):
            if not isinstance(number, int):
                raise self._damaged("a case has no number")
            yield number, self._decoded(visit, Visit)

    def findings(self) -> list[Finding]:
        return [self._decoded(finding, Finding) for (finding,) in self._rows("SELECT finding FROM findings")]

    def untriaged(self) -> list[int]:
        return [number for (number,) in self._rows("SELECT number FROM failures WHERE verdict IS NULL")]

    def failure(self, number: int) -> tuple[Case, Route]:
        ((text, route),) = self._rows('SELECT "case", route FROM failures WHERE number = ?', number)
        case = self._decoded(text, Case)
        try:
            files.checked(case)
            return case, Route(route)
        except (InputError, ValueError) as error:
            raise self._damaged(error) from None

    def count_elsewhere(self) -> int:
        return int(self._rows("SELECT count(*) FROM failures WHERE verdict = ?", ELSEWHERE)[0][0])

    def _decoded(self, text: Any, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
            raise self._damaged(f"a row cannot be read: {error}") from None

    def _rows(self, query: str, *parameters: Any) -> list[Any]:
        with self._transaction() as database:
            return database.execute(query, parameters).fetchall()

    def _write(self, record: list[Statement]) -> None:
        with self._lock, self._explained():
            self._pending += record
            if time.monotonic() - self._committed >= BATCH_SECONDS:
                try:
                    self._commit()
                except sqlite3.OperationalError as error:
                    if _code(error) != sqlite3.SQLITE_BUSY:  # someone is reading it, so the batch waits
                        raise

    def _commit(self) -> None:
        try:
            with self._database:
                for statement, parameters in self._pending:
                    self._database.execute(statement, parameters)
        finally:
            self._committed = time.monotonic()
        self._pending.clear()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained():
            if self._pending:
                self._commit()
            with self._database:
                yield self._database

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError:
            raise
        except (sqlite3.DatabaseError, UnicodeError) as error:
            if _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise OSError(errno.ENOSPC, f"the run's database cannot be written ({error})") from error
            if _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
                raise InputError(f"{self._path}: cannot be used: {error}") from None
            raise self._damaged(error) from None

    def _damaged(self, cause: object) -> InputError:
        return InputError(
            f"{self._path}: not a run's database, or a damaged one: {str(cause)[:200]}. The run cannot be resumed, "
            "but its summary and findings can still be read"
        )


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
