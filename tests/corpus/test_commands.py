import pytest

from fuzzer.model import entries, files
from fuzzer.model.entries import Record
from fuzzer.model.findings import Finding, Novelty
from fuzzer.model.summary import Summary


@pytest.fixture
def run_with(tmp_path, entry_of):
    """Writes a run folder with a finding for each set of fields."""

    def write(folder, torch, *findings):
        summary = Summary(torch=torch)
        for fields in findings:
            entry = entry_of(fields.pop("name", "broken"))
            identity, place = entry.identity, f"findings/{entry.id}"
            files.save(entry.case, tmp_path / folder / place / "case.json")
            common = {"kind": identity.kind, "pass_name": identity.pass_name, "device": "cpu", "nodes": 1}
            summary.findings.append(Finding(id=entry.id, dir=place, identity=identity, **common, **fields))
        summary.write(tmp_path / folder)
        return [f"{folder}/{finding.dir}" for finding in summary.findings]

    return write


def test_add_gathers_records_and_list_shows_them(fusefuzz, run_with, tmp_path):
    versions = {"2.14.0": "passes", "2.11.0": "cannot tell"}
    doubtful = ({"name": "a", "status": Novelty.FLAKY}, {"name": "b", "confirmed": False})
    run_with("one", "2.12.0+cpu", {"confirmed": True, "versions": versions}, *doubtful)
    [later] = run_with("two", "2.13.0", {})
    assert fusefuzz("corpus", "add", f"{later}/case.json", "--upstream", "https://example.org/a|b").returncode == 0
    assert fusefuzz("corpus", "add", "one", later).stdout.count("left out") == 2

    [entry] = entries.load_all([tmp_path / "corpus"])
    assert entry.records == (
        Record("2.12.0+cpu", "cpu", True, confirmed=True),
        Record("2.13.0", "cpu", True),
        Record("2.14.0", "cpu", False),
    )
    tally, *_, header, _, row = fusefuzz("corpus", "list", "--markdown").stdout.splitlines()
    assert tally == "1 cause, 1 entry."
    assert header == "| id | title | torch 2.12.0 | torch 2.13.0 | torch 2.14.0 | upstream |"
    assert row == f"| {entry.id} | {entry.title} | fails | fails | passes | <https://example.org/a%7Cb> |"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("add", "run", "missing"), "no such file"),
        (("add", "run/findings"), "neither a run folder"),
        (("add", "run", "--upstream", "https://example.org/1"), "one fault"),
        (("add", "run", "--upstream", "javascript:1"), "not an http"),
        (("record",), "no such corpus folder"),
    ],
)
def test_bad_input_files_nothing(fusefuzz, run_with, tmp_path, arguments, cause):
    run_with("run", "2.13.0", {}, {"name": "other"})
    result = fusefuzz("corpus", *arguments)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "corpus").exists()


def test_record_stores_what_this_torch_does(fusefuzz, entry_of, passes_file, tmp_path, runner):
    here = runner.catalog.torch
    for name in ("broken", "fixed", "absent"):
        entries.save(entry_of(name, records=[("1.0.0", True), (here, True)][: 1 + (name == "fixed")]), tmp_path / "own")
    passes = [f"--custom-pass={passes_file}:{name}@pre_grad" for name in ("broken", "fixed")]
    result = fusefuzz("corpus", "record", "--corpus", "own", "--workers", 1, "--level", "passes", *passes)
    assert result.returncode == 0, result.stderr
    found = {
        e.identity.pass_name: [(r.torch, r.fails) for r in e.records] for e in entries.load_all([tmp_path / "own"])
    }
    old = ("1.0.0", True)
    assert found == {"broken": [old, (here, True)], "fixed": [old, (here, False)], "absent": [old]}
    assert "none linked" in fusefuzz("corpus", "list", "--corpus", "own").stdout
