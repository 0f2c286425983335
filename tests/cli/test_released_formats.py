"""format_1.zip holds a run's folder and a corpus, as the first release wrote them. It is never regenerated."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

FINDINGS = {"batch_linear-crash-91d73f", "batch_linear-crash-c15b92"}


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path)


def test_a_run_is_resumed_with_all_that_it_had(fusefuzz, runner, tmp_path):
    before = {name: json.loads((tmp_path / "run" / f"{name}.json").read_text()) for name in ("summary", "guidance")}
    with contextlib.closing(sqlite3.connect(tmp_path / "run/run.sqlite")) as database, database:
        # A run is only resumed on the torch that made it.
        database.execute("UPDATE facts SET value = ? WHERE name = 'torch'", (json.dumps(runner.catalog.torch),))
    summary = fusefuzz("run", "--resume", "--cases", 12, "--workers", 1, "--no-corpus", "--out", "run").summary
    assert summary["cpu_seconds"] > before["summary"]["cpu_seconds"]
    for key in ("cases", "seed"):
        assert summary[key] == before["summary"][key]
    assert summary["passes"] == {name: then | {"patterns": {}} for name, then in before["summary"]["passes"].items()}
    for now, then in zip(summary["findings"], before["summary"]["findings"], strict=True):
        assert {key: now[key] for key in then} == then
    assert json.loads((tmp_path / "run/guidance.json").read_text())["hits"] == before["guidance"]["hits"]


def test_a_run_is_reported(fusefuzz):
    summary = fusefuzz("report", "run", "--out", "report").summary
    assert (summary["cases"]["run"], {finding["id"] for finding in summary["findings"]}) == (12, FINDINGS)


def test_a_corpus_is_listed_and_takes_its_own_findings_again_without_change(fusefuzz, tmp_path):
    before = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "corpus").iterdir()}
    listing = fusefuzz("corpus", "list", "--markdown").stdout
    assert all(name in listing for name in FINDINGS)
    assert fusefuzz("corpus", "add", "run").returncode == 0
    assert {path.stem: json.loads(path.read_text()) for path in (tmp_path / "corpus").iterdir()} == before
