import contextlib
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from fuzzer.campaign import store as stores
from fuzzer.campaign.plan import Search
from fuzzer.campaign.store import Store
from fuzzer.model.errors import InputError
from fuzzer.model.routes import Route
from tests.cases import relu_of_addmm

VISITS = 12


@pytest.fixture
def path(tmp_path):
    """A database of the first release, in WAL mode."""
    shutil.unpack_archive(Path(__file__).parents[1] / "cli" / "format_1.zip", tmp_path)
    return tmp_path / "run" / "run.sqlite"


def read_all(path):
    with contextlib.closing(Store(path)) as store:
        store.fact("search", Search)
        return list(store.visits()), list(store.findings()), [store.failure(n) for n in store.untriaged()]


def test_a_killed_wal_database_keeps_its_log_and_leaves_wal_mode(path):
    script = "import os, sqlite3, sys\nd = sqlite3.connect(sys.argv[1], isolation_level=None)\n"
    script += "d.execute('INSERT INTO visits SELECT 99, first, visit FROM visits LIMIT 1')\nos._exit(0)"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert Path(f"{path}-wal").stat().st_size
    Path(f"{path}-shm").unlink()
    Path(f"{path}-shm").mkdir()  # no shared memory can be had
    assert len(read_all(path)[0]) == VISITS + 1
    with contextlib.closing(Store(path)), contextlib.closing(sqlite3.connect(path, timeout=0)) as reader:
        assert reader.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_kill_loses_whole_cases_only_and_closing_loses_none(path, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "BATCH_SECONDS", 1e6)
    with contextlib.closing(Store(path)) as store:
        visit = next(store.visits())[1]
        for number in (100, 101):
            store.add_visit(number, visit, (relu_of_addmm(), Route.AOT))
        killed = shutil.copy(path, tmp_path / "killed.sqlite")
    (visits, _, failures), (all_visits, _, all_failures) = read_all(killed), read_all(path)
    assert (len(visits), len(all_visits), len(all_failures) - len(failures)) == (VISITS + 1, VISITS + 2, 1)


def test_any_zeroed_page_or_cut_is_bad_input_and_the_file_is_left_alone(path):
    whole, page = path.read_bytes(), 4096
    for start in range(0, len(whole), page):
        for damaged in (whole[:start] + bytes(page) + whole[start + page :], whole[: start + 200]):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match="damaged"):
                read_all(path)
            assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    "damage",
    [
        "DROP TABLE failures",
        "PRAGMA user_version = 0",
        "UPDATE facts SET value = '{'",
        "UPDATE visits SET visit = '[1]'",
        "UPDATE visits SET visit = CAST(x'ff' AS TEXT)",
        "UPDATE visits SET number = 'n' || number",
        "UPDATE findings SET finding = x'00'",
        "INSERT INTO failures VALUES (99, 1, NULL, NULL)",
        """INSERT INTO failures VALUES (99, 77, NULL, '{"inputs": [], "nodes": [], "outputs": []}')""",
        """INSERT INTO failures VALUES (99, 1, NULL, '{"inputs": [], "nodes": [], "outputs": [["ref", "x"]]}')""",
    ],
)
def test_a_damaged_row_is_bad_input(path, damage):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(damage)
    with pytest.raises(InputError, match=r"run\.sqlite.*damaged"):
        read_all(path)
